"""Tensor send, receive and collectives among processes that may come and go.

A tensor is any object with ``__dlpack__``, in host or CUDA memory, and is never copied on its way
in. Waiting releases the GIL, and a signal handler that raises ends the wait. The contracts are
those of ``convoy.h``. ``convoy.torch`` has what is special to PyTorch.
"""

from convoy import _core
from convoy._classes import register
from convoy._data import Tensor
from convoy._errors import (
    ArgumentError,
    CancelledError,
    DeniedError,
    DeviceError,
    Error,
    ExpelledError,
    MismatchError,
    PeerLostError,
    ResourceError,
    StateLostError,
    TimeoutError,
    UnreachableError,
    UnsupportedError,
)
from convoy._feed import Publisher, Subscription
from convoy._group import Counters, Edge, Group, Op, Plan, Straggler, Verdict
from convoy._job import create, init, init_mpi, join
from convoy._member import Event, Member, MemberInfo, PathReport, Placement
from convoy._message import Message
from convoy._request import Envelope, Request, wait_any

__version__ = _core.version()

__all__ = [
    "ArgumentError",
    "CancelledError",
    "Counters",
    "DeniedError",
    "DeviceError",
    "Edge",
    "Envelope",
    "Error",
    "Event",
    "ExpelledError",
    "Group",
    "Member",
    "MemberInfo",
    "Message",
    "MismatchError",
    "Op",
    "PathReport",
    "PeerLostError",
    "Placement",
    "Plan",
    "Publisher",
    "Request",
    "ResourceError",
    "StateLostError",
    "Straggler",
    "Subscription",
    "Tensor",
    "TimeoutError",
    "UnreachableError",
    "UnsupportedError",
    "Verdict",
    "create",
    "init",
    "init_mpi",
    "join",
    "register",
    "wait_any",
]
