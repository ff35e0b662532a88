"""How init_process_group and new_group come to a Convoy group."""

import os
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, NoReturn

import torch.distributed as dist
from torch._C._distributed_c10d import Store
from torch.distributed.constants import default_pg_timeout
from torch.distributed.rendezvous import _rendezvous_handlers

import convoy
from convoy.torch._backend import Backend
from convoy.torch._errors import called_by_torch
from convoy.torch._store import found_by_store
from convoy.torch._versions import backend_in, present

_MPI_VARIABLES = (("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), ("PMI_RANK", "PMI_SIZE"))

_usual_rendezvous = _rendezvous_handlers["env"]
_ranks_are_mpis = False  # of the default group that is being made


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


def _backend_of(process_group: dist.ProcessGroup | None) -> Backend | None:
    found = backend_in(process_group) if isinstance(process_group, dist.ProcessGroup) else None
    return found if isinstance(found, Backend) else None


@called_by_torch
def _make_backend(options: Any) -> Backend:
    global _ranks_are_mpis
    by_mpi, _ranks_are_mpis = _ranks_are_mpis and not dist.is_initialized(), False
    timeout: timedelta = options.timeout
    rank, size, seconds = options.group_rank, options.group_size, timeout.total_seconds()
    default = _backend_of(dist.group.WORLD)
    # The variable gives way only to a timeout that a further group has asked for.
    overridden = bool(os.environ.get("CONVOY_TIMEOUT", "").strip())
    settings = {} if overridden else {"timeout": seconds}
    if default:
        group = default.group.member.create_group(options.global_ranks_in_group or range(size))
    elif by_mpi:
        group = _found_by_mpi(size, settings).world
    else:
        group = found_by_store(options.store, rank, size, seconds, settings).world
    backend = Backend(group, timeout, owns_member=not default)
    if not overridden or (dist.is_initialized() and timeout != default_pg_timeout):
        backend.set_timeout(timeout)
    return backend


def _create(options: Any, backend_options: object) -> Any:
    return present(_make_backend(options), options)


def register() -> None:
    """The package's entry point names this, so PyTorch may call it a second time."""
    dist.Backend.register_backend("convoy", _create, extended_api=True, devices=["cpu", "cuda"])
    _rendezvous_handlers["env"] = _rendezvous


def group_of(process_group: dist.ProcessGroup | None = None) -> convoy.Group:
    """The Convoy group behind a process group, by default the world. Its ``member`` sends messages.

    Do not commit on it: PyTorch cannot follow a change of membership.
    """
    chosen = _backend_of(dist.group.WORLD if process_group is None else process_group)
    if chosen is None:
        raise convoy.ArgumentError('there is no such process group with the backend "convoy"')
    return chosen.group
