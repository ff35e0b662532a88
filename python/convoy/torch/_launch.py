"""How init_process_group and new_group come to a Convoy group."""

import atexit
import os
import sys
import weakref
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, NoReturn

import torch.distributed as dist
from torch._C._distributed_c10d import Store
from torch.distributed.rendezvous import _rendezvous_handlers

import convoy
from convoy.torch._backend import ProcessGroup

_MPI_VARIABLES = (("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), ("PMI_RANK", "PMI_SIZE"))

_usual_rendezvous = _rendezvous_handlers["env"]
_ranks_are_mpis = False  # of the default group that is being made
_process_groups: weakref.WeakSet[ProcessGroup] = weakref.WeakSet()


class _NoStore(Store):
    """Convoy needs none under mpirun, and a real one would be a server on rank 0."""

    def _refuse(self, *arguments: object) -> NoReturn:
        raise convoy.UnsupportedError(
            "this needs PyTorch's store, and under mpirun there is one only if MASTER_ADDR and "
            "MASTER_PORT are set"
        )

    set = get = add = compare_set = delete_key = check = wait = _refuse  # type: ignore[assignment]
    num_keys = _refuse


_NO_STORE = _NoStore()


def _rendezvous(url: str, **options: Any) -> Iterator[tuple[Store, int, int]]:
    """Stands in for env://, which knows nothing of mpirun's variables."""
    global _ranks_are_mpis
    known = [pair for pair in _MPI_VARIABLES if all(name in os.environ for name in pair)]
    _ranks_are_mpis = bool(known) and "RANK" not in os.environ and "rank=" not in url
    if not _ranks_are_mpis:
        return _usual_rendezvous(url, **options)
    rank, size = (int(os.environ[name]) for name in known[0])
    if "MASTER_ADDR" in os.environ:
        return _usual_rendezvous(f"env://?rank={rank}&world_size={size}", **options)
    return iter([(_NO_STORE, rank, size)])


def _found_by_mpi(size: int, settings: dict[str, Any]) -> convoy.Member:
    member = convoy.init_mpi(**settings)
    if (found := member.world.size) != size:
        member.leave()
        raise convoy.MismatchError(
            f"mpirun started {size} ranks, but MPI knows of {found}; was Convoy built with the MPI "
            "of this mpirun?"
        )
    return member


def _found_by_store(store: Store, rank: int, size: int, settings: dict[str, Any]) -> convoy.Member:
    keys: list[str] = []

    def allgather(mine: bytes) -> list[bytes]:
        prefix = f"convoy/{len(keys)}/"
        keys.append(f"{prefix}{rank}")
        store.set(keys[-1], mine)  # type: ignore[arg-type]
        return [store.get(f"{prefix}{other}") for other in range(size)]

    member = convoy.init(rank, size, allgather, **settings)
    # The store may outlive this job, or die with rank 0 as soon as that returns.
    member.world.barrier()
    for key in keys:
        store.delete_key(key)
    member.world.barrier()
    return member


def _refuse_a_mix() -> None:
    """PyTorch would give this backend all devices of "cpu:convoy,cuda:nccl" without a word. It
    tells a backend nothing of the others, so the only place to look is its caller's frame."""
    backends = str(sys._getframe(2).f_locals.get("backend", "convoy"))
    if any(entry.split(":")[-1] != "convoy" for entry in backends.split(",")):
        raise convoy.UnsupportedError(
            f'Convoy cannot share a group with another backend, as in "{backends}"; give it one of '
            'its own with new_group(backend="convoy")'
        )


def _create(options: Any, backend_options: object) -> ProcessGroup:
    global _ranks_are_mpis
    _refuse_a_mix()
    by_mpi, _ranks_are_mpis = _ranks_are_mpis and not dist.is_initialized(), False
    timeout: timedelta = options.timeout
    settings = {} if "CONVOY_TIMEOUT" in os.environ else {"timeout": timeout.total_seconds()}
    default = dist.group.WORLD
    if isinstance(default, ProcessGroup):
        ids = options.global_ranks_in_group or range(options.group_size)
        group = default.group.member.create_group(ids)
    elif by_mpi:
        group = _found_by_mpi(options.group_size, settings).world
    else:
        group = _found_by_store(
            options.store, options.group_rank, options.group_size, settings
        ).world
    created = ProcessGroup(group, timeout, owns_member=not isinstance(default, ProcessGroup))
    _process_groups.add(created)
    return created


def _shut_down_all() -> None:
    """A thread that is inside PyTorch when the interpreter ends aborts the process."""
    for process_group in list(_process_groups):
        process_group.shutdown()


def register() -> None:
    dist.Backend.register_backend("convoy", _create, extended_api=True, devices=["cpu", "cuda"])
    _rendezvous_handlers["env"] = _rendezvous
    atexit.register(_shut_down_all)
    os.register_at_fork(after_in_child=_process_groups.clear)


def group_of(process_group: dist.ProcessGroup | None = None) -> convoy.Group:
    """The Convoy group behind a process group, by default the world. Its ``member`` sends messages.

    Do not commit on it: PyTorch cannot follow a change of membership.
    """
    chosen = dist.group.WORLD if process_group is None else process_group
    if not isinstance(chosen, ProcessGroup):
        raise convoy.ArgumentError('there is no such process group with the backend "convoy"')
    return chosen.group
