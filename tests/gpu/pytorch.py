"""PyTorch's tensors, streams and DDP over Convoy, on one device: mpirun -n 2 pytorch.py DEVICE"""

import copy
import sys

import torch
import torch.distributed as dist

import convoy.torch  # noqa: F401

device = torch.device(sys.argv[1])


def filled_late(count, value):
    """On a GPU the value is still to be written when this returns."""
    tensor = torch.zeros(count, device=device)
    if tensor.is_cuda:
        torch.cuda._sleep(20_000_000)
    return tensor.fill_(value)


def collectives():
    for count in (3 << 20, 1, 5000):
        tensor = filled_late(count, rank + 1)
        dist.all_reduce(tensor)
        assert tensor.eq(3).all()
        parts = [torch.empty_like(tensor, dtype=torch.bfloat16) for _ in range(2)]
        dist.all_gather(parts, filled_late(count, rank).bfloat16())
        assert parts[0].eq(0).all() and parts[1].eq(1).all()
        dist.reduce_scatter(tensor, [part.float() for part in parts])
        assert tensor.eq(2 * rank).all()


def messages():
    for count in (1, 40 << 20):
        tensor = filled_late(count, 7 * (rank == 0))
        (dist.send if rank == 0 else dist.recv)(tensor, 1 - rank)
        assert tensor.eq(7).all()


def side_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        collectives()


def ddp_equals_one_process():
    torch.manual_seed(0)
    layers = [torch.nn.Linear(1024, 1024), torch.nn.Tanh(), torch.nn.Linear(1024, 1024)]
    alone = torch.nn.Sequential(*layers).to(device, torch.float64)
    shared = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(alone), bucket_cap_mb=4)
    for batch in torch.randn(5, 2, 8, 1024, dtype=torch.float64).to(device):
        for model, inputs in ((alone, batch), (shared, batch[rank])):
            model.zero_grad()
            model(inputs).square().mean().backward()
            torch.optim.SGD(model.parameters(), lr=1.0).step()
    torch.testing.assert_close(shared.module.state_dict(), alone.state_dict())


dist.init_process_group("convoy")
rank = dist.get_rank()
streams = [side_stream] if device.type == "cuda" else []
for case in (collectives, messages, *streams, ddp_equals_one_process):
    case()
    dist.barrier()
    if rank == 0:
        print(f"passed {case.__name__} on {device}, with PyTorch {torch.__version__}", flush=True)
dist.destroy_process_group()
