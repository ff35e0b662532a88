"""Sends, receives and messages between peers."""

import math
import select
from collections import Counter

import numpy
import pytest
from numpy.testing import assert_array_equal

import convoy
from support import PATIENCE, in_thread

DTYPES = ["bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
DTYPES += ["float16", "float32", "float64", "complex64", "complex128"]


def test_every_dtype_and_shape_arrives_as_it_was(pair):
    sender, receiver = pair
    for dtype in DTYPES:
        for shape in [(), (0,), (5,), (2, 0, 3), (2, 3, 4)]:
            sent = (numpy.arange(math.prod(shape)) % 7).astype(dtype).reshape(shape)
            sender.send(sent, receiver.id)
            assert_array_equal(receiver.recv(), sent, strict=True)


def test_views_are_read_and_written_in_place(pair):
    sender, receiver = pair
    source, target = numpy.arange(1 << 18).reshape(512, 512), numpy.zeros((512, 512), int)
    request = receiver.start.recv_into(target.T[::2], sender.id, tag=9)
    sender.send(source[::-1, 1::2], receiver.id, tag=9)
    assert request.wait() == convoy.Envelope(peer=0, tag=9, rank=None)
    assert_array_equal(target.T[::2].ravel(), source[::-1, 1::2].ravel())
    assert not target.T[1::2].any()


def test_nested_data_is_one_message(pair):
    sender, receiver = pair
    plain = {
        "text": "naïve \ud800",
        3: [None, True, 2**80, -0.5, math.inf, b"\x00\xff"],
        (1, "key"): ("tensor", 0),
        "counts": Counter({30: 2}),
        "empty": [{}, [], ()],
    }
    weights = numpy.arange(100_000.0)
    request = sender.start.send({"plain": plain, "tensors": [weights, weights[:2]]}, receiver.id)
    data = receiver.recv()
    request.wait()
    assert repr(data["plain"]) == repr(plain)
    assert_array_equal(data["tensors"][0], weights)
    assert_array_equal(data["tensors"][1], [0, 1])
    with pytest.raises(TimeoutError):
        receiver.probe(timeout=0.01)


def test_a_message_describes_itself(pair):
    sender, receiver = pair
    sender.send_message([numpy.ones((2, 3), "f"), numpy.arange(4)], 1, tag=2**64 - 2, meta=b"raw")
    message = receiver.probe()
    assert (message.peer, message.tag, message.meta) == (0, 2**64 - 2, b"raw")
    assert message.layouts == [("float32", (2, 3)), ("int64", (4,))]
    first, second = numpy.zeros(6, "f"), numpy.zeros(4, int)
    with pytest.raises(convoy.MismatchError):
        message.recv_into([second, first])
    message.start.recv_into([first, second]).wait()
    assert (first.tolist(), second.tolist()) == ([1] * 6, [0, 1, 2, 3])
    with pytest.raises(convoy.ArgumentError, match="received or discarded"):
        message.recv()


def test_a_message_without_a_description_is_a_list(member):
    member.send_message([numpy.arange(2)], member.id, meta=b"raw")
    (tensor,) = member.probe().start.recv().wait()
    assert tensor.tolist() == [0, 1]


def test_a_dropped_message_lets_its_send_end(pair):
    sender, receiver = pair
    request = sender.start.send(numpy.zeros(1 << 20), receiver.id)
    receiver.probe()
    request.wait(PATIENCE)


def test_a_mismatch_names_the_sender_and_keeps_the_message(pair):
    sender, receiver = pair
    sender.send(numpy.arange(3), receiver.id)
    with pytest.raises(convoy.MismatchError) as caught:
        receiver.recv_into(numpy.zeros(3, "f"))
    assert caught.value.peer == sender.id
    assert receiver.recv(sender.id).tolist() == [0, 1, 2]


def test_bad_tensors_are_refused(member):
    frozen = numpy.arange(3)
    frozen.flags.writeable = False
    member.send(frozen, member.id)
    with pytest.raises(convoy.ArgumentError, match="`tensor` is read-only"):
        member.recv_into(frozen)
    with pytest.raises(TypeError, match=r"list.*no DLPack tensor"):
        member.recv_into([1, 2, 3])
    with pytest.raises(TypeError, match="sequence of tensors"):
        member.send_message(numpy.zeros((2, 2)), member.id)
    with pytest.raises(convoy.UnsupportedError, match="dimensions"):
        member.send(numpy.zeros((1,) * 13), member.id)
    with pytest.raises(BufferError):
        member.send(numpy.arange(3, dtype=">i4"), member.id)
    assert member.recv().tolist() == [0, 1, 2]


@pytest.mark.parametrize("number", [-1, 2**64 - 1, 2**64])
def test_an_id_or_tag_out_of_range_does_not_pass_for_any(member, number):
    with pytest.raises(convoy.ArgumentError, match="ids and tags"):
        member.recv(number, timeout=0)
    with pytest.raises(convoy.ArgumentError, match="ids and tags"):
        member.recv(tag=number, timeout=0)


def test_an_exporter_from_before_dlpack_1_works(member):
    class Old:
        def __dlpack__(self, stream=None):
            return numpy.arange(3).__dlpack__()

    member.send(Old(), member.id)
    assert member.recv().tolist() == [0, 1, 2]


def test_joining_and_leaving_are_events(tmp_path):
    with convoy.create(address_file=tmp_path / "job", name="founder", peer_timeout=5) as founder:
        with convoy.join(tmp_path / "job", name="guest") as guest:
            assert select.select([founder.event_fd()], [], [], PATIENCE)[0]
            assert founder.next_event() == convoy.Event("joined", guest.id, "guest")
            assert founder.members() == guest.members() == [0, guest.id]
            assert guest.name_of(0) == "founder"
            assert guest.path_to(0) is None
            assert guest.path_report(0).path == guest.path_to(0) == "shm"
            assert (guest.placement().local_rank, guest.placement().local_size) == (1, 2)
            with pytest.raises(convoy.ArgumentError, match="enter"):
                guest.world.barrier()
            waiting = in_thread(founder.recv, guest.id)
        assert founder.next_event() == convoy.Event("left", guest.id, "guest")
        assert isinstance(waiting.exception(PATIENCE), convoy.PeerLostError)
        assert waiting.exception().peer == guest.id


def test_the_ways_in_report_their_errors():
    with pytest.raises(convoy.ArgumentError, match="peer_timeuot"):
        convoy.create(peer_timeuot=1)
    with pytest.raises(convoy.TimeoutError, match=r"0\.05 s"):
        convoy.join("file:/nonexistent/job", timeout=0.05)
    with convoy.create(secret="right") as founder, pytest.raises(convoy.DeniedError):
        convoy.join(founder.address, secret="wrong")
    with pytest.raises(ZeroDivisionError):
        convoy.init(0, 1, lambda mine: 1 / 0)
    with pytest.raises(convoy.ArgumentError, match="`allgather` returned"):
        convoy.init(0, 2, lambda mine: [mine])
    with pytest.raises(TypeError, match="mpi4py"):
        convoy.init_mpi("world")
