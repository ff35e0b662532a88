"""The elastic helper, against one process that trains on the whole batches."""

import copy
import re
import sys
import time

import pytest

from support import (
    SOURCE,
    die,
    found,
    in_processes,
    mpirun,
    on_each,
    output_of,
    python,
    started,
    until,
)

torch = pytest.importorskip("torch", reason="no PyTorch")

from torch import nn  # noqa: E402

import convoy  # noqa: E402
from convoy.torch import Elastic  # noqa: E402

STEPS = 12


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 50), nn.Tanh(), nn.Linear(50, 1))
        self.rare = nn.Parameter(torch.ones(1))  # only some members and steps use it
        self.frozen = nn.Parameter(torch.randn(3), requires_grad=False)
        self.register_buffer("last_step", torch.tensor(-1))

    def loss(self, step, rank=0, size=1):
        batch = torch.randn(12, 4, generator=torch.Generator().manual_seed(step))
        inputs = batch[rank::size]
        loss = (self.layers(inputs) - inputs[:, :1]).square().mean()
        if rank == 0:
            self.last_step.fill_(step)
            loss = loss + size * self.rare.square().sum() if step % 3 == 0 else loss
        return loss


def make(seed):
    torch.manual_seed(seed)
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1)
    return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 9], 0.5)


def weights(model):
    return {name: tensor.numpy() for name, tensor in model.state_dict().items()}


def check_all_equal_one_process(results):
    model, optimizer, scheduler = make(0)
    for step in range(STEPS):
        optimizer.zero_grad()
        model.loss(step).backward()
        optimizer.step()
        scheduler.step()
    torch.testing.assert_close(results[0], weights(model))
    for result in results:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)


def train(member, group, seed, script):
    """`script` has, by step, the size to wait for or what this member does then."""
    model, *rest = make(seed)
    elastic = Elastic(group, model, *rest, bucket_size=100)
    for step in elastic.steps(STEPS):
        act = script.get(step)
        if isinstance(act, int) and group.size < act:
            time.sleep(0.01)
            elastic.commit(ok=False)
            continue
        if act == "die":  # in the backward pass, with some buckets under way
            model.layers[0].weight.register_hook(lambda gradient: die())
        if act == "retire":
            group.retire()
        model.loss(step, group.rank, group.size).backward()
        elastic.commit(ok=act != "vote no" or not script.pop(step))
    member.leave()
    return elastic.step, weights(model)


def founder(rank, folder, script):
    store = torch.distributed.FileStore(str(folder / "store"))
    turns = iter(range(9))

    def allgather(mine):
        turn = next(turns)
        store.set(f"{turn}/{rank}", mine)
        return [store.get(f"{turn}/{other}") for other in range(3)]

    member = convoy.init(rank, 3, allgather, address_file=folder / "job")
    return train(member, member.world, rank, script)


def newcomer(folder, script):
    member = convoy.join(folder / "job")
    until(lambda: 0 not in member.members())
    return train(member, member.enter(), 99, script)


def test_losses_votes_and_newcomers_change_no_result(tmp_path):
    dead, retired, *ended = in_processes(
        (founder, 0, tmp_path, {4: "die"}),
        (founder, 1, tmp_path, {2: "vote no", 7: 3, 8: "retire"}),
        (founder, 2, tmp_path, {}),
        (newcomer, tmp_path, {10: "vote no"}),
    )
    assert (dead, retired[0], ended[0][0], ended[1][0]) == (None, 9, STEPS, STEPS)
    check_all_equal_one_process([result for _, result in ended])


def on_members(size, function):
    """Models are made first, since threads share PyTorch's generator."""
    made = [make(rank) for rank in range(size)]

    def run(member):
        with member:
            return function(member.world, *made[member.id])

    return on_each(found(size), run)


def test_gradients_add_up_under_no_sync():
    def run(group, model, *rest):
        elastic = Elastic(group, model, *rest)
        for step in elastic.steps(STEPS):
            with elastic.no_sync():
                (model.loss(step, group.rank, 4) / 2).backward()
            (model.loss(step, group.rank + 2, 4) / 2).backward()
            assert elastic.commit()
        return weights(model)

    check_all_equal_one_process(on_members(2, run))


def test_a_loss_before_the_backward_pass_only_repeats_the_step():
    def run(group, model, *rest):
        elastic = Elastic(group, model, *rest, bucket_size=100)
        for step in elastic.steps(STEPS):
            if step == 3 and group.size == 3:
                group.barrier()
                if group.rank == 0:
                    return None
                with pytest.raises(convoy.PeerLostError):
                    group.barrier()
            model.loss(step, group.rank, group.size).backward()
            elastic.commit()
        return weights(model)

    check_all_equal_one_process(on_members(3, run)[1:])


def test_a_checkpoint_on_rank_0_reaches_all():
    def run(group, model, optimizer, scheduler):
        average = torch.optim.swa_utils.AveragedModel(copy.deepcopy(model))
        elastic = Elastic(group, model, optimizer, scheduler, extras=[average])
        if group.rank == 0:
            elastic.step = 5
            average.n_averaged += 7
        assert list(elastic.steps(5)) == []
        with pytest.raises(convoy.ArgumentError, match="another state"):
            Elastic(group, model, optimizer)
        return elastic.step, int(average.n_averaged)

    assert on_members(2, run) == [(5, 7)] * 2


def test_batches_are_shared_and_come_again_after_a_vote_of_no():
    def run(group, model, optimizer, scheduler):
        elastic, seen = Elastic(group, model, optimizer), []
        for batch in elastic.batches(range(14), batch_size=4, epochs=2):
            seen.append(batch.tolist())
            elastic.commit(ok=len(seen) != 2)
        assert seen.pop(1) == seen[1]
        return seen

    (alone,), (first, second) = on_members(1, run), on_members(2, run)
    assert (first, second) == ([batch[::2] for batch in alone], [batch[1::2] for batch in alone])
    assert len(alone) == 6 and alone[:3] != alone[3:]
    assert len({sample for batch in alone[:3] for sample in batch}) == 12


def test_misuse_is_an_error_and_the_loop_can_go_on(member):
    model, optimizer, _ = make(0)
    with pytest.raises(convoy.ArgumentError, match="`model` lacks"):
        Elastic(member.world, model.layers, optimizer)
    elastic = Elastic(member.world, model, optimizer)
    with pytest.raises(convoy.ArgumentError, match="no step is open"):
        elastic.commit()
    with pytest.raises(convoy.ArgumentError, match="must call commit"):
        list(elastic.steps(1))
    for step in elastic.steps(1):
        model.loss(step).backward()
        elastic.commit()
    assert elastic.step == 1


# Runs a program, whose rank 0 is killed in the middle of the second epoch.
DOOMED = """
import os, runpy, signal, sys
from convoy.torch import Elastic
commit = Elastic.commit
if os.environ["OMPI_COMM_WORLD_RANK"] == "0":
    Elastic.commit = lambda self, *votes, **named: (
        os.kill(os.getpid(), signal.SIGKILL) if self.step == 17 else commit(self, *votes, **named)
    )
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


def test_the_digits_example_loses_rank_0_and_gains_a_newcomer(tmp_path):
    """It pauses while a member is missing, so even the bits are those of an undisturbed run."""
    digits = [SOURCE / "examples/digits.py", "--epochs=10", "--least-members=2"]
    founders = mpirun(2, surviving=True) + python(DOOMED) + digits
    with started(founders, CONVOY_ADDRESS_FILE=tmp_path / "job") as job:
        output = ""
        while "step 17: 1 gone, 1 left" not in output:
            output += (line := job.stdout.readline())
            assert line, output
        output += output_of([sys.executable, *digits, "--join", f"file:{tmp_path}/job"])
        output += job.stdout.read()
    undisturbed = output_of([*mpirun(2), sys.executable, *digits])

    ending = r"ended after 120 steps with accuracy (\S+) and weights (\w+)"
    calm = re.findall(ending, undisturbed)
    assert "rank 1 joins" in output
    assert re.findall(ending, output) == calm == [calm[0]] * 2, output
    assert float(calm[0][0]) > 0.95
