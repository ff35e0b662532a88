"""The backend beside Gloo: every case runs on both, in one job, with the same seeded inputs."""

import copy
import traceback
import warnings

import pytest

from support import in_processes

torch = pytest.importorskip("torch", reason="no PyTorch")

import torch.distributed as dist  # noqa: E402
import torch.distributed._functional_collectives as functional  # noqa: E402
from torch import nn  # noqa: E402
from torch.distributed import ReduceOp  # noqa: E402
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook  # noqa: E402
from torch.distributed.device_mesh import DeviceMesh  # noqa: E402
from torch.distributed.fsdp import fully_shard  # noqa: E402

import convoy.torch  # noqa: E402, F401

RANKS = 3
CASES = {}


def case(function):
    """It takes a group and a rank, and returns what it got."""
    CASES[function.__name__] = function
    return function


def collective(function):
    """A case that also takes `call`, and runs once blocking and once with async_op."""

    def run(group, rank, async_op):
        def call(operation, *arguments, **keywords):
            work = operation(*arguments, group=group, async_op=async_op, **keywords)
            if async_op:
                work.wait()

        return function(call, rank)

    CASES[function.__name__] = lambda group, rank: run(group, rank, False)
    CASES[f"{function.__name__}_async"] = lambda group, rank: run(group, rank, True)
    return function


def draw(*shape, dtype=torch.float32):
    """Small whole numbers, so that no order of summing rounds."""
    return torch.randint(-3, 4, shape).to(dtype)


@collective
def all_reduce(call, rank):
    arithmetic = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
    bitwise = [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]
    floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    integers = [torch.int8, torch.uint8, torch.int32, torch.int64]
    trials = [(draw(5, 7, dtype=dtype), op) for dtype in floats + integers for op in arithmetic]
    trials += [(draw(9, dtype=dtype), op) for dtype in integers for op in bitwise]
    trials += [(draw(*shape), ReduceOp.SUM) for shape in [(), (0,), (300_001,)]]
    trials += [(draw(4, 6).T, ReduceOp.SUM), (torch.complex(draw(4), draw(4)), ReduceOp.SUM)]
    for tensor, op in trials:
        call(dist.all_reduce, tensor, op=op)
    return [tensor for tensor, _ in trials]


@collective
def sparse_all_reduce(call, rank):
    tensors = [draw(9, 4).to_sparse(), draw(6, 2, 3).relu().to_sparse(1)]
    for tensor in tensors:
        call(dist.all_reduce, tensor)
    return [tensor.to_dense() for tensor in tensors]


@collective
def all_reduce_coalesced(call, rank):
    tensors = [draw(3), draw(40_000), draw(2, 2)]
    call(dist.all_reduce_coalesced, tensors, op=ReduceOp.MAX)
    return tensors


@collective
def reduce(call, rank):
    tensor = draw(50)
    call(dist.reduce, tensor, dst=1, op=ReduceOp.MIN)
    return tensor if rank == 1 else None


@collective
def broadcast(call, rank):
    tensor = draw(3, 50_000)
    call(dist.broadcast, tensor, src=2)
    call(dist.barrier)
    return tensor


@collective
def all_gather(call, rank):
    parts, whole = [draw(2, 3) for _ in range(RANKS)], draw(2 * RANKS, 3)
    call(dist.all_gather, parts, draw(2, 3))
    call(dist.all_gather_into_tensor, whole, draw(2, 3))
    return parts, whole


@collective
def all_gather_coalesced(call, rank):
    outputs = [[draw(2), draw(3, 2)] for _ in range(RANKS)]
    call(dist.all_gather_coalesced, outputs, [draw(2), draw(3, 2)])
    return outputs


@collective
def reduce_scatter(call, rank):
    from_list, from_whole = draw(4), draw(2, 5)
    call(dist.reduce_scatter, from_list, [draw(4) for _ in range(RANKS)], op=ReduceOp.MAX)
    call(dist.reduce_scatter_tensor, from_whole, draw(2 * RANKS, 5))
    return from_list, from_whole


@collective
def gather_and_scatter(call, rank):
    parts, mine = [draw(2, 3) for _ in range(RANKS)] if rank == 1 else None, draw(2, 3)
    call(dist.gather, draw(2, 3), parts, dst=1)
    call(dist.scatter, mine, [draw(2, 3) for _ in range(RANKS)] if rank == 2 else None, src=2)
    return parts, mine


@collective
def all_to_all_single(call, rank):
    rows = [[1, 1, 1], [1, 0, 4], [1, 2, 3]]  # rank 0's are equal, and it does not give them
    sent, taken = rows[rank], [row[rank] for row in rows]
    equal, unequal = draw(2 * RANKS, 3), draw(sum(taken), 2)
    call(dist.all_to_all_single, equal, draw(2 * RANKS, 3))
    call(dist.all_to_all_single, unequal, draw(sum(sent), 2), *([taken, sent] if rank else []))
    return equal, unequal


@case
def objects(group, rank):
    gathered, broadcast, scattered = [None] * RANKS, [{"from": rank}], [None]
    on_root = [None] * RANKS if rank == 0 else None
    dist.all_gather_object(gathered, "x" * rank, group)
    dist.broadcast_object_list(broadcast, src=1, group=group)
    dist.scatter_object_list(scattered, ["a", "bb", "ccc"], src=2, group=group)
    dist.gather_object(rank, on_root, dst=0, group=group)
    return torch.tensor(list(repr([gathered, broadcast, scattered, on_root]).encode()))


@case
def send_and_recv(group, rank):
    first, second = draw(100_000), draw(3)
    if rank == 0:
        works = [dist.isend(first, 2, group, tag=1), dist.isend(second, 2, group, tag=2)]
        assert all(work.wait() for work in works)
    elif rank == 2:
        assert dist.recv(second, 0, group, tag=2) == 0
        dist.irecv(first, 0, group, tag=1).wait()
    return first, second


@case
def recv_from_any_source(group, rank):
    if rank != 1:
        return dist.send(draw(4), 1, group)
    tensors = [draw(4), draw(4)]
    return {dist.recv(tensor, group=group): tensor for tensor in tensors}


@case
def batch_isend_irecv(group, rank):
    got = draw(100_000)
    operations = [
        dist.P2POp(dist.isend, draw(100_000), (rank + 1) % RANKS, group),
        dist.P2POp(dist.irecv, got, (rank - 1) % RANKS, group),
    ]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    return got


@case
def new_group(group, rank):
    tensor = draw(5)
    for ranks in ([0, 2], [1], [0, 2], [1, 2]):
        subgroup = dist.new_group(ranks, backend=dist.get_backend(group))
        if rank in ranks:
            dist.all_reduce(tensor, group=subgroup)
            dist.broadcast(tensor, ranks[-1], subgroup)
    return tensor


@case
def futures(group, rank):
    works = [dist.all_reduce(draw(size), group=group, async_op=True) for size in (200_000, 1, 70)]
    chained = [work.get_future().then(lambda future: future.value()[0] * 2) for work in works]
    results = torch.futures.wait_all(chained)
    if dist.get_backend(group) == "convoy":  # Gloo completes a future before its work
        assert all(work.is_completed() for work in works)
    return results


@case
def functional_collectives(group, rank):
    results = [
        functional.all_reduce(draw(6), "sum", group),
        functional.all_gather_tensor(draw(2), 0, group),
        functional.reduce_scatter_tensor(draw(6), "max", 0, group),
        functional.all_to_all_single(draw(6), None, None, group),
        functional.broadcast(draw(3), 1, group),
    ]
    return [result + 0 for result in results]


def make_model():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(10, 200), nn.Tanh(), nn.Linear(200, 200), nn.Linear(200, 1))


def train(model, rank):
    generator = torch.Generator().manual_seed(rank)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    losses = []
    for _ in range(8):
        inputs = torch.randn(16, 10, generator=generator)
        losses.append((model(inputs) - inputs[:, :1]).square().mean())
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses).detach()


def train_with_ddp(group, rank, hook=None, state=None, **options):
    model = make_model().insert(1, nn.BatchNorm1d(200))
    nn.init.constant_(model[0].bias, rank)  # DDP replaces it with rank 0's
    wrapped = nn.parallel.DistributedDataParallel(model, process_group=group, **options)
    if hook:
        wrapped.register_comm_hook(state, hook)
    return train(wrapped, rank), copy.deepcopy(dict(model.state_dict()))


@case
def ddp(group, rank):
    return train_with_ddp(group, rank, bucket_cap_mb=0.01)


@case
def ddp_with_unused_parameters(group, rank):
    return train_with_ddp(group, rank, find_unused_parameters=True, gradient_as_bucket_view=True)


@case
def ddp_with_a_hook(group, rank):
    return train_with_ddp(group, rank, default_hooks.allreduce_hook, group)


@case
def ddp_with_a_hook_that_waits_in_its_callback(group, rank):
    state = powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2)
    return train_with_ddp(group, rank, powerSGD_hook.powerSGD_hook, state)[0]


@case
def ddp_with_the_built_in_fp16_hook(group, rank):
    model = nn.parallel.DistributedDataParallel(nn.Linear(5, 4), process_group=group)
    model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    model(RANKS * draw(2, 5)).sum().backward()  # which DDP's division leaves whole
    return model.module.weight.grad


@case
def ddp_with_sparse_gradients(group, rank):
    model = nn.Embedding(10, 3, sparse=True)
    wrapped = nn.parallel.DistributedDataParallel(model, process_group=group)
    wrapped(torch.randint(10, (4,))).square().sum().backward()
    return model.weight.grad.to_dense()


@case
def fsdp2(group, rank):
    model, mesh = make_model(), DeviceMesh.from_group(group, "cpu")
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return train(model, rank), [p.full_tensor().detach() for p in model.parameters()]


def compare_all(rank, path):
    warnings.simplefilter("ignore", FutureWarning)  # the names that all versions have are old
    dist.init_process_group("convoy", f"file://{path}", rank=rank, world_size=RANKS)
    gloo = dist.new_group(backend="gloo")
    failures = {}
    for name, function in CASES.items():
        results = []
        for group in (dist.group.WORLD, gloo):
            torch.manual_seed(rank)
            results.append(function(group, rank))
        tolerance = 1e-5 if "ddp" in name or "fsdp" in name else 0
        try:
            torch.testing.assert_close(*results, rtol=10 * tolerance, atol=tolerance)
        except AssertionError:
            failures[name] = traceback.format_exc()
    dist.destroy_process_group()
    return failures


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    path = tmp_path_factory.mktemp("backend") / "store"
    return in_processes(*[(compare_all, rank, path) for rank in range(RANKS)])


@pytest.mark.parametrize("name", CASES)
def test_it_gives_what_gloo_gives(failures, name):
    assert [of_rank.get(name) for of_rank in failures] == [None] * RANKS
