"""The ways into a job. Each takes Convoy's settings as keywords, with durations in seconds."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from convoy import _core
from convoy._member import Member

Setting = str | os.PathLike[str] | float

_DURATIONS = ("timeout", "peer_timeout")


def _encode(settings: Mapping[str, Setting]) -> tuple[tuple[str, bytes], ...]:
    def text(key: str, value: Setting) -> str | os.PathLike[str]:
        if isinstance(value, int | float):
            return f"{value * 1000:.0f}ms" if key in _DURATIONS else str(value)
        return value

    return tuple((key, os.fsencode(text(key, value))) for key, value in settings.items())


def init_mpi(comm: Any = None, **settings: Setting) -> Member:
    """Founds a job of the ranks of an mpi4py communicator, which all call this.

    Without one it takes all of mpirun's ranks and needs no mpi4py. If it has to start MPI, it also
    finalises MPI when the process exits with success.
    """
    if comm is None:
        return Member(_core.init_mpi(_encode(settings)))
    if not hasattr(comm, "py2f"):
        raise TypeError(f"argument `comm` is a {type(comm).__name__}, not an mpi4py communicator")
    return Member(_core.init_mpi(_encode(settings), comm.py2f()))


def init(
    rank: int, size: int, allgather: Callable[[bytes], Iterable[bytes]], **settings: Setting
) -> Member:
    """Founds a job with the other ranks of any launcher, which all call this.

    ``allgather`` takes this rank's bytes and returns every rank's, in rank order. It is called only
    before this returns.
    """
    return Member(_core.init(rank, size, lambda mine: b"".join(allgather(mine)), _encode(settings)))


def create(**settings: Setting) -> Member:
    """Founds a job of one. Others can join it if it has a ``secret`` or an ``address_file``.

    With a ``role`` it can be restarted, and is found again by the members that outlived it.
    """
    return Member(_core.create(_encode(settings)))


def join(where: str | os.PathLike[str], **settings: Setting) -> Member:
    """Joins a running job, without MPI.

    ``where`` is "host:port[,host:port...]" of live members, which needs the ``secret``, or the
    job's address file, as "file:PATH" or a Path.
    """
    prefix = b"" if isinstance(where, str) else b"file:"
    return Member(_core.join(prefix + os.fsencode(where), _encode(settings)))
