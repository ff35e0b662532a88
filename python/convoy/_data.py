"""Takes nested data apart into tensors and a description, and puts it together again.

A description is PREFIX, a line of JSON, and the contents of all ``bytes`` in the order in which the
JSON names them. There, a scalar stands for itself, and anything else is a list that begins with its
kind. What can be shared is numbered as it is completed, and ``["same", number]`` repeats it.
"""

import enum
import json
import math
import re
import struct
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import numpy

from convoy import _classes
from convoy._errors import MismatchError, UnsupportedError

# Tells a description from metadata that a C program made.
PREFIX = b"convoy.data.1:"

_BASES = {base.__name__: base for base in _classes.BASES}
_FACTORIES: dict[str, Any] = {**_BASES, "bool": bool, "set": set}
_SCALAR = re.compile(r"[?bBhHiIlLqQefdFD]|<[mM]8(\[\w+\])?")


class Tensor(Protocol):
    """Anything that DLPack can export."""

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any: ...


class Slot:
    """Stands for a tensor of a message, and then for the receiver's own that is to take it."""

    def __init__(self, dtype: str, shape: tuple[int, ...]) -> None:
        self.dtype, self.shape = dtype, shape
        self.taken_by: Any = None


def resolve(part: object) -> object:
    return part.taken_by if isinstance(part, Slot) and part.taken_by is not None else part


def is_tensor(data: object) -> bool:
    return hasattr(type(data), "__dlpack__")


def as_tuple(tensors: Iterable[Tensor]) -> tuple[Tensor, ...]:
    if is_tensor(tensors):
        raise TypeError("a sequence of tensors is needed here, not a tensor")
    return tuple(tensors)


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


def _torch() -> Any:
    """PyTorch, if the program has imported it."""
    return sys.modules.get("torch")


def _is_torchs(data: object) -> bool:
    return _torch() is not None and isinstance(data, _torch().Tensor)


def _refusal(cls: type, reason: str) -> TypeError:
    return TypeError(f"a {_classes.shown(_classes.name_of(cls))} cannot be sent: {reason}")


def check_type(cls: type) -> None:
    """Called by the extension, for each type of tensor that it meets.

    A subclass of NumPy's array that has more than elements, such as a mask or a unit, needs an
    ``__array_finalize__`` to hand that on to its views.
    """
    if not issubclass(cls, numpy.ndarray):
        return
    if cls.__array_finalize__ not in [
        plain.__array_finalize__ for plain in (numpy.ndarray, numpy.memmap, numpy.matrix)
    ]:
        raise _refusal(
            cls,
            "only its elements would travel, without a mask, a unit or the like; pass those as "
            "plain arrays, and numpy.asarray of it for the elements",
        )


def is_bare(data: Any) -> bool:
    """Whether it is a tensor whose class says nothing about the meaning of its elements."""
    if isinstance(data, numpy.ndarray):
        return type(data) in (numpy.ndarray, numpy.memmap)
    if _is_torchs(data):
        return type(data) in (_torch().Tensor, _torch().nn.Parameter) and not data.is_nested
    return is_tensor(data)


class _Describer:
    def __init__(self) -> None:
        self.tensors: list[Any] = []
        self.blobs: list[bytes] = []
        self._numbers: dict[int, int | None] = {}  # by id; None until it is complete
        self._complete: list[object] = []  # alive, so that no id comes twice

    def describe(self, data: Any) -> object:
        cls = type(data)
        if data is None or cls is bool or cls is str:
            return data
        if cls is int:  # Python limits the length of decimal numbers
            return data if data.bit_length() <= 64 else ["int", hex(data)]
        if cls is float:  # JSON has only one NaN
            return ["float", struct.pack("<d", data).hex()] if math.isnan(data) else data
        if id(data) in self._numbers:
            if (number := self._numbers[id(data)]) is None:
                raise _refusal(cls, "it contains itself")
            return ["same", number]
        self._numbers[id(data)] = None
        description = self._shareable(data, cls)
        self._numbers[id(data)] = len(self._complete)
        self._complete.append(data)
        return description

    def _shareable(self, data: Any, cls: type) -> list[object]:
        if cls is bytes:
            self.blobs.append(data)
            return ["bytes", len(data)]
        if cls is list or cls is tuple:
            return [cls.__name__, *map(self.describe, data)]
        if cls is dict:
            return ["dict", *self._pairs(data.items())]
        if is_tensor(data):
            return self._tensor(data)
        if isinstance(data, enum.Enum):
            if type(data).__members__.get(data._name_) is data:
                return ["enum", _classes.name_of(cls), data._name_]
            if not isinstance(data, enum.Flag):
                raise _refusal(cls, f"{data!r} is none of its members")
            return ["enum", _classes.name_of(cls), data._value_]
        if isinstance(data, numpy.generic) and not isinstance(data, str | bytes):
            code = data.dtype.str if data.dtype.kind in "mM" else data.dtype.char
            if cls is not data.dtype.type or not _SCALAR.fullmatch(code):
                raise _refusal(cls, "it is no portable number, date or duration of NumPy's own")
            return ["scalar", code, data.tobytes().hex()]
        if _torch() is not None and cls is _torch().Size:
            return ["size", *map(self.describe, data)]
        return self._instance(data, cls)

    def _pairs(self, pairs: Iterable[tuple[object, object]]) -> list[object]:
        return [self.describe(part) for pair in pairs for part in pair]

    def _tensor(self, data: Any) -> list[object]:
        cls, index = type(data), len(self.tensors)
        self.tensors.append(data)
        if cls is numpy.matrix:
            return ["matrix", index]
        if not is_bare(data):
            check_type(cls)
            if _is_torchs(data) and data.is_nested:
                raise _refusal(cls, "it is nested; send the tensors that its unbind() gives")
            raise _refusal(cls, "it would lose its class; if that will do, make it a plain tensor")
        if _is_torchs(data) and (data.requires_grad or cls is not _torch().Tensor or vars(data)):
            is_parameter = cls is not _torch().Tensor
            return [
                "torch",
                index,
                is_parameter,
                data.requires_grad,
                self._pairs(vars(data).items()),
            ]
        return ["tensor", index]

    def _instance(self, data: Any, cls: type) -> list[object]:
        base: Any = _classes.base_of(cls)
        if base is None:
            raise _refusal(
                cls,
                "only tensors, dicts, lists, tuples, dataclasses, enums, integers, floats, "
                "strings, bytes and None can",
            )
        # By the base's own methods, which see what is stored.
        if issubclass(base, dict):
            contents = self._pairs(base.items(data))
        elif base in (list, tuple):
            contents = [*map(self.describe, base.__iter__(data))]
        else:
            contents = [] if base is object else [self.describe(base.__getnewargs__(data)[0])]
        if base is defaultdict:
            factory = data.default_factory
            name = getattr(factory, "__name__", "")
            if factory is not None and _FACTORIES.get(name) is not factory:
                raise _refusal(cls, f"its factory {factory!r} is code; send dict() of it")
            contents.append(name)

        if getattr(data, "__dict__", None) is data:
            raise _refusal(cls, "it is its own __dict__")
        attributes = _classes.attributes_of(data, base)
        fields = _classes.fields_of(cls)
        only_fields = base is tuple and fields is not None and not attributes
        kind = "named" if only_fields and not _classes.has_code(cls, base) else base.__name__
        state = self._pairs(attributes.items())
        return ["instance", _classes.name_of(cls), kind, fields, contents, state]


def take_apart(data: object) -> tuple[bytes, tuple[Any, ...]]:
    describer = _Describer()
    try:
        # With escapes, two lone surrogates would come back as one character.
        text = json.dumps(describer.describe(data), separators=(",", ":"), ensure_ascii=False)
    except RecursionError:
        raise _refusal(type(data), "it is nested too deeply") from None
    parts = [PREFIX, text.encode(errors="surrogatepass"), b"\n", *describer.blobs]
    return b"".join(parts), tuple(describer.tensors)


class _Builder:
    def __init__(self, blobs: memoryview, tensors: Sequence[Tensor | Slot]) -> None:
        self._blobs = blobs
        self._tensors = tensors
        self._complete: list[object] = []

    def build(self, description: object) -> Any:
        match description:
            case None | bool() | int() | float() | str():
                return description
            case ["int", str(digits)]:
                return int(digits, 16)
            case ["float", str(digits)]:
                return struct.unpack("<d", bytes.fromhex(digits))[0]
            case ["same", int(number)] if 0 <= number < len(self._complete):
                return self._complete[number]
        data = self._shareable(description)
        self._complete.append(data)
        return data

    def _shareable(self, description: object) -> object:
        match description:
            case ["bytes", int(size)] if 0 <= size <= len(self._blobs):
                blob, self._blobs = self._blobs[:size], self._blobs[size:]
                return bytes(blob)
            case ["list", *parts]:
                return [*map(self.build, parts)]
            case ["tuple", *parts]:
                return tuple(map(self.build, parts))
            case ["dict", *parts]:
                return self._dict(parts)
            case ["tensor" | "matrix" | "torch", int(index), *_] if 0 <= index < len(self._tensors):
                return self._tensor(description, self._tensors[index])
            case ["enum", str(name), str(member) | int(member)]:
                return _classes.member_of(name, member)
            case ["scalar", str(code), str(digits)] if _SCALAR.fullmatch(code):
                (scalar,) = numpy.frombuffer(bytes.fromhex(digits), code)
                return scalar
            case ["size", *parts]:
                return (tuple if _torch() is None else _torch().Size)(map(self.build, parts))
            case ["instance", str(name), str(kind), None | [*_] as fields, [*parts], [*state]]:
                data = self._instance(name, kind, fields, parts)
                _classes.set_attributes(data, _BASES.get(kind, tuple), self._dict(state))
                return data
        raise ValueError("a part of it is of no known kind")

    def _dict(self, parts: Sequence[object]) -> dict[Any, Any]:
        items = [*map(self.build, parts)]
        if any(isinstance(key, numpy.ndarray) for key in items[::2]):
            raise UnsupportedError("the message has a tensor as a key, which NumPy's cannot be")
        built = dict(zip(items[::2], items[1::2], strict=True))
        if 2 * len(built) != len(items):
            raise ValueError("two keys of a dict are equal")
        return built

    def _tensor(self, description: object, tensor: Any) -> object:
        if isinstance(tensor, Slot):
            return resolve(tensor)
        match description:
            case ["tensor", _]:
                return tensor
            case ["matrix", _] if len(tensor.shape) == 2:
                if not isinstance(tensor, numpy.ndarray):
                    raise _classes.refusal("numpy:matrix", "needs library=numpy")
                return tensor.view(numpy.matrix)
            case ["torch", _, bool(is_parameter), bool(requires_grad), [*state]]:
                attributes = self._dict(state)
                if not _is_torchs(tensor):  # the receiver asked for another library's
                    return tensor
                if requires_grad and not (tensor.is_floating_point() or tensor.is_complex()):
                    raise ValueError("a tensor of integers requires a gradient")
                tensor = _torch().nn.Parameter(tensor, False) if is_parameter else tensor
                vars(tensor.requires_grad_(requires_grad)).update(attributes)
                return tensor
        raise ValueError("a tensor in it is of no known kind")

    def _instance(self, name: str, kind: str, fields: Any, parts: list[object]) -> object:
        base: Any = tuple if kind == "named" else _BASES[kind]
        if base is tuple and fields is not None and len(fields) != len(parts):
            raise ValueError("a named tuple has more or fewer items than fields")
        if kind == "named" and _classes.find(name) is None:
            cls = _classes.named_tuple(name, tuple(fields))
        else:
            cls = _classes.admit(name, base, fields)

        if base is tuple:
            return _classes.create(cls, base, [*map(self.build, parts)])
        if base in (str, bytes, int, float):
            (value,) = map(self.build, parts)
            if type(value) is not base:
                raise ValueError(f"a {kind} holds something else")
            return _classes.create(cls, base, value)
        data = _classes.create(cls, base)
        if base is list:
            list.extend(data, map(self.build, parts))
        elif base is not object:
            if base is defaultdict and (factory := parts.pop()) != "":
                vars(defaultdict)["default_factory"].__set__(data, _FACTORIES[str(factory)])
            for key, value in self._dict(parts).items():
                base.__setitem__(data, key, value)
        return data


def put_together(description: bytes | bytearray, tensors: Sequence[Tensor | Slot]) -> Any:
    """It does not read the tensors, which may be filled afterwards."""
    end = description.find(b"\n")
    end = len(description) if end < 0 else end
    try:
        text = description[len(PREFIX) : end].decode(errors="surrogatepass")
        return _Builder(memoryview(description)[end + 1 :], tensors).build(json.loads(text))
    except (
        *(ValueError, TypeError, LookupError, AttributeError),
        *(OverflowError, RecursionError, struct.error),
    ) as error:
        raise MismatchError(
            f"the description of the data is malformed: {str(error)!a:.300}"
        ) from None
