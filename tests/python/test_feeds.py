"""Roles, receiving in place, and feeds. tests/faults/feeds.c hurts them."""

import sys
from dataclasses import dataclass

import numpy
import pytest
from numpy.testing import assert_array_equal

import convoy
from support import PATIENCE, SOURCE, in_thread, output_of, until


@pytest.fixture
def learner(tmp_path):
    with convoy.create(role="learner", address_file=tmp_path / "job") as member:
        yield member


@pytest.fixture
def collector(learner, tmp_path):
    with convoy.join(tmp_path / "job", role="collector") as member:
        yield member


def test_members_are_found_by_role(learner, tmp_path):
    waiting = in_thread(learner.find, "collector")
    with pytest.raises(convoy.TimeoutError, match="'collector'"):
        learner.find("collector", timeout=0.01)
    with convoy.join(tmp_path / "job", role="collector") as first:
        assert waiting.result(PATIENCE) == first.id
        with convoy.join(tmp_path / "job", role="collector") as second:
            until(lambda: learner.members("collector") == [first.id, second.id])
            assert learner.find("collector") == second.id
            assert second.find("learner") == learner.id
            assert second.info_of(learner.id) == learner.info_of(learner.id)
    with pytest.raises(convoy.ArgumentError, match="`role`"):
        learner.find("")


def test_the_wait_for_a_role_ends_with_the_setting_timeout():
    with convoy.create(timeout=0.05) as member, pytest.raises(convoy.TimeoutError, match="nobody"):
        member.find("nobody")


@dataclass
class Layer:
    weight: numpy.ndarray
    note: str = ""


def nest(fill, note=""):
    layer = Layer(numpy.full((2, 3), fill, "f"), note)
    return {"layers": [layer, (numpy.full(100_000, fill),)], "bias": numpy.full(1, fill, "i1")}


def test_a_nest_is_received_in_place_by_key(pair):
    sender, receiver = pair
    into = dict(reversed(nest(0).items()))
    sending = sender.start.send(nest(7, "seven") | {"step": 3}, receiver.id)
    data = receiver.recv(into=into)
    sending.wait()
    assert (data["step"], data["layers"][0].note) == (3, "seven")
    assert data["bias"] is into["bias"]
    assert data["layers"][0].weight is into["layers"][0].weight
    assert (into["bias"][0], into["layers"][0].weight.sum(), into["layers"][1][0][-1]) == (7, 42, 7)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda into: into.pop("bias"), r"into\['bias'\] is missing"),
        (lambda into: into.update(more=numpy.zeros(1)), r"into\['more'\] is a tensor, but"),
        (
            lambda into: into.update(bias=numpy.zeros(1)),
            r"\['bias'\] is float64 \(1,\), but.* int8",
        ),
        (
            lambda into: setattr(into["layers"][0], "weight", numpy.zeros((3, 2), "f")),
            r"into\['layers'\]\[0\]\['weight'\] is float32 \(3, 2\)",
        ),
    ],
)
def test_a_nest_that_does_not_fit_names_the_key_and_the_message_stays(pair, spoil, words):
    sender, receiver = pair
    sends = [sender.start.send(nest(fill), receiver.id) for fill in (1, 2)]
    into = nest(0)
    spoil(into)
    for _ in range(2):
        with pytest.raises(convoy.MismatchError, match=words):
            receiver.recv(into=into)
    assert not into["layers"][1][0].any()
    assert [receiver.recv(into=nest(0))["bias"][0] for _ in sends] == [1, 2]


def test_every_kind_of_message_is_received_in_place(member):
    one, other = numpy.zeros(3, int), numpy.zeros(3, int)
    member.send(numpy.arange(3), member.id)
    assert member.recv(into=one) is one
    member.send_message([one + 1, one + 2], member.id, meta=b"raw")
    member.recv(into=[other, one])
    assert (other.tolist(), one.tolist()) == ([1, 2, 3], [2, 3, 4])
    sending = member.start.send({"a": one * 2, "video": bytes(5 << 20)}, member.id)
    assert len(member.recv(into={"a": other})["video"]) == 5 << 20
    assert (sending.wait(), other.tolist()) == (None, [4, 6, 8])
    member.send([one, one], member.id)
    with pytest.raises(convoy.MismatchError, match=r"into\[1\] is a tensor of its own"):
        member.recv(into=[one, other])
    assert member.recv(into=[other, other])[1].tolist() == [2, 3, 4]


def test_a_nest_that_repeats_itself_without_end_is_checked_quickly(member):
    echo = []
    for _ in range(100):
        echo = [echo, echo]
    member.send({"echo": echo, "x": numpy.ones(1)}, member.id)
    assert member.recv(into={"x": numpy.zeros(1)})["x"] == 1


def test_a_subscriber_gets_the_newest_snapshot_and_skips_the_rest(learner, collector):
    feed, state = learner.publisher("weights", latest=40), nest(1)
    assert [feed.publish(state | {"step": step}) for step in range(3)] == [41, 42, 43]
    state["bias"][0] = 99
    weights, into = collector.subscribe("learner", "weights"), nest(0)
    assert weights.fetch(into=into, timeout=PATIENCE)["step"] == 2
    assert (weights.version, into["bias"][0]) == (43, 1)
    assert weights.poll(into=into) is None
    with pytest.raises(convoy.TimeoutError, match='"learner"'):
        weights.fetch(timeout=0.01)

    grid = numpy.arange(1 << 20).reshape(1024, 1024).T[::-1]
    feed.publish(grid)
    with pytest.raises(convoy.MismatchError, match="into is missing"):
        weights.fetch(into=into, timeout=PATIENCE)
    assert weights.version == 43
    assert_array_equal(weights.poll(), grid, strict=True)
    assert weights.version == 44


def test_feeds_stay_out_of_the_programs_messages_and_of_each_other(learner, collector):
    feeds = {name: learner.publisher(name) for name in ("a", "b")}
    followers = [
        (name, of.subscribe("learner", name)) for name in "aab" for of in (learner, collector)
    ]
    for name, feed in feeds.items():
        feed.publish(name)
    for name, follower in followers:
        assert follower.fetch(timeout=PATIENCE) == name
    for member in learner, collector:
        with pytest.raises(convoy.TimeoutError):
            member.probe(timeout=0.3)


def test_versions_do_not_go_back_unnoticed(learner, collector):
    weights = collector.subscribe("learner", "weights")
    for latest in 8, 20:
        with learner.publisher("weights", latest=latest) as feed:
            feed.publish(latest)
            assert weights.fetch(timeout=PATIENCE) == latest
    feed = learner.publisher("weights", latest=20)
    feed.publish("again")
    with pytest.raises(convoy.StateLostError, match="from version 21 to 21"):
        weights.fetch(timeout=PATIENCE)
    assert weights.fetch(timeout=PATIENCE) == "again"


def test_bad_uses_of_a_feed_are_refused(member, learner):
    with pytest.raises(convoy.ArgumentError, match="`role`"):
        member.publisher("weights")
    with pytest.raises(convoy.ArgumentError, match="`latest`"):
        learner.publisher("weights", latest=-1)
    with learner.publisher("weights") as feed:
        with pytest.raises(TypeError, match="set"):
            feed.publish({1})
        assert feed.publish(None) == 1
    with pytest.raises(convoy.ArgumentError, match="freed"):
        feed.publish(None)


def test_leaving_ends_a_fetch(collector):
    fetching = in_thread(collector.subscribe("learner", "nothing").fetch)
    collector.leave()
    assert isinstance(fetching.exception(PATIENCE), convoy.CancelledError | convoy.ArgumentError)


def test_a_state_dict_reaches_a_model(learner, collector):
    torch = pytest.importorskip("torch", reason="no PyTorch")
    ours, theirs = (
        torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.BatchNorm1d(5)) for _ in "12"
    )
    ours(torch.randn(4, 3))
    feed = learner.publisher("model")
    feed.publish(ours.state_dict())
    collector.subscribe("learner", "model").fetch(into=theirs.state_dict(), timeout=PATIENCE)
    torch.testing.assert_close(theirs.state_dict(), ours.state_dict(), rtol=0, atol=0)


def test_cartpole_is_learnt():
    pytest.importorskip("torch", reason="no PyTorch")
    output = output_of([sys.executable, SOURCE / "examples/cartpole.py"])
    assert "restarting the learner" in output
    assert int(output.rpartition("balances for ")[2].split()[0]) >= 450
