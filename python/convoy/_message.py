"""How data lies in a message, and messages that are claimed and not yet received."""

import functools
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, Generic, Self, TypeVar, cast

import numpy

from convoy import _core, _data
from convoy._data import Tensor
from convoy._errors import MismatchError
from convoy._request import Operations, Request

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

    def recv(self, *, library: ModuleType = numpy, device: object = None) -> Data:
        """Allocates tensors with ``library`` on ``device``, and returns what was sent.

        Of what ``send_message`` or a C program sent, a lone tensor without metadata comes as
        itself, and anything else as a list of tensors.
        """
        tensors, result = self._prepare(library, device)
        returned = self._handle.recv_message(self._starts, tensors)
        return cast(Data, self._finish(returned, result))

    def _prepare(
        self, library: ModuleType, device: object
    ) -> tuple[tuple[Tensor, ...], Callable[[None], object]]:
        """The tensors to receive into, and what gives the data once they are filled."""
        attached = self.meta == _ATTACHED
        layouts = self.layouts[:-1] if attached else self.layouts
        tensors = tuple(_data.allocate(library, *layout, device) for layout in layouts)
        if attached:
            match self.layouts[-1:]:
                case [("uint8", (size,))]:
                    text = bytearray(size)
                    result = functools.cache(lambda _: _data.put_together(text, tensors))
                    return (*tensors, numpy.frombuffer(text, numpy.uint8)), result
            raise MismatchError("the description of the data is malformed: it is not attached")
        if self.meta.startswith(_data.PREFIX):
            data = _data.put_together(self.meta, tensors)
        else:
            data = tensors[0] if len(tensors) == 1 and not self.meta else list(tensors)
        return tensors, lambda _: data

    def recv_into(self, tensors: Iterable[Tensor]) -> Done:
        """Fills one tensor for each of ``layouts``. If they do not fit, the message stays."""
        returned = self._handle.recv_message(self._starts, _data.as_tuple(tensors))
        return cast(Done, self._finish(returned))


class Message(MessageOperations[None, Any]):
    """From ``Member.probe``. Unless it is received, it is discarded when dropped.

    ``peer`` is its sender, and ``layouts`` has the dtype's name and the shape of each tensor.
    """

    def __init__(
        self,
        handle: _core.Handle,
        peer: int,
        tag: int,
        meta: bytes,
        tensors: list[tuple[str, bytes]],
    ) -> None:
        layouts = [(dtype, tuple(memoryview(shape).cast("q"))) for dtype, shape in tensors]
        super().__init__(handle, False, meta, layouts)
        self.peer = peer
        self.tag = tag

    @property
    def start(self) -> MessageOperations[Request[None], Request[Any]]:
        return MessageOperations(self._handle, True, self.meta, self.layouts)

    def discard(self) -> None:
        """Lets its send succeed without moving its tensors. Does nothing once it is received."""
        self._handle.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.discard()
