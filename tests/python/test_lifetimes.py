"""No order of drops, threads, signals and forks may free what is in use, or hang."""

import contextlib
import gc
import os
import random
import signal
import threading
import time
import weakref

import numpy
import pytest

import convoy
from support import PATIENCE, found, in_thread, on_each, output_of, python, until

LARGE = 1 << 18  # elements: such a send waits for its receive


def test_a_dropped_request_keeps_its_tensor_until_it_ends(pair):
    sender, receiver = pair
    tensor = numpy.arange(LARGE)
    alive = weakref.ref(tensor)
    sender.start.send(tensor, receiver.id)
    del tensor
    gc.collect()
    sender.world.start.send(numpy.zeros(1), 0)
    assert alive() is not None
    assert receiver.recv().tolist() == list(range(LARGE))
    until(lambda: sender.send(numpy.zeros(0), sender.id) or alive() is None)


def test_an_ended_request_lets_go_of_its_tensor(member):
    tensor = numpy.zeros(3)
    alive = weakref.ref(tensor)
    request = member.world.start.allreduce(tensor)
    del tensor
    request.wait()
    assert alive() is None


def test_a_request_outlasts_a_timeout_and_repeats_its_outcome(member):
    first, second = (member.start.recv_into(numpy.zeros(1), tag=tag) for tag in (1, 2))
    assert not first.done()
    with pytest.raises(TimeoutError):
        second.wait(0.01)
    member.send(numpy.ones(1), member.id, tag=2)
    assert convoy.wait_any([first, second]) == 1
    assert second.wait() == second.wait() == convoy.Envelope(0, 2, None)
    first.cancel()
    for _ in range(2):
        with pytest.raises(convoy.CancelledError):
            first.wait()
    assert first.done()


def test_threads_may_share_a_request(member):
    for turn in range(100):
        request = member.start.recv_into(numpy.zeros(1))
        waiters = [in_thread(request.wait) for _ in range(3)]
        if turn % 2:
            request.cancel()
        else:
            member.send(numpy.zeros(1), member.id)
        errors = {type(waiter.exception(PATIENCE)) for waiter in waiters}
        assert errors == {convoy.CancelledError if turn % 2 else type(None)}


def blocking_calls(member):
    """None of them returns while the other member of the pair does nothing."""
    tensor = numpy.zeros(LARGE)
    plan = member.world.plan([], [convoy.Edge(tensor, 1, 7)])
    return {
        "recv": member.recv,
        "recv_into": lambda: member.recv_into(tensor),
        "send": lambda: member.send(tensor, 1),
        "wait": lambda: member.start.recv_into(tensor).wait(),
        "next_event": member.next_event,
        "enter": lambda: member.enter("nowhere"),
        "allreduce": lambda: member.world.allreduce(tensor),
        "commit": member.world.commit,
        "plan": lambda: (plan.start(), plan.wait()),
        "free": lambda: (member.world.broadcast(tensor[:1], root=0), member.world.free()),
        "join": lambda: convoy.join("file:/nonexistent/job"),
    }


CALLS = ["recv", "recv_into", "send", "wait", "next_event", "enter", "allreduce", "commit", "plan"]


@pytest.mark.parametrize("name", [*CALLS, "free", "join"])
def test_ctrl_c_ends_a_wait_and_no_other_threads(pair, name):
    """The timer's thread could not run unless the wait had released the GIL."""
    member = pair[0]
    bystander = in_thread(member.recv, tag=99) if name == "allreduce" else None
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
            blocking_calls(member)[name]()
    finally:
        signal.signal(signal.SIGINT, previous)
    if bystander:
        pair[1].send("still waiting", member.id, tag=99)
        assert bystander.result(PATIENCE) == "still waiting"


@pytest.fixture
def on_signal():
    """Runs a function as a signal's handler, in a moment."""

    def arrange(function):
        signal.signal(signal.SIGUSR1, lambda *_: function())
        threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGUSR1]).start()

    yield arrange
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)


def test_a_handler_that_returns_leaves_the_wait_alone(pair, on_signal):
    on_signal(lambda: (pair[0].world.retire(), in_thread(pair[1].world.commit)))
    assert pair[0].world.commit().committed


def test_a_handler_may_leave(pair, on_signal):
    on_signal(pair[0].leave)
    with pytest.raises(convoy.Error):
        pair[0].recv()
    assert pair[1].next_event(PATIENCE).kind == "left"


@pytest.mark.parametrize("name", CALLS)
def test_leaving_ends_another_threads_wait(pair, name):
    waiter = in_thread(blocking_calls(pair[0])[name])
    time.sleep(0.02)
    pair[0].leave()
    assert isinstance(waiter.exception(PATIENCE), convoy.CancelledError | convoy.ArgumentError)


def test_freeing_a_group_ends_another_threads_wait(pair):
    world = pair[0].world
    request, waiter = world.start.barrier(), in_thread(world.barrier)
    time.sleep(0.02)
    world.free()
    assert isinstance(waiter.exception(PATIENCE), convoy.Error)
    with pytest.raises(convoy.CancelledError):
        request.wait()


def test_leaving_ends_the_wait_of_a_free(pair):
    world = pair[0].world
    world.broadcast(numpy.zeros(1), root=0)
    freeing = in_thread(world.free)
    with pytest.raises(TimeoutError):
        freeing.result(0.05)
    pair[0].leave()
    freeing.result(PATIENCE)


def test_a_root_that_succeeded_early_hears_of_a_mismatch_when_it_leaves(pair):
    root, other = pair
    root.world.broadcast(numpy.zeros(1), root=0)
    with pytest.raises(convoy.MismatchError):
        other.world.broadcast(numpy.zeros(2), root=0)
    with pytest.raises(convoy.MismatchError):
        root.leave()


def test_interrupt_ends_another_threads_wait(member):
    waiter = in_thread(member.recv)
    until(lambda: member.interrupt() or waiter.done())
    assert isinstance(waiter.exception(), convoy.CancelledError)


def test_what_outlives_its_member_is_harmless(member):
    world, tensor = member.world, numpy.zeros(1)
    ended, unfinished = member.start.send(tensor, 0), member.start.recv_into(tensor, tag=5)
    message, plan = member.probe(tag=0), world.plan([], [convoy.Edge(numpy.zeros(1), 0)])
    plan.start()
    member.leave()
    for call in (member.recv, member.members, world.barrier, message.recv, plan.wait):
        with pytest.raises(convoy.ArgumentError, match="has left"):
            call()
    ended.wait()
    with pytest.raises(convoy.CancelledError, match="left before"):
        unfinished.wait()
    for release in (unfinished.cancel, message.discard, plan.free, world.free, member.leave):
        release()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_leaving_amid_busy_threads():
    def leave(member):
        with contextlib.suppress(convoy.PeerLostError):  # for what the other did not receive
            member.leave()

    def pester(member, seed):
        dice, world = random.Random(seed), member.world
        calls = [
            lambda: member.start.send(numpy.zeros(dice.choice([1, LARGE])), dice.randrange(2)),
            lambda: member.start.recv_into(numpy.zeros(1)).cancel(),
            lambda: member.probe(timeout=0.001),
            lambda: member.recv(timeout=0.001),
            lambda: world.plan([], [convoy.Edge(numpy.zeros(1), 0)]).start(),
            lambda: world.start.barrier().done(),
        ]
        while True:
            try:
                dice.choice(calls)()
            except convoy.Error as error:
                if "has left its job" in str(error):
                    return

    for turn in range(10):
        members = found(2)
        threads = [in_thread(pester, members[seed % 2], 4 * turn + seed) for seed in range(4)]
        time.sleep(0.05)
        on_each(members, leave)
        for thread in threads:
            error = thread.exception(PATIENCE)
            assert error is None or "has left its job" in str(error)


def test_shared_memory_keeps_its_member_from_leaving(pair):
    sender, receiver = pair
    array = sender.zeros((2, LARGE), "float32")
    assert (array.shape, array.dtype, array.any()) == ((2, LARGE), "float32", False)
    row = array[1]
    row[:] = 7
    del array
    request = sender.start.send(row, receiver.id)
    assert (receiver.recv() == 7).all()
    request.wait()
    with pytest.raises(BufferError, match="zeros"):
        sender.leave()
    del row
    sender.leave()


def test_a_forked_child_gets_errors_and_harms_nothing():
    output_of(
        python("""
        import os, sys, threading, convoy
        member = convoy.create()
        waiter = threading.Thread(target=member.recv, kwargs={"tag": 1})
        waiter.start()
        if os.fork() == 0:
            try:
                member.send(1, member.id)
            except convoy.UnsupportedError:
                sys.exit(0)
            sys.exit(1)
        assert os.wait()[1] == 0
        member.send(1, member.id, tag=1)
        waiter.join()
        """)
    )


def test_an_exit_delivers_what_is_owed_and_loads_neither_mpi_nor_torch(tmp_path):
    with convoy.create(address_file=tmp_path / "job") as founder:
        output = output_of(
            python(f"""
            import sys, threading, convoy
            member = convoy.join("file:{tmp_path}/job")
            threading.Thread(target=member.next_event, daemon=True).start()
            member.send(["torch" in sys.modules, "libmpi" in open("/proc/self/maps").read()], 0)
            """)
        )
        assert output == ""
        assert founder.recv() == [False, False]
        assert [founder.next_event().kind for _ in range(2)] == ["joined", "left"]
