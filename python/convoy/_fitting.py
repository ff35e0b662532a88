"""Finds, in a nest of the receiver's, the tensor for each one of a message."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from convoy import _classes
from convoy._data import Slot, Tensor, is_tensor
from convoy._errors import MismatchError

Path = tuple[object, ...]


def _parts(data: Any) -> Iterable[tuple[object, object]]:
    if isinstance(data, Mapping):
        return data.items()
    if isinstance(data, list | tuple):
        return enumerate(data)
    if dataclasses.is_dataclass(data) and not isinstance(data, type):
        return _classes.attributes_of(data, object).items()
    return ()


def _leaves(data: object, is_leaf: Callable[[object], bool]) -> Iterator[tuple[Path, Any]]:
    bare: set[int] = set()  # a sender can make one part without leaves occur 2**100 times

    def walk(part: object, path: Path) -> Iterator[tuple[Path, Any]]:
        if is_leaf(part):
            yield path, part
        elif id(part) not in bare:
            bare.add(id(part))
            for key, value in _parts(part):
                for leaf in walk(value, (*path, key)):
                    bare.discard(id(part))
                    yield leaf

    return walk(data, ())


def _refusal(path: Path, problem: str) -> MismatchError:
    return MismatchError(f"into{''.join(f'[{key!a:.200}]' for key in path)} {problem}")


def _take(slot: Slot, path: Path, tensor: Any) -> None:
    dtype = str(getattr(tensor, "dtype", slot.dtype)).rpartition(".")[2].removesuffix("fn")
    shape = tuple(getattr(tensor, "shape", slot.shape))
    if (dtype, shape) != (slot.dtype, slot.shape):
        raise _refusal(path, f"is {dtype} {shape}, but the message has {slot.dtype} {slot.shape}")
    if slot.taken_by is not None and slot.taken_by is not tensor:
        raise _refusal(path, "is a tensor of its own, but in the message it is one with another")
    slot.taken_by = tensor


def by_key(sent: object, slots: Sequence[Slot], into: object) -> tuple[Tensor, ...]:
    """``sent`` is the message's nest, with ``slots`` for its tensors. Both nests must have tensors
    of the same dtypes and shapes in the same places. What else they hold does not matter."""
    own = dict(_leaves(into, is_tensor))
    for path, slot in _leaves(sent, lambda part: isinstance(part, Slot)):
        if path not in own:
            raise _refusal(path, "is missing or no tensor, but the message has one there")
        _take(slot, path, own.pop(path))
    for path in own:
        raise _refusal(path, "is a tensor, but the message has none there")
    if any(slot.taken_by is None for slot in slots):
        raise _refusal((), "has no place for a tensor that the message has as a key or attribute")
    return tuple(slot.taken_by for slot in slots)


def by_order(slots: Sequence[Slot], into: object) -> tuple[Tensor, ...]:
    """For a message whose keys come only with its tensors. ``confirm`` checks them afterwards."""
    own = {id(tensor): (path, tensor) for path, tensor in _leaves(into, is_tensor)}
    if len(own) != len(slots):
        raise _refusal((), f"has {len(own)} tensors, but the message has {len(slots)}")
    for slot, (path, tensor) in zip(slots, own.values(), strict=True):
        _take(slot, path, tensor)
    return tuple(slot.taken_by for slot in slots)


def confirm(sent: object, slots: Sequence[Slot], into: object, filled: Sequence[Tensor]) -> None:
    if any(a is not b for a, b in zip(by_key(sent, slots, into), filled, strict=True)):
        raise _refusal((), "has its keys in another order than this message of over 4 MiB of text")
