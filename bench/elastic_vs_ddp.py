"""Times a training step under Elastic and under DDP on Convoy's backend, in one job and by turns.

    torchrun --nproc-per-node=2 bench/elastic_vs_ddp.py

A round's time is that of its slowest rank, and its processor time the ranks' mean, with all their
threads. Each figure is the median of the rounds. A ratio above 1 means that Elastic is faster.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn

import convoy.torch

Step = Callable[[], None]
Workload = tuple[nn.Module, Tensor, type[torch.optim.SGD | torch.optim.AdamW]]

ROUND_SECONDS = 0.2


def linear() -> Workload:
    """32 MiB of gradients for a batch of 4, so that most of the step is communication."""
    layers = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(8)))
    return layers, torch.randn(4, 1024), torch.optim.SGD


def transformer() -> Workload:
    layers = (nn.TransformerEncoderLayer(256, 4, 1024, 0, batch_first=True) for _ in range(4))
    return nn.Sequential(*layers), torch.randn(4, 64, 256), torch.optim.AdamW


def convolution() -> Workload:
    """Many small tensors, and buffers."""
    blocks = (
        nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU())
        for _ in range(16)
    )
    return nn.Sequential(*blocks), torch.randn(8, 32, 16, 16), torch.optim.SGD


def tiny() -> Workload:
    """Next to no work, so the difference is what a step costs whatever the model."""
    layers = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    return layers, torch.randn(60, 64), torch.optim.AdamW


WORKLOADS = {make.__name__: make for make in (linear, transformer, convolution, tiny)}


def elastic_step(workload: Workload) -> Step:
    model, inputs, kind = workload
    world = convoy.torch.group_of()
    group = world.member.create_group(world.ids)
    elastic = convoy.torch.Elastic(group, model, kind(model.parameters(), lr=1e-4))
    steps = elastic.steps(2**62)

    def step() -> None:
        next(steps)
        model(inputs).square().mean().backward()
        if not elastic.commit():
            raise AssertionError("a step did not commit")

    return step


def ddp_step(workload: Workload, as_view: bool) -> Step:
    layers, inputs, kind = workload
    model = nn.parallel.DistributedDataParallel(layers, gradient_as_bucket_view=as_view)
    optimizer = kind(model.parameters(), lr=1e-4)

    def step() -> None:
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()

    return step


def seconds_each(step: Step, repeats: int) -> tuple[float, float]:
    """By the clock, and of processor time."""
    dist.barrier()
    began, used = time.perf_counter(), time.process_time()
    for _ in range(repeats):
        step()
    times = torch.tensor([time.perf_counter() - began, time.process_time() - used]) / repeats
    dist.all_reduce(times[:1], dist.ReduceOp.MAX)
    dist.all_reduce(times[1:], dist.ReduceOp.AVG)
    return times[0].item(), times[1].item()


def compare(name: str, steps: list[Step], rounds: int) -> None:
    for step in steps:
        seconds_each(step, 3)  # DDP arranges its buckets anew in its second step
    repeats = max(2, round(ROUND_SECONDS / seconds_each(steps[1], 3)[0]))
    times: list[list[tuple[float, float]]] = [[], []]
    for turn in range(rounds):
        for side in (turn % 2, 1 - turn % 2):
            times[side].append(seconds_each(steps[side], repeats))
    line = f"{name:<14}"
    for clock in range(2):
        ours, theirs = (statistics.median(each[clock] for each in side) * 1e3 for side in times)
        line += f" {ours:10.2f} {theirs:10.2f} {theirs / ours:6.2f}"
    if dist.get_rank() == 0:
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Times a training step: Elastic beside DDP.")
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument("--models", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--bucket-view", action="store_true", help="DDP's gradient_as_bucket_view")
    arguments = parser.parse_args()

    torch.set_num_threads(1)
    dist.init_process_group("convoy")
    torch.manual_seed(dist.get_rank())
    if dist.get_rank() == 0:
        path = convoy.torch.group_of().member.path_report(dist.get_world_size() - 1).path
        print(f"# PyTorch {torch.__version__}, {dist.get_world_size()} ranks, Convoy over {path}")
        print(f"{'# ms a step':<14} {'by the clock':>28} {'of processor time':>28}")
        print(f"{'#':<14}" + f" {'Elastic':>10} {'DDP':>10} {'ratio':>6}" * 2)
    for name in arguments.models:
        make = WORKLOADS[name]
        steps = [elastic_step(make()), ddp_step(make(), arguments.bucket_view)]
        compare(name, steps, arguments.rounds)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
