"""Takes nested data apart into tensors and a description in JSON, and puts it together again.

In the description a scalar stands for itself, and anything else is a list that begins with its
kind. Reading one builds only the types that are listed here, so it runs no code of the sender's.
"""

import base64
import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy

from convoy._errors import MismatchError, UnsupportedError

# Tells a description from metadata that a C program made.
PREFIX = b"convoy.data.1:"


class Tensor(Protocol):
    """Anything that DLPack can export."""

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any: ...


def is_tensor(data: object) -> bool:
    return hasattr(type(data), "__dlpack__")


def as_tuple(tensors: Iterable[Tensor]) -> tuple[Tensor, ...]:
    if is_tensor(tensors):
        raise TypeError("a sequence of tensors is needed here, not a tensor")
    return tuple(tensors)


def _describe(data: object, tensors: list[Any]) -> object:
    if isinstance(data, numpy.generic):
        data = data.item()
    if data is None or isinstance(data, bool | int | float | str):
        return data
    if is_tensor(data):
        tensors.append(data)
        return ["tensor", len(tensors) - 1]
    if isinstance(data, bytes):
        return ["bytes", base64.b64encode(data).decode()]
    if isinstance(data, Mapping):
        kind = "counter" if isinstance(data, Counter) else "dict"
        return [kind, *(_describe(part, tensors) for item in data.items() for part in item)]
    if isinstance(data, list | tuple):
        kind = "list" if isinstance(data, list) else "tuple"
        return [kind, *(_describe(item, tensors) for item in data)]
    raise TypeError(
        f"a {type(data).__name__} cannot be sent: only tensors, dicts, lists, tuples, numbers, "
        "strings, bytes and None can"
    )


def take_apart(data: object) -> tuple[bytes, tuple[Any, ...]]:
    tensors: list[Any] = []
    text = json.dumps(_describe(data, tensors), separators=(",", ":"))
    return PREFIX + text.encode(), tuple(tensors)


def _build(description: object, tensors: Sequence[Tensor]) -> Any:
    match description:
        case None | bool() | int() | float() | str():
            return description
        case ["tensor", int(index)] if 0 <= index < len(tensors):
            return tensors[index]
        case ["bytes", str(text)]:
            return base64.b64decode(text, validate=True)
        case ["list" | "tuple" as kind, *parts]:
            items = [_build(part, tensors) for part in parts]
            return items if kind == "list" else tuple(items)
        case ["dict" | "counter" as kind, *parts]:
            items = [_build(part, tensors) for part in parts]
            mapping = dict(zip(items[::2], items[1::2], strict=True))
            return mapping if kind == "dict" else Counter(mapping)
    raise ValueError("a part of it is of no known kind")


def put_together(description: bytes, tensors: Sequence[Tensor]) -> Any:
    try:
        return _build(json.loads(description.removeprefix(PREFIX)), tensors)
    except (ValueError, TypeError, RecursionError) as error:
        raise MismatchError(f"the description of the data is malformed: {error}") from None


def allocate(library: Any, dtype: str, shape: tuple[int, ...], device: object) -> Tensor:
    """``library`` is a module in the manner of the array API, such as numpy or torch."""
    name = {"float8_e4m3": "float8_e4m3fn"}.get(dtype, dtype)
    if not hasattr(library, name):
        raise UnsupportedError(
            f"{library.__name__} has no {name}; receive it with another library, such as torch"
        )
    place = {} if device is None else {"device": device}
    tensor: Tensor = library.empty(shape, dtype=getattr(library, name), **place)
    return tensor
