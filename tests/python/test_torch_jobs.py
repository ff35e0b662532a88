"""The backend's launchers and failures, and what Gloo cannot be asked."""

import re
import sys
from datetime import timedelta

import pytest

from support import SOURCE, die, free_port, mpirun, output_of, python, until

torch = pytest.importorskip("torch", reason="no PyTorch")

import torch.distributed as dist  # noqa: E402

import convoy  # noqa: E402
import convoy.torch  # noqa: E402

# The last group is left for the interpreter's exit to end.
PROGRAM = """
import sys, torch, torch.distributed as dist, convoy.torch
for turn in range(int(sys.argv[1])):
    if turn > 0:
        dist.destroy_process_group()
    dist.init_process_group("convoy")
    total = torch.tensor([dist.get_rank() + 1])
    dist.all_reduce(total, group=dist.new_group([0, 1]), async_op=True).get_future().wait()
    print(f"sum {total.item()} of {dist.get_world_size()}\\n", end="", flush=True)
try:
    dist.barrier(dist.new_group(backend="gloo"))
    print("gloo works\\n", end="")
except RuntimeError as error:
    print(f"gloo needs MASTER_ADDR: {'MASTER_ADDR' in str(error)}\\n", end="")
"""


def check_launch(command, turns, of_gloo, **environment):
    lines = output_of([*command, turns], **environment).splitlines()
    assert (lines.count("sum 3 of 2"), lines.count(of_gloo)) == (2 * turns, 2), lines


def test_mpirun_needs_no_variable():
    check_launch(mpirun(2) + python(PROGRAM), 2, "gloo needs MASTER_ADDR: True")


def test_mpirun_with_an_address_has_a_store():
    """One turn: with any backend, a second can reach rank 0's old store just before that goes."""
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    check_launch(mpirun(2) + python(PROGRAM), 1, "gloo works", **address)


def torchrun():
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *address]


def test_torchrun():
    check_launch([*torchrun(), "--no-python", *python(PROGRAM)], 2, "gloo works")


def test_the_benchmark_runs():
    output = output_of([*torchrun(), SOURCE / "bench/torch_vs_gloo.py", "--rounds=1", "--kib=4"])
    assert len(re.findall(r"^(allreduce of 4 KiB|DDP step)( +[0-9.]+){3}$", output, re.M)) == 2


def beyond_gloo(rank):
    mean = torch.tensor([rank + 1.0])
    dist.all_reduce(mean, dist.ReduceOp.AVG)
    assert mean == 1.5

    parts = [torch.zeros(1), torch.zeros(2, 2).T]
    work = dist.all_gather(parts, torch.arange(1.0, 2 + 3 * rank), async_op=True)
    until(work.is_completed)
    assert [part.tolist() for part in parts] == [[1], [[1, 2], [3, 4]]]

    outputs = [torch.zeros(rank + 1), torch.zeros(rank + 1)]
    dist.all_to_all(outputs, [torch.full([size], 10.0 * rank + size) for size in (1, 2)])
    assert torch.cat(outputs).tolist() == [[1, 11], [2, 2, 12, 12]][rank]

    part = torch.zeros(rank + 1)
    dist.reduce_scatter(part, [torch.ones(1), torch.full([2], 5.0)])
    assert part.tolist() == [[2], [10, 10]][rank]

    strided = torch.arange(6.0)
    with dist._coalescing_manager(device=torch.device("cpu"), async_ops=True) as batch:
        dist.all_reduce(strided[::2])
    batch.wait()
    assert strided.tolist() == [0, 1, 4, 3, 8, 5]

    # The future of a receive that has to wait holds up no other.
    late = dist.irecv(part, 1 - rank, tag=-1).get_future()
    dist.barrier(async_op=True).get_future().wait()
    dist.send(torch.full([2 - rank], 7.0), 1 - rank, tag=-1)
    assert late.wait()[0].tolist() == [7] * (rank + 1)

    if hasattr(dist, "gather_single"):
        whole = torch.zeros(2)
        dist.gather_single(torch.tensor([rank + 1.0]), whole, dst=1)
        assert whole.tolist() == [[0, 0], [1, 2]][rank]
    return True


def test_what_gloo_lacks(job):
    assert job(beyond_gloo) == [True, True]


def refusals(rank):
    tensor = torch.zeros(2)
    with pytest.raises(convoy.ArgumentError, match="has 1 tensors"):
        dist.all_gather([tensor], tensor)
    with pytest.raises(convoy.ArgumentError, match="must have 2 elements"):
        dist.gather(tensor, [torch.zeros(1), torch.zeros(3)], dst=rank)
    with pytest.raises(convoy.ArgumentError, match="3 rows"):
        dist.all_to_all_single(torch.zeros(3), torch.zeros(3))

    impatient = dist.new_group(timeout=timedelta(seconds=0.05))
    with pytest.raises(convoy.TimeoutError, match=r"0\.05 s"):
        dist.recv(tensor, 1 - rank, impatient)
    work = dist.irecv(tensor, 1 - rank)
    with pytest.raises(convoy.TimeoutError):
        work.wait(timedelta(seconds=0.01))
    dist.barrier()
    dist.send(torch.ones(2), 1 - rank)
    assert work.wait() and tensor.tolist() == [1, 1]

    with pytest.raises(convoy.MismatchError, match="float64"):
        dist.all_reduce(tensor.double() if rank else tensor)
    return True


def test_bad_calls_and_timeouts_raise(job):
    assert job(refusals) == [True, True]


def lose_rank_1(rank):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    loss = model(torch.ones(2)).sum()
    dist.barrier()
    if rank == 1:
        die()
    with pytest.raises(RuntimeError, match=r"member 1 \S+ died"):
        loss.backward()
    with pytest.raises(convoy.PeerLostError) as caught:
        dist.barrier()
    return caught.value.peer


def test_a_loss_is_raised_from_the_backward_pass(job):
    assert job(lose_rank_1) == [1, None]


def destroy_at_once(rank):
    """A rank that is done destroys the group while the other still has its part to take."""
    for turn in range(30):
        group, tensor = dist.new_group(), torch.full([1 << turn % 20], float(rank))
        if turn % 2:
            dist.broadcast(tensor, 1, group)
        elif rank == 1:
            dist.send(tensor, 0, group)
        else:
            dist.recv(tensor, 1, group)
        dist.destroy_process_group(group)
        assert tensor.min() == 1
    return True


def test_destroying_a_group_takes_nothing_from_the_others(job):
    assert job(destroy_at_once) == [True, True]


def request_and_reply(rank):
    group = dist.new_group([1, 2], backend="convoy")
    dist.barrier()  # Gloo's start fails on the others if a rank is gone too soon
    if rank == 0:
        return None
    member = convoy.torch.group_of(group).member
    if member.id == 1:
        member.send({"call": "double", "x": torch.arange(3)}, 0, tag=7)
        return member.recv(0, tag=7, library=torch).tolist()
    with member.probe() as message:
        request = message.recv(library=torch)
    member.send(request["x"] * 2, message.peer, tag=message.tag)
    return request["call"]


def test_a_group_beside_another_backends_world_carries_messages(job):
    assert job(request_and_reply, 3, "gloo") == [None, "double", [0, 2, 4]]


def refuse_a_list(rank):
    mine = torch.ones(2)
    if rank == 1:
        with pytest.raises(convoy.ArgumentError, match="the list has 1 tensors"):
            dist.all_gather([torch.empty(2)], mine)
    with pytest.raises(convoy.MismatchError, match=r"rank 1 .* refused"):
        dist.all_gather([torch.empty(2), torch.empty(2)], mine)


def test_a_call_that_one_rank_refuses_fails_on_the_other(job):
    job(refuse_a_list)
