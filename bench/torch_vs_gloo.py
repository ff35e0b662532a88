"""Times torch.distributed with Convoy and with Gloo, in one job and by turns.

    torchrun --nproc-per-node=2 bench/torch_vs_gloo.py
    CONVOY_PATHS=tcp torchrun --nproc-per-node=2 bench/torch_vs_gloo.py

A round's time is that of its slowest rank. Each figure is the median of the rounds.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import convoy.torch

Step = Callable[[], object]

ROUND_SECONDS = 0.05


def seconds_each(step: Step, repeats: int) -> float:
    dist.barrier()
    began = time.perf_counter()
    for _ in range(repeats):
        step()
    slowest = torch.tensor((time.perf_counter() - began) / repeats, dtype=torch.float64)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.item()


def compare(name: str, steps: list[Step], rounds: int) -> None:
    for step in steps:
        seconds_each(step, 3)  # DDP arranges its buckets anew in its second step
    repeats = [max(2, round(ROUND_SECONDS / seconds_each(step, 3))) for step in steps]
    times: list[list[float]] = [[], []]
    for turn in range(rounds):
        for side in (turn % 2, 1 - turn % 2):
            times[side].append(seconds_each(steps[side], repeats[side]))
    ours, theirs = (statistics.median(of_side) * 1e6 for of_side in times)
    if dist.get_rank() == 0:
        print(f"{name:<24} {ours:12.1f} {theirs:12.1f} {theirs / ours:7.2f}", flush=True)


def allreduce(group: dist.ProcessGroup | None, size: int) -> Step:
    tensor = torch.full([size // 4], dist.get_rank() + 1.0)
    dist.all_reduce(tensor, group=group)
    if not (tensor == sum(range(dist.get_world_size() + 1))).all():
        raise AssertionError("the sum is wrong")
    tensor.zero_()  # so that repeated sums stay finite
    return lambda: dist.all_reduce(tensor, group=group)


def ddp_step(group: dist.ProcessGroup | None) -> Step:
    """32 MiB of gradients for a batch of 4, so that most of the step is communication."""
    torch.manual_seed(0)
    layers = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(8)))
    model = nn.parallel.DistributedDataParallel(
        layers, process_group=group, gradient_as_bucket_view=True
    )
    optimizer, inputs = torch.optim.SGD(model.parameters(), lr=1e-3), torch.randn(4, 1024)

    def step() -> None:
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description="Times torch.distributed: Convoy beside Gloo.")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--kib", type=int, nargs="*", default=[4, 64, 1024, 16384], help="sizes")
    arguments = parser.parse_args()

    torch.set_num_threads(1)
    dist.init_process_group("convoy")
    groups: list[Any] = [None, dist.new_group(backend="gloo")]
    if dist.get_rank() == 0:
        path = convoy.torch.group_of().member.path_report(dist.get_world_size() - 1).path
        print(f"# PyTorch {torch.__version__}, {dist.get_world_size()} ranks, Convoy over {path}")
        print(f"{'# microseconds':<24} {'convoy':>12} {'gloo':>12} {'ratio':>7}")
    for kib in arguments.kib:
        steps = [allreduce(group, kib << 10) for group in groups]
        compare(f"allreduce of {kib} KiB", steps, arguments.rounds)
    compare("DDP step", [ddp_step(group) for group in groups], arguments.rounds)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
