"""Brings a training job's state to the members that lack it."""

from typing import Any, Protocol

import numpy
import torch

import convoy
from convoy import _data


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> object: ...


def fetch_state(group: convoy.Group, state: object) -> Any:
    """Collective. Returns the group's state, or None if this member holds it.

    A newcomer's optimizer has no tensors to receive into yet, so a description goes first. What
    arrives lies in new host memory, and a loss halfway overwrites nothing.
    """
    structure, tensors = _data.take_apart(state)
    layouts = [
        (isinstance(t, torch.Tensor), str(t.dtype).removeprefix("torch."), tuple(t.shape))
        for t in tensors
    ]
    text, _ = _data.take_apart((group.member.id, structure, layouts))

    length = numpy.array(len(text))
    group.allreduce(length, op="max")
    padded = numpy.frombuffer(bytearray(text.ljust(int(length))), numpy.uint8)
    group.sync_state([padded])
    source, structure, layouts = _data.put_together(padded.tobytes(), ())
    if source == group.member.id:
        # Nothing is written to these, but an expanded tensor would be refused as if it were.
        group.sync_state(
            [t.contiguous() if isinstance(t, torch.Tensor) else numpy.array(t) for t in tensors]
        )
        return None
    arrived = [
        _data.allocate(torch if is_torch else numpy, dtype, shape, "cpu")
        for is_torch, dtype, shape in layouts
    ]
    group.sync_state(arrived)
    return _data.put_together(structure, arrived)
