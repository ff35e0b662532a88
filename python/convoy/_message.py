"""How data lies in a message, and messages that are claimed and not yet received."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Any, Generic, Self, TypeVar, cast

import numpy

from convoy import _core, _data, _fitting
from convoy._data import Tensor
from convoy._errors import ArgumentError, MismatchError
from convoy._request import Operations, Request, no_result

Done = TypeVar("Done")
Data = TypeVar("Data")
Layouts = list[tuple[str, tuple[int, ...]]]

_MAX_META = 4 << 20  # CONVOY_MAX_META
_ATTACHED = _data.PREFIX + b'["attached"]'  # the description is the last tensor


def pack(data: object) -> tuple[bytes, tuple[Tensor, ...]]:
    """The metadata and tensors of the message that carries ``data``."""
    description, tensors = _data.take_apart(data)
    if len(description) <= _MAX_META:
        return description, tensors
    return _ATTACHED, (*tensors, numpy.frombuffer(description, numpy.uint8))


class MessageOperations(Operations, Generic[Done, Data]):
    def __init__(self, handle: _core.Handle, starts: bool, meta: bytes, layouts: Layouts) -> None:
        super().__init__(handle, starts)
        self.meta = meta
        self.layouts = layouts

    def recv(
        self, *, into: object = None, library: ModuleType = numpy, device: object = None
    ) -> Data:
        """Returns what was sent, in tensors that ``library`` allocates on ``device``, or else in
        those of the nest ``into``. If they do not fit, the message stays.

        Of what ``send_message`` or a C program sent, a lone tensor without metadata comes as
        itself, and anything else as a list of tensors.
        """
        layouts, attachment = self._split()
        if into is None:
            parts: Sequence[Any] = [_data.allocate(library, *layout, device) for layout in layouts]
            tensors = tuple(parts)
        else:
            parts = [_data.Slot(*layout) for layout in layouts]
            if attachment is None:
                tensors = _fitting.by_key(self._build(self.meta, parts), parts, into)
            else:
                tensors = _fitting.by_order(parts, into)
        if attachment is None:
            data = self._build(self.meta, parts)
            return cast(Data, self._receive(tensors, lambda _: data))

        @functools.cache
        def result(_: None) -> object:
            if into is not None:
                slots = [_data.Slot(*layout) for layout in layouts]
                _fitting.confirm(self._build(attachment, slots), slots, into, tensors)
            return self._build(attachment, parts)

        text = numpy.frombuffer(attachment, numpy.uint8)
        return cast(Data, self._receive((*tensors, text), result))

    def _receive(self, tensors: tuple[Tensor, ...], result: Callable[[None], object]) -> object:
        return self._finish(self._handle.recv_message(self._starts, tensors), result)

    def _split(self) -> tuple[Layouts, bytearray | None]:
        """The data's own tensors, and room for its description if that is the last one."""
        if self.meta != _ATTACHED:
            return self.layouts, None
        match self.layouts[-1:]:
            case [("uint8", (size,))]:
                return self.layouts[:-1], bytearray(size)
        raise MismatchError("the description of the data is malformed: it is not attached")

    @staticmethod
    def _build(meta: bytes | bytearray, parts: Sequence[Any]) -> object:
        if meta.startswith(_data.PREFIX):
            return _data.put_together(meta, parts)
        tensors = [_data.resolve(part) for part in parts]
        return tensors[0] if len(tensors) == 1 and not meta else tensors

    def recv_into(self, tensors: Iterable[Tensor]) -> Done:
        """Fills one tensor for each of ``layouts``. If they do not fit, the message stays."""
        return cast(Done, self._receive(_data.as_tuple(tensors), no_result))


class Message(MessageOperations[None, Any]):
    """From a ``probe``. Unless it is received, it is discarded when dropped.

    ``peer`` is its sender, with its ``rank`` if it came within a group. ``layouts`` has the dtype's
    name and the shape of each tensor.
    """

    def __init__(
        self,
        handle: _core.Handle,
        peer: int,
        tag: int,
        rank: int,
        meta: bytes,
        tensors: list[tuple[str, bytes]],
    ) -> None:
        layouts = [(dtype, tuple(memoryview(shape).cast("q"))) for dtype, shape in tensors]
        super().__init__(handle, False, meta, layouts)
        self.peer = peer
        self.tag = tag
        self.rank = None if rank < 0 else rank

    @property
    def start(self) -> MessageOperations[Request[None], Request[Any]]:
        return MessageOperations(self._handle, True, self.meta, self.layouts)

    def discard(self) -> None:
        """Lets its send succeed without moving its tensors. Does nothing once it is received."""
        self._handle.release()

    def unclaim(self) -> None:
        """Puts it back in its place, for any receive or probe."""
        self._handle.unclaim()

    def _take(self, operations: MessageOperations[Any, Data], **options: Any) -> Data:
        """For a caller that never sees the claim. It puts back what ``into`` does not fit."""
        with self:
            try:
                return operations.recv(**options)
            except Exception:
                if options["into"] is not None:
                    with contextlib.suppress(ArgumentError):  # it was received
                        self.unclaim()
                raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.discard()
