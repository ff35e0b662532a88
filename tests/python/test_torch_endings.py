"""Timeouts, aborts, shutdowns and restarts. Ranks wait for each other by files, never by clocks."""

import os
import pickle
import signal
import time
from datetime import timedelta
from pathlib import Path

import numpy
import pytest

from support import PATIENCE, die, in_processes, in_thread, on_each, until

torch = pytest.importorskip("torch", reason="no PyTorch")

import torch.distributed as dist  # noqa: E402

import convoy  # noqa: E402
import convoy.torch  # noqa: E402

SHORT = timedelta(seconds=0.2)


def test_a_group_has_a_timeout_of_its_own(worlds):
    with pytest.raises(convoy.ArgumentError, match="above 0"):
        worlds[0].set_timeout(0)
    request = worlds[0].start.barrier()
    worlds[0].set_timeout(0.1)
    with pytest.raises(convoy.TimeoutError, match=r"the group's timeout of 0\.1 s"):
        request.wait(PATIENCE)


def test_freeing_with_a_timeout_leaves_late_members_their_data(worlds):
    worlds[0].broadcast(numpy.array([7]), root=0)
    in_thread(worlds[0].free, timeout=0).result(PATIENCE)

    def receive(world):
        value = numpy.array([0])
        world.broadcast(value, root=0)
        return value[0]

    assert on_each(worlds[1:], receive) == [7, 7]


def wait_alone(rank):
    os.environ["CONVOY_TIMEOUT"] = "1h"  # which gives way
    made, changed, awaited = dist.new_group(timeout=SHORT), dist.new_group(), dist.new_group()
    for group in (changed, awaited):
        group.set_timeout(SHORT)
    if rank == 0:
        for group in (made, changed):
            with pytest.raises(dist.DistBackendError, match=r"rank 1 .* 0\.2 s") as caught:
                dist.all_reduce(torch.ones(1), group=group)
        for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
            assert isinstance(error, convoy.TimeoutError) and error.peer == 1
            assert isinstance(error, dist.DistBackendError)
        with pytest.raises(RuntimeError, match=r"rank 1 .* 0\.2 s"):
            dist.all_reduce(torch.ones(1), group=awaited, async_op=True).get_future().wait()
    dist.barrier()


def test_collectives_keep_their_groups_timeout(job):
    job(wait_alone)


def monitor(rank):
    world, groups = dist.group.WORLD, [dist.new_group() for _ in range(2)]
    world.monitored_barrier(timedelta(seconds=PATIENCE))
    if rank == 0:
        with pytest.raises(convoy.TimeoutError, match="Ranks 1, 2 failed to pass"):
            groups[0].monitored_barrier(SHORT, wait_all_ranks=True)
    dist.barrier()
    if rank != 0:
        with pytest.raises(dist.DistBackendError, match=f"Rank {rank} successfully reached"):
            groups[0].monitored_barrier(SHORT)
    dist.barrier()
    if rank == 2:
        die()
    with pytest.raises(convoy.PeerLostError, match=["Rank 2 failed", "Rank 1 succ"][rank]):
        groups[1].monitored_barrier(timedelta(hours=1))


def test_a_monitored_barrier_names_the_missing_and_fails_on_the_late(job):
    job(monitor, 3)


def init(rank, folder):
    dist.init_process_group("convoy", f"file://{folder}/store", rank=rank, world_size=2)


def abort():
    dist.distributed_c10d._abort_process_group()


def broadcast_and_end(end, folder):
    init(0, folder)
    for group in (dist.new_group(), dist.group.WORLD):
        dist.broadcast(torch.tensor([7]), 0, group)
    end()
    (folder / "ended").touch()


def come_late(folder):
    init(1, folder)
    groups, values = (dist.new_group(), dist.group.WORLD), torch.zeros(2, 1, dtype=torch.int64)
    until((folder / "ended").exists)
    for group, value in zip(groups, values, strict=True):
        dist.broadcast(value, 0, group)
    with pytest.raises(convoy.PeerLostError):
        dist.barrier()
    return values.tolist()


def exit_python():
    convoy.torch._backend._shut_down_all()


@pytest.mark.parametrize("end", [dist.destroy_process_group, abort, exit_python])
def test_ending_does_not_wait_for_a_late_rank(tmp_path, end):
    results = in_processes((broadcast_and_end, end, tmp_path), (come_late, tmp_path))
    assert results == [None, [[7], [7]]]


def abort_beside_a_frozen_rank(rank, folder):
    os.environ["CONVOY_PEER_TIMEOUT"] = "1h"
    init(rank, folder)
    pids = [None, None]
    dist.all_gather_object(pids, os.getpid())
    if rank == 1:
        return os.kill(os.getpid(), signal.SIGSTOP)
    until(lambda: Path(f"/proc/{pids[1]}/stat").read_text().rpartition(") ")[2][0] == "T")
    work = dist.all_reduce(torch.ones(1), async_op=True)
    waiter, future = in_thread(work.wait), work.get_future()
    abort()
    assert isinstance(waiter.exception(PATIENCE), convoy.CancelledError)
    with pytest.raises(RuntimeError, match="freed"):
        future.wait()
    return os.kill(pids[1], signal.SIGCONT)


def test_abort_ends_waits_and_ignores_a_frozen_rank(tmp_path):
    in_processes(*[(abort_beside_a_frozen_rank, rank, tmp_path) for rank in range(2)])


def attempt(rank, port, paths, late):
    os.environ["CONVOY_PATHS"] = paths[rank]
    store = dist.TCPStore("127.0.0.1", port)
    time.sleep(0.5 if rank == late else 0)  # gives the other the chance to read old keys
    try:
        dist.init_process_group("convoy", store=store, rank=rank, world_size=2)
    except dist.DistBackendError as error:
        return "pigeon" in str(error)
    total = torch.tensor([rank + 1])
    dist.all_reduce(total)
    dist.destroy_process_group()
    return total.item()


@pytest.mark.parametrize("late", [0, 1])
def test_the_keys_of_a_failed_start_do_not_disturb_the_next(late):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    for paths, outcome in ((["all", "pigeon"], True), (["all", "all"], 3)):
        calls = [(attempt, rank, store.port, paths, late) for rank in range(2)]
        assert in_processes(*calls) == [outcome] * 2


def start_alone():
    with pytest.raises(convoy.TimeoutError, match=r"ranks \[1, 2\] have not come"):
        dist.init_process_group(
            "convoy", store=dist.HashStore(), rank=0, world_size=3, timeout=SHORT
        )


def test_init_names_the_ranks_that_do_not_come():
    in_processes((start_alone,))
