"""A process's place in a job."""

import atexit
import contextlib
import math
import operator
import os
import threading
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Generic, Literal, Self, TypeVar, cast

import numpy
from numpy.typing import DTypeLike, NDArray

from convoy import _core, _data, _loop
from convoy._data import Tensor
from convoy._errors import ArgumentError, Error, TimeoutError
from convoy._feed import Publisher, Subscription
from convoy._group import Counters, Group
from convoy._message import Message, pack
from convoy._request import Envelope, Operations, Request, milliseconds, no_result, to_envelope

Done = TypeVar("Done")
Received = TypeVar("Received")


@dataclass(frozen=True, slots=True)
class Event:
    """A change in the job's membership."""

    kind: Literal["joined", "left", "lost"]
    peer: int
    name: str


@dataclass(frozen=True, slots=True)
class MemberInfo:
    """``host`` is equal for members that can share memory, and ``machine`` on one kernel."""

    role: str
    host: int
    machine: int


@dataclass(frozen=True, slots=True)
class PathReport:
    """Only ``path`` is for programs to compare. The rest is for people, and may be empty."""

    path: str
    transport: str
    device: str
    gpu: str
    passed_over: str


@dataclass(frozen=True, slots=True)
class Placement:
    """Suggested devices. ``gpu`` counts in PCI order, which is not always CUDA's."""

    local_rank: int
    local_size: int
    oversubscribed: bool
    gpu: int | None
    gpu_bus_id: str
    nic: str


class MemberOperations(Operations, Generic[Done, Received]):
    def send(self, data: object, to: int, *, tag: int = 0) -> Done:
        """Sends a tensor, or as one message a nest of dicts, lists, tuples and dataclasses that
        holds tensors, numbers, strings, bytes, enums and None. What could not arrive as it is
        raises TypeError. A large send waits for its receive."""
        if _data.is_bare(data):
            returned = self._handle.send_tensor(self._starts, to, tag, cast(Tensor, data))
            return cast(Done, self._finish(returned))
        meta, tensors = pack(data)
        return self.send_message(tensors, to, tag=tag, meta=meta)

    def send_message(
        self, tensors: Iterable[Tensor], to: int, *, tag: int = 0, meta: bytes = b""
    ) -> Done:
        """Sends tensors with metadata of the caller's own, as a C program would."""
        returned = self._handle.send_message(self._starts, to, tag, _data.as_tuple(tensors), meta)
        return cast(Done, self._finish(returned))

    def recv_into(
        self, tensor: Tensor, source: int | None = None, *, tag: int | None = None
    ) -> Received:
        """Receives a lone tensor of this dtype and element count. None is any source or tag."""
        if isinstance(tensor, dict):
            raise TypeError("this takes a lone tensor; for a nest, use recv(into=...)")
        returned = self._handle.recv_tensor(self._starts, source, tag, tensor)
        return cast(Received, self._finish(returned, to_envelope))


def _start_find(handle: _core.Handle, role: str) -> Request[int]:
    return Request(handle.find(role), lambda outcome: int(outcome[0]))


class AsyncMember:
    """``Member``'s waits as coroutines. Give them a time limit with ``asyncio.timeout``."""

    def __init__(self, handle: _core.Handle) -> None:
        self._handle = handle

    async def probe(self, source: int | None = None, *, tag: int | None = None) -> Message:
        while True:
            with contextlib.suppress(TimeoutError):
                return Message(*self._handle.probe(source, tag, 0))
            await Request(self._handle.await_message(source, tag), no_result)._await(False)

    async def recv(
        self,
        source: int | None = None,
        *,
        tag: int | None = None,
        into: object = None,
        library: ModuleType = numpy,
        device: object = None,
    ) -> Any:
        message = await self.probe(source, tag=tag)
        return await message._take(message.start, into=into, library=library, device=device)

    async def find(self, role: str) -> int:
        return await _start_find(self._handle, role)._await(False)

    async def next_event(self) -> Event:
        while True:
            with contextlib.suppress(TimeoutError):
                return Event(*self._handle.next_event(0))
            await _loop.until_readable(self._handle.event_fd())


class Member(MemberOperations[None, Envelope]):
    """From ``init_mpi``, ``init``, ``create`` or ``join``. It stays in its job until ``leave``, the
    end of its ``with`` block, or the interpreter's exit."""

    def __init__(self, handle: _core.Handle) -> None:
        super().__init__(handle, False)
        _present.add(handle)
        self.id, self.address = handle.identity()
        self.start: MemberOperations[Request[None], Request[Envelope]]
        self.start = MemberOperations(handle, True)
        self.aio = AsyncMember(handle)
        self._world: Group | None = None

    def __repr__(self) -> str:
        return f"<convoy.Member {self.id} at {self.address}>"

    def leave(self) -> None:
        """Delivers what is owed, cancels what is unfinished, also on other threads, and tells the
        job. It has left even if it raises an Error, as for lost messages. A second call does
        nothing."""
        try:
            self._handle.leave(False)
        except Error:
            _present.discard(self._handle)
            raise
        _present.discard(self._handle)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.leave()

    def interrupt(self) -> None:
        """Makes the calls that are now blocked on this member raise CancelledError."""
        self._handle.interrupt()

    def recv(
        self,
        source: int | None = None,
        *,
        tag: int | None = None,
        timeout: float | None = None,
        into: object = None,
        library: ModuleType = numpy,
        device: object = None,
    ) -> Any:
        """It is ``probe`` and then ``Message.recv``. A message that does not fit ``into`` stays,
        and without that, one that has to be refused is discarded."""
        message = self.probe(source, tag=tag, timeout=timeout)
        return message._take(message, into=into, library=library, device=device)

    def probe(
        self, source: int | None = None, *, tag: int | None = None, timeout: float | None = None
    ) -> Message:
        """Claims the next matching message, or raises TimeoutError after ``timeout`` seconds."""
        return Message(*self._handle.probe(source, tag, milliseconds(timeout)))

    @property
    def world(self) -> Group:
        """The founders in launch order, and whoever entered since."""
        handle = self._handle.world()
        if handle is None:
            raise ArgumentError('this member is not in the world: call enter("world") first')
        if self._world is None or self._world._handle is not handle:
            self._world = Group(handle, self)
        return self._world

    def enter(self, name: str = "world") -> Group:
        """Waits until a commit of the named group admits this member."""
        handle = self._handle.enter(name)
        return self.world if handle is self._handle.world() else Group(handle, self)

    def create_group(self, ids: Iterable[int], *, name: str | None = None) -> Group:
        """Forms a group of these members, which all call this. Others can enter it by ``name``."""
        listed = array("Q", ids).tobytes()
        try:
            return Group(self._handle.create_group(name, listed), self)
        except (TypeError, ValueError) as error:
            if not isinstance(error, Error):  # the name never got to C, which tells the others
                with contextlib.suppress(Error):
                    self._handle.create_group("", listed)
            raise

    def publisher(self, name: str, *, latest: int = 0) -> Publisher:
        """Opens a feed, whose first version will be ``latest + 1``. The member needs a ``role``."""
        return Publisher(self._handle.create_feed(name, latest))

    def subscribe(self, role: str, name: str) -> Subscription:
        """Follows the feed ``name`` of whoever has ``role``, now or later."""
        return Subscription(self._handle.subscribe(role, name))

    def members(self, role: str | None = None) -> list[int]:
        """The ids of the live members, or of those with ``role``, ascending, this one included."""
        ids = array("Q", self._handle.members())
        return [id for id in ids if role is None or self.info_of(id).role == role]

    def find(self, role: str, timeout: float | None = None) -> int:
        """Waits for a live member with this role, and returns the latest to have come in."""
        request = _start_find(self._handle, role)
        try:
            if (
                timeout is not None
                and _core.wait_any((request._handle,), milliseconds(timeout)) is None
            ):
                raise TimeoutError(f"no member with the role {role!a} came within {timeout} s")
            return request.wait()
        finally:
            request.cancel()

    def info_of(self, id: int) -> MemberInfo:
        return MemberInfo(*self._handle.info_of(id))

    def counters(self, peer: int) -> Counters:
        """What has passed between this member and ``peer``, and how long it has waited for it."""
        return Counters(*self._handle.peer_counters(peer))

    def name_of(self, id: int) -> str:
        return self._handle.name_of(id)

    def next_event(self, timeout: float | None = None) -> Event:
        """Takes the oldest change in membership, or raises TimeoutError."""
        return Event(*self._handle.next_event(milliseconds(timeout)))

    def event_fd(self) -> int:
        """A descriptor that polls readable while an event waits. Do not read or close it."""
        return self._handle.event_fd()

    def path_to(self, peer: int) -> str | None:
        """The path that carries tensors to ``peer``, if one is open."""
        return self._handle.path_to(peer)

    def path_report(self, peer: int) -> PathReport:
        """Opens the path to ``peer`` if it is not open, and describes it."""
        fields = self._handle.path_report(peer)
        return PathReport(*(field.decode(errors="replace") for field in fields))

    def placement(self) -> Placement:
        rank, size, oversubscribed, gpu, bus_id, nic = self._handle.placement()
        return Placement(rank, size, oversubscribed, None if gpu < 0 else gpu, bus_id, nic)

    def zeros(self, shape: int | Sequence[int], dtype: DTypeLike = float) -> NDArray[Any]:
        """An array that members on this host read in place, so large transfers skip a copy.

        Leaving unmaps it, so ``leave`` raises BufferError while the array or a view of it lives.
        """
        extents = [operator.index(extent) for extent in numpy.atleast_1d(shape)]
        if min(extents, default=0) < 0:
            raise ArgumentError(f"argument `shape` is {shape}, which has a negative extent")
        count, item = math.prod(extents), numpy.dtype(dtype)
        block = self._handle.allocate(max(count * item.itemsize, 1))
        return numpy.frombuffer(block, item, count).reshape(extents)


_present: set[_core.Handle] = set()
os.register_at_fork(after_in_child=_present.clear)


def _leave_all() -> None:
    if _present:
        try:
            _present.pop().leave(True)
        finally:
            _leave_all()


@atexit.register
def _exit() -> None:
    """Without a goodbye, peers would miss what completed sends still owe them."""
    if not _present:
        return
    report = threading.excepthook

    # Leaving ends the calls of daemon threads. One that printed its traceback while Python shuts
    # down would abort the process.
    def report_others(failure: threading.ExceptHookArgs) -> None:
        if not isinstance(failure.exc_value, Error):
            report(failure)

    threading.excepthook = report_others
    _leave_all()
