"""What PyTorch expects of a backend beyond its collectives."""

import runpy
from types import SimpleNamespace
from unittest import mock

import pytest

from support import output_of, python

torch = pytest.importorskip("torch", reason="no PyTorch")

import torch.distributed as dist  # noqa: E402
import torch.distributed._functional_collectives as functional  # noqa: E402

import convoy  # noqa: E402
import convoy.torch  # noqa: E402
from convoy.torch import _versions, _work  # noqa: E402


@pytest.mark.parametrize(
    ("version", "lacks", "why"),
    [("2.8.0", None, "oldest that it serves is 2.9"), ("3.1.0+cpu", "fork", "no torch._C.fork")],
)
def test_a_release_that_cannot_be_served_is_refused_by_name(monkeypatch, version, lacks, why):
    monkeypatch.setattr(torch, "__version__", version)
    if lacks:
        monkeypatch.delattr(torch._C, lacks)
    with pytest.raises(ImportError) as caught:
        runpy.run_path(_versions.__file__)
    assert f"PyTorch {version}" in str(caught.value) and why in str(caught.value)


def test_the_entry_point_registers_the_backend():
    output_of(
        python("""
        import importlib.metadata, sys, torch, torch.distributed as dist
        assert "convoy" not in sys.modules
        if not hasattr(dist.Backend, "_ensure_backend_registered"):  # it reads no entry points
            importlib.metadata.entry_points(group="torch.distributed.backends")["convoy"].load()()
        dist.init_process_group("convoy", store=dist.HashStore(), rank=0, world_size=1)
        dist.all_reduce(torch.ones(1))
        """)
    )


def barrier_after_dropped_calls(rank):
    for async_op in (False, True):
        parts, called = [torch.zeros(1), torch.zeros(1)], []
        dist.all_gather(parts, torch.tensor([rank + 1.0]), async_op=True)
        dist.all_reduce(torch.ones(1 << 20), async_op=True).get_future().then(called.append)
        work = dist.barrier(async_op=async_op)
        if async_op:
            work.wait()
        assert parts == [1, 2] and called


def test_a_barrier_completes_earlier_calls(job):
    job(barrier_after_dropped_calls)


def train_compiled(rank):
    torch.manual_seed(1)
    model = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    inputs = torch.randn(2, 4, 3)
    wanted = torch.autograd.grad(model(inputs).square().mean(), list(model.parameters()))
    compiled = torch.compile(torch.nn.parallel.DistributedDataParallel(model), backend="aot_eager")
    for _ in range(3):
        model.zero_grad()
        compiled(inputs[rank]).square().mean().backward()
        torch.testing.assert_close(tuple(p.grad for p in model.parameters()), wanted)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def total(tensor):
        return functional.all_reduce(tensor + 1, "sum", dist.group.WORLD) * 2

    assert total(torch.tensor([float(rank)])).tolist() == [6]


def test_compiled_models_train(job):
    job(train_compiled)


def premultiply(rank):
    for factor in (rank + 0.5, torch.tensor([rank + 0.5])):
        op = dist._make_nccl_premul_sum(factor)
        tensors = [torch.full([2], 2.0, dtype=torch.bfloat16) for _ in range(5)]
        everywhere, on_root, listed, part, of_list = tensors
        whole = torch.full([4], 2.0, dtype=torch.bfloat16)
        dist.all_reduce(everywhere, op)
        dist.reduce(on_root, 0, op)
        dist.all_reduce_coalesced([listed], op)
        dist.reduce_scatter_tensor(part, whole, op, async_op=True).wait()
        dist.reduce_scatter(of_list, list(whole.chunk(2)), op)
        assert [tensor[0] for tensor in tensors] == [4, 2 if rank else 4, 4, 4, 4]
        assert whole.tolist() == [2] * 4
    with pytest.raises(convoy.ArgumentError, match="floating-point"):
        dist.all_reduce(torch.ones(1, dtype=torch.int64), dist._make_nccl_premul_sum(0.5))


def test_premul_sum(job):
    job(premultiply)


def sparse_oddities(rank):
    tensor = (torch.eye(2) * 4 * rank).to_sparse()  # rank 0's is empty
    dist.all_reduce(tensor, dist.ReduceOp.AVG)
    assert tensor.to_dense().tolist() == [[2, 0], [0, 2]]
    with pytest.raises(convoy.UnsupportedError, match="no max"):
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
    with pytest.raises(convoy.MismatchError, match=rf"shape \[{2 + rank}, "):
        dist.all_reduce(torch.eye(2 + rank).to_sparse())


def test_sparse_tensors_are_averaged_and_checked(job):
    job(sparse_oddities)


def split(rank):
    world = dist.group.WORLD
    if _versions.RELEASE < (2, 15):  # these split only groups that are bound to a GPU
        world.bound_device_id = torch.device("cuda", 0)
        with mock.patch.multiple(
            torch.accelerator,
            is_available=lambda: True,
            current_accelerator=lambda: world.bound_device_id,
        ):
            part = dist.split_group(split_ranks=[[0, 2]])
    else:
        part = dist.split_group(split_ranks=[[0, 2]])
    if rank == 1:
        return part in (None, dist.GroupMember.NON_GROUP_MEMBER)
    total = torch.tensor([rank + 1])
    dist.all_reduce(total, group=part)
    dist.broadcast(total, src=2, group=part)
    ids = convoy.torch.group_of(part).ids
    dist.destroy_process_group(part)
    return total.item(), ids


def test_split_group(job):
    assert job(split, 3) == [(4, [0, 2]), True, (4, [0, 2])]


def ranges_of(profile):
    events = [event for event in profile.events() if event.name.startswith(("convoy:", "gloo:"))]
    return [(event.name, event.input_shapes) for event in events]


def use_a_mix(rank):
    """Says who served tensors on the processor, in the world and in a further group."""
    groups = [dist.group.WORLD, dist.new_group()]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for group in groups:
            total = torch.tensor([rank + 1])
            dist.all_reduce(total, group=group)
            assert total == 3
    for group in groups:
        convoy.torch.group_of(group).barrier()
        dist.barrier(group)
    gpus = groups[1]._get_backend(torch.device("cuda"))
    return {name for name, _ in ranges_of(profile)}, isinstance(gpus, dist.ProcessGroupGloo)


@pytest.mark.parametrize(
    "backends", ["cpu:convoy,cuda:gloo", "cuda:gloo,cpu:convoy", "cpu:gloo,cuda:convoy"]
)
def test_each_backend_of_a_mix_gets_its_devices(job, backends):
    server = "convoy" if "cpu:convoy" in backends else "gloo"
    assert job(use_a_mix, 2, backends) == [({f"{server}:all_reduce"}, server == "convoy")] * 2


def debug_in_detail(rank):
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    group, total = dist.new_group(), torch.tensor([rank + 1])
    dist.all_reduce(total, group=group)
    return total.item(), convoy.torch.group_of(group).size, dist.group.WORLD.name()


def test_it_has_its_name_and_works_under_pytorchs_checks(job):
    assert job(debug_in_detail) == [(3, 2, "convoy")] * 2


def profile_calls(rank):
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
        dist.all_reduce(torch.ones(2, 3))
        dist.all_gather([torch.ones(5), torch.ones(5)], torch.ones(5), async_op=True).wait()
        (dist.recv if rank else dist.send)(torch.ones(7), 1 - rank)
    return ranges_of(profile)


def test_calls_show_in_the_profiler(job):
    both = [("convoy:all_reduce", [[2, 3]]), ("convoy:all_gather", [[5]])]
    assert job(profile_calls) == [[*both, (f"convoy:{name}", [[7]])] for name in ("send", "recv")]


def test_a_future_names_the_gpus_of_its_tensors():
    """With stand-ins, since PyTorch makes neither such tensors nor such futures without a GPU."""
    gpu = torch.device("cuda", 1)
    outputs = [torch.ones(1), *[SimpleNamespace(is_cuda=True, device=gpu)] * 2]
    with mock.patch("torch.futures.Future") as future:
        _work.Work((), outputs, _work.Waiters()).get_future()
    future.assert_called_once_with(devices=[gpu])
