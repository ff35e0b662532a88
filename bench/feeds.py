"""Measures feeds: bench/feeds.py spread|publish|churn

spread   the time until 8 hosts on 1 Gbit/s links have a state, beside other ways to send it
publish  how long publishing holds the learner, beside a plain copy
churn    whether versions stay whole, and memory flat, while subscribers are killed

It makes its hosts as network namespaces. Ways take turns, and each figure is a median.
"""

import argparse
import contextlib
import os
import random
import select
import shlex
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy

import convoy

SOURCE = Path(__file__).resolve().parents[1]
TENSORS = 16
HOSTS = 8
Process = subprocess.Popen[bytes]


def make_state(mib: int) -> list[Any]:
    return [numpy.ones((mib << 20) // 4 // TENSORS, numpy.float32) for _ in range(TENSORS)]


def start(stack: contextlib.ExitStack, host: int | None, *arguments: object) -> Process:
    command = [sys.executable, "-u", __file__, *map(str, arguments)]
    if host is not None:
        command = [f"{SOURCE}/scripts/lib/on-host", f"host{host}", "exec", shlex.join(command)]
    process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0))
    stack.callback(process.kill)
    return process


def spread_as_rank(options: argparse.Namespace) -> None:
    import torch
    import torch.distributed as dist

    rank, state, job = options.rank, make_state(options.mib), options.folder / "job"
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    store = f"file://{options.folder}/store"
    dist.init_process_group("gloo", store, rank=rank, world_size=HOSTS + 1)
    if rank == 0:
        member = convoy.create(role="learner", address_file=job, listen="10.77.0.1")
        feed = member.publisher("state")
    else:
        member = convoy.join(job, role=f"collector{rank}")
        subscription = member.subscribe("learner", "state")

    def send_to(count: int) -> None:
        if rank == 0:
            for other in range(1, count + 1):
                member.send(state, member.find(f"collector{other}"))
        elif rank <= count:
            member.recv(into=state)

    def broadcast() -> None:
        works = [dist.broadcast(torch.from_numpy(each), 0, async_op=True) for each in state]
        for work in filter(None, works):
            work.wait()

    ways: dict[str, Callable[[], object]] = {
        "one transfer": lambda: send_to(1),
        "feed": lambda: feed.publish(state) if rank == 0 else subscription.fetch(into=state),
        "loop of sends": lambda: send_to(HOSTS),
        "Gloo's broadcast": broadcast,
    }
    ways["feed, new memory"] = ways["feed"]
    # A feed's first two versions go into pages that have never been touched.
    turns = ["feed, new memory"] * 2 + list(ways)[:-1] * options.rounds
    times: dict[str, list[float]] = {name: [] for name in ways}
    for mark, name in enumerate(turns, 2):
        for tensor in state:
            tensor.fill(mark if rank == 0 else 0)
        dist.barrier()
        began = time.monotonic()
        ways[name]()
        span = torch.tensor([-began if rank == 0 else -1e18, time.monotonic()], dtype=torch.float64)
        dist.all_reduce(span, dist.ReduceOp.MAX)
        times[name].append(span.sum().item())
        if (rank == 1 or name != "one transfer") and any((each != mark).any() for each in state):
            raise SystemExit(f"{name} gave rank {rank} a wrong state")
    if rank == 0:
        print(f"# {options.mib} MiB to {HOSTS} hosts: seconds, multiples of one transfer, rounds")
        for name, samples in times.items():
            ratio = statistics.median(samples) / statistics.median(times["one transfer"])
            rounds = " ".join(f"{sample:.2f}" for sample in samples)
            print(f"{name:<18} {statistics.median(samples):6.2f} {ratio:6.2f}   {rounds}")
    dist.barrier()


def spread(options: argparse.Namespace, stack: contextlib.ExitStack) -> None:
    arguments = ["--mib", options.mib, "--rounds", options.rounds, "--folder", options.folder]
    ranks = [start(stack, 1 + r, "spread", *arguments, "--rank", r) for r in range(HOSTS + 1)]
    print(ranks[0].communicate()[0].decode(), end="")
    if any(rank.wait() for rank in ranks):
        raise SystemExit("a rank has failed")


def subscribe(options: argparse.Namespace) -> None:
    """Prints each version once it has checked every element of it."""
    member = convoy.join(options.folder / "job", log="error")
    subscription, state = member.subscribe("learner", "state"), make_state(options.mib)
    while True:
        subscription.fetch(into=state)
        is_whole = all((tensor == subscription.version).all() for tensor in state)
        os.write(1, f"{subscription.version if is_whole else 'mixed'}\n".encode())


def start_subscriber(
    options: argparse.Namespace, stack: contextlib.ExitStack, host: int | None
) -> Process:
    return start(stack, host, "subscribe", "--mib", options.mib, "--folder", options.folder)


def read_versions(subscriber: Process, patience: float) -> list[int]:
    assert subscriber.stdout
    if not select.select([subscriber.stdout], [], [], patience)[0]:
        if patience:
            raise SystemExit("a subscriber gets nothing")
        return []
    words = subscriber.stdout.read(1 << 16).split()
    if b"mixed" in words or (patience and not words):
        raise SystemExit("a subscriber has seen a mix of versions, or has failed")
    return [*map(int, words)]


class Learner:
    def __init__(self, options: argparse.Namespace, stack: contextlib.ExitStack) -> None:
        settings = {"address_file": options.folder / "job", "listen": "10.77.0.254", "log": "error"}
        self.member = stack.enter_context(
            convoy.create(role="learner", peer_timeout=600, **settings)
        )
        self.feed, self.state = self.member.publisher("state"), make_state(options.mib)
        self.version = 0

    def change(self) -> None:
        self.version += 1
        for tensor in self.state:
            tensor.fill(self.version)


def seconds_of(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def publish(options: argparse.Namespace, stack: contextlib.ExitStack) -> None:
    learner, subscribers = Learner(options, stack), list[Process]()
    whole = numpy.ones(options.mib << 20, numpy.uint8)
    copy = whole.copy()
    print(f"# {options.mib} MiB: subscribers, frozen, ms to publish, ms to copy, ratio")
    for count, frozen in (1, 0), (32, 1):
        while len(subscribers) < count:
            subscribers.append(start_subscriber(options, stack, None))
        copies, publishes = [], []
        for turn in range(-4, 3 * options.rounds):
            whole.fill(turn % 256)
            copies.append(seconds_of(lambda: numpy.copyto(copy, whole)))
            learner.change()
            publishes.append(seconds_of(lambda: learner.feed.publish(learner.state)))
            if frozen and turn == -3:
                subscribers[0].send_signal(signal.SIGSTOP)
            for subscriber in subscribers[frozen if turn >= -3 else 0 :]:
                while learner.version not in read_versions(subscriber, 120):
                    pass
        ours, plain = (statistics.median(samples[4:]) * 1000 for samples in (publishes, copies))
        print(f"{count:3} {frozen:2} {ours:8.2f} {plain:8.2f} {ours / plain:6.2f}")


def resident_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20


def churn(options: argparse.Namespace, stack: contextlib.ExitStack) -> None:
    """Six subscribers have a host each, and so relay. Two share the learner's."""
    learner, hosts = Learner(options, stack), [1, 2, 3, 4, 5, 6, None, None]
    stacks = [stack.enter_context(contextlib.ExitStack()) for _ in hosts]
    subscribers = [start_subscriber(options, *place) for place in zip(stacks, hosts, strict=True)]
    fetches, checked, kills = [0] * len(hosts), 0, 0
    print(f"# {options.mib} MiB: kills, versions published, versions checked, the learner's MiB")
    while kills < options.kills:
        learner.change()
        learner.feed.publish(learner.state)
        time.sleep(random.uniform(0, 0.05))
        for slot, subscriber in enumerate(subscribers):
            fresh = len(read_versions(subscriber, 0))
            fetches[slot] += fresh
            checked += fresh
            if subscriber.poll() is not None:
                raise SystemExit("a subscriber has failed")
        if (
            sum(map(bool, fetches)) < len(hosts) - 1
            or not fetches[slot := random.randrange(len(hosts))]
        ):
            continue
        stacks[slot].close()
        subscribers[slot], fetches[slot] = start_subscriber(options, stacks[slot], hosts[slot]), 0
        kills += 1
        if kills % max(options.kills // 10, 1) == 0:
            print(f"{kills:5} {learner.version:7} {checked:7} {resident_mib():8.1f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", choices=["spread", "publish", "churn", "subscribe"])
    parser.add_argument("--mib", type=int, help="of the state (256, 64 and 8)")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--kills", type=int, default=500)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--on-hosts", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.mib = options.mib or {"spread": 256, "publish": 64}.get(options.what, 8)
    if options.folder:
        (spread_as_rank if options.what == "spread" else subscribe)(options)
    elif options.on_hosts:
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
            options.folder = Path(folder)
            {"spread": spread, "publish": publish, "churn": churn}[options.what](options, stack)
    else:
        rate = 10**9 if options.what == "spread" else 0
        hosts = [f"{SOURCE}/bench/comparison/with-hosts", str(HOSTS + 1), str(rate), "1", "0"]
        command = [f"{SOURCE}/scripts/isolated", *hosts, sys.executable, *sys.argv, "--on-hosts"]
        os.execv(command[0], command)


if __name__ == "__main__":
    main()
