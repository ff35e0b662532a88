"""Each call on a group reaches the library with its arguments in their places."""

import time

import numpy
import pytest
from numpy.testing import assert_array_equal

import convoy
from support import PATIENCE, in_thread, on_each


@pytest.fixture(params=["blocking", "started"])
def run(request):
    """Calls a group's method in one of its two forms."""

    def call(group, name, *arguments, **keywords):
        if request.param == "blocking":
            return getattr(group, name)(*arguments, **keywords)
        return getattr(group.start, name)(*arguments, **keywords).wait()

    return call


def test_reductions(worlds, run):
    inputs = numpy.array([[6, 3], [12, 5], [15, 7]])
    functions = {"sum": "add", "prod": "multiply", "min": "minimum", "max": "maximum"}
    functions |= {name: f"bitwise_{name}" for name in ("and", "or", "xor")}
    expected = {op: getattr(numpy, name).reduce(inputs) for op, name in functions.items()}
    expected["avg"] = [11, 5]

    def check(group):
        mine = inputs[group.rank]
        for op, wanted in expected.items():
            out = numpy.zeros_like(mine)
            run(group, "allreduce", mine, out, op=op)
            assert_array_equal(out, wanted)
        in_place = mine.copy()
        run(group, "allreduce", in_place)
        assert_array_equal(in_place, [33, 15])

        several = [mine.copy(), mine.astype("f")]
        outs = [numpy.zeros_like(tensor) for tensor in several]
        run(group, "allreduce_list", several, outs, op="max")
        run(group, "allreduce_list", several)
        assert [tensor.tolist() for tensor in several + outs] == [[33, 15]] * 2 + [[15, 7]] * 2

        in_place, out = mine.copy(), numpy.zeros_like(mine)
        run(group, "reduce", mine, out, root=2, op="min")
        run(group, "reduce", in_place, root=1)
        assert_array_equal(out, [6, 3] if group.rank == 2 else 0)
        assert_array_equal(in_place, [33, 15] if group.rank == 1 else mine)

    on_each(worlds, check)


@pytest.mark.parametrize("counts", [None, [1, 0, 5]], ids=["equal", "unequal"])
def test_parts_and_wholes(worlds, run, counts):
    whole = numpy.arange(6)
    parts = numpy.split(whole, numpy.cumsum(counts or [2, 2, 2])[:-1])

    def check(group):
        mine = parts[group.rank]
        out = numpy.zeros_like(whole)
        run(group, "allgather", mine, out, counts=counts)
        assert_array_equal(out, whole)

        out = numpy.zeros_like(whole) if group.rank == 1 else None
        run(group, "gather", mine, out, root=1, counts=counts)
        assert out is None or out.tolist() == whole.tolist()

        out = numpy.zeros_like(mine)
        run(group, "scatter", whole if group.rank == 2 else None, out, root=2, counts=counts)
        assert_array_equal(out, mine)

        run(group, "reduce_scatter", whole * group.rank, out, counts=counts, op="max")
        assert_array_equal(out, mine * 2)

        out = numpy.zeros((3, len(mine)), int)
        out_counts = counts and [len(mine)] * 3
        run(group, "alltoall", whole + 10 * group.rank, out, counts=counts, out_counts=out_counts)
        assert_array_equal(out, [mine, mine + 10, mine + 20])

    on_each(worlds, check)


def test_broadcast_barrier_and_transfers(worlds, run):
    def check(group):
        tensor = numpy.full(2, group.rank)
        tensor.flags.writeable = group.rank != 1
        run(group, "broadcast", tensor, root=1)
        assert_array_equal(tensor, 1)
        run(group, "barrier")
        previous, got = (group.rank - 1) % 3, numpy.zeros(1, int)
        run(group, "send", numpy.array([group.rank]), (group.rank + 1) % 3, tag=4)
        assert run(group, "recv_into", got) == convoy.Envelope(previous, 4, previous)
        assert got == previous

    on_each(worlds, check)


def test_bad_arguments_are_refused(member):
    world, tensor = member.world, numpy.zeros(2)
    for words, call in [
        ("`op` is 'mean'", lambda: world.allreduce(tensor, op="mean")),
        ("2 counts", lambda: world.allgather(tensor, numpy.zeros(2), counts=[1, 1])),
        ("0 counts", lambda: world.allgather(tensor, numpy.zeros(2), counts=[])),
        ("`out` has 1 tensors", lambda: world.allreduce_list([], [tensor])),
        ("`root`", lambda: world.broadcast(tensor, root=1)),
        ("`whole`", lambda: world.gather(tensor, None, root=0)),
        ("`source` is -1", lambda: world.recv_into(tensor, -1)),
        ("`color` is -1", lambda: world.split(-1)),
    ]:
        with pytest.raises(convoy.ArgumentError, match=words):
            call()


def test_a_mismatch_is_raised_on_all(worlds):
    def check(group):
        with pytest.raises(convoy.MismatchError):
            group.allreduce(numpy.zeros(1 + (group.rank == 2)))

    on_each(worlds, check)


def test_split_and_create(worlds):
    def check(world):
        half = world.split(None if world.rank == 1 else 0, key=-world.rank)
        if world.rank == 1:
            assert half is None
            return
        assert (half.ids, half.size, half.member) == ([2, 0], 2, world.member)
        with world.member.create_group([0, 2]) as created:
            assert created.rank == world.rank // 2
        with pytest.raises(convoy.ArgumentError, match="group was freed"):
            created.barrier()

    on_each(worlds, check)


def test_a_plan_exchanges_halos(worlds):
    def check(group):
        left = group.rank - 1 if group.rank > 0 else None
        right = group.rank + 1 if group.rank < 2 else None
        grid = numpy.full((4, 3), -1)
        sends = [convoy.Edge(grid[:, 1], left), convoy.Edge(grid[:, 1], right, 1)]
        receives = [convoy.Edge(grid[:, 2], right), convoy.Edge(grid[:, 0], left, 1)]
        with group.plan(sends, receives) as plan:
            for step in (10, 20):
                grid[:, 1] = step + group.rank
                plan.start()
                plan.wait()
        return grid[3].tolist()

    assert on_each(worlds, check) == [[-1, 20, 21], [20, 21, 22], [21, 22, -1]]


def test_a_newcomer_gets_the_state_and_the_founder_retires(tmp_path):
    with convoy.create(address_file=tmp_path / "job") as old, convoy.join(tmp_path / "job") as new:
        states = {old.id: numpy.arange(3), new.id: numpy.zeros(3, int)}
        old.world.sync_state([states[old.id]])
        assert not old.world.commit(ok=False)
        entering = in_thread(new.enter)
        while not old.world.commit().entered:
            pass
        assert entering.result(PATIENCE) is new.world
        old.world.retire()

        def step(member):
            assert member.world.sync_needed
            member.world.sync_state([states[member.id]])
            return member.world.commit()

        leaving, staying = on_each([old, new], step)
        assert leaving.retired and old.world.rank == -1
        assert staying == convoy.Verdict(True, False, staying.epoch, 0, 1)
        assert (states[new.id].tolist(), new.world.ids) == ([0, 1, 2], [new.id])


REFUSED = {
    "op": lambda group: group.allreduce(numpy.ones(1), op="mean"),
    "no tensor": lambda group: group.allreduce("text"),
    "keyword": lambda group: group.broadcast(numpy.ones(1)),
    "started": lambda group: group.start.allreduce_list(numpy.ones(1)),
    "counts": lambda group: group.allgather(numpy.ones(1), numpy.ones(3), counts=[1]),
    "color": lambda group: group.split(-5),
    "state": lambda group: group.sync_state(["text"]),
    "by the library": lambda group: group.allreduce(numpy.ones(1), op="xor"),
}


@pytest.mark.parametrize("refused", REFUSED.values(), ids=REFUSED)
def test_a_refused_call_takes_one_place(worlds, refused):
    def check(group):
        if group.rank == 1:
            with pytest.raises((convoy.ArgumentError, TypeError)):
                refused(group)
        with pytest.raises(convoy.MismatchError, match=r"rank 1 .* refused") as caught:
            group.allreduce(numpy.ones(1))
        assert caught.value.peer == 1
        assert not group.commit()

        if group.rank == 1:
            with pytest.raises((convoy.ArgumentError, TypeError)):
                refused(group)
        else:
            with pytest.raises(convoy.ArgumentError):
                group.broadcast(numpy.ones(1), root=7)
        group.barrier()
        assert group.commit()

    on_each(worlds, check)


def test_scans_and_logical_reductions(worlds, run):
    def check(group):
        mine, out = numpy.array([group.rank + 1, group.rank]), numpy.full(2, -1)
        run(group, "scan", mine, out, exclusive=True)
        assert_array_equal(out, [[-1, -1], [1, 0], [3, 1]][group.rank])
        run(group, "allreduce", mine, out, op="land")
        assert_array_equal(out, [1, 0])
        run(group, "scan", mine, op="max")
        assert_array_equal(mine, [group.rank + 1, group.rank])

    on_each(worlds, check)


def test_a_probe_in_a_group_gives_the_rank(worlds):
    worlds[2].send(numpy.arange(5), 0, tag=3)
    message = worlds[0].probe(timeout=PATIENCE)
    assert (message.rank, message.tag) == (2, 3)
    assert_array_equal(message.recv(), range(5))
    with pytest.raises(convoy.ArgumentError):
        worlds[0].send(numpy.arange(5), -2)


def test_counters_name_the_straggler(worlds):
    def check(world):
        with world.split(0) as group:
            if group.rank == 1:
                time.sleep(0.5)
            group.allreduce(numpy.zeros(4))
            counters = group.counters()
            assert (counters.collectives, counters.bytes_sent) == (1, 32)
            assert group.straggler().rank == 1

    on_each(worlds, check)
    assert worlds[0].member.counters(worlds[1].member.id).waited > 0
