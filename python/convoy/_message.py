"""Messages that are claimed, and not yet received."""

from collections.abc import Iterable
from types import ModuleType
from typing import Any, Generic, Self, TypeVar, cast

import numpy

from convoy import _core, _data
from convoy._data import Tensor
from convoy._request import Operations, Request

Done = TypeVar("Done")
Data = TypeVar("Data")
Layouts = list[tuple[str, tuple[int, ...]]]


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
        tensors = tuple(_data.allocate(library, *layout, device) for layout in self.layouts)
        if self.meta.startswith(_data.PREFIX):
            data = _data.put_together(self.meta, tensors)
        else:
            data = tensors[0] if len(tensors) == 1 and not self.meta else list(tensors)
        returned = self._handle.recv_message(self._starts, tensors)
        return cast(Data, self._finish(returned, lambda _: data))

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
