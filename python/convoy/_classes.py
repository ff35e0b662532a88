"""Decides which of this process's classes a message may ask for.

A sender chooses the class and the state of what it sends, and so which methods run when the
receiver uses it. Hence a class with code must be registered. Nothing here imports or runs one.
"""

import collections
import contextlib
import dataclasses
import enum
import functools
import reprlib
import sys
import types
import typing
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import numpy

from convoy._errors import UnsupportedError

Class = TypeVar("Class", bound=type)

_HEAP, _IMMUTABLE = 1 << 9, 1 << 8  # of a type's flags
_FIELD: type = type(vars(collections.namedtuple("_", "field"))["field"])
_ACCESSORS = (types.MemberDescriptorType, types.GetSetDescriptorType, _FIELD)
_GENERATORS = {module.__file__ for module in (collections, dataclasses, reprlib, typing)}
_GENERATED = {"__new__", "__init__", "__repr__", "__setattr__", "__delattr__", "__hash__"}
_GENERATED |= {"__eq__", "__lt__", "__le__", "__gt__", "__ge__"}
_ANNOTATIONS = ("__annotate__", "__annotate_func__")

# The types whose contents a description has, each before its own bases.
BASES: tuple[type, ...] = (
    *(collections.OrderedDict, collections.defaultdict, collections.Counter, dict),
    *(list, tuple, str, bytes, int, float, object),
)


def name_of(cls: type) -> str:
    # multiprocessing runs the main module under another name in its children.
    module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__
    return f"{module}:{cls.__qualname__}"


def shown(name: str) -> str:
    """Also for a name that a peer made up."""
    return ascii(name[:200].removeprefix("builtins:").replace(":", "."))


_registered: dict[str, type] = {name_of(numpy.str_): numpy.str_}
_registered[name_of(numpy.bytes_)] = numpy.bytes_


def register(cls: Class) -> Class:
    """Lets messages to this process hold instances of ``cls``. It can be a decorator.

    They are made without ``__init__``, and have whatever attributes their sender gave them.
    """
    if not isinstance(cls, type):
        raise TypeError(f"argument `cls` is a {type(cls).__name__}, not a class")
    if not issubclass(cls, enum.Enum) and base_of(cls) is None:
        raise TypeError(f"a {shown(name_of(cls))} cannot be sent, so it cannot be registered")
    _registered[name_of(cls)] = cls
    return cls


def _is_written_in_python(cls: type) -> bool:
    is_made_by_c = isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)
    return cls.__flags__ & (_HEAP | _IMMUTABLE) == _HEAP and not is_made_by_c


def _is_record(cls: type) -> bool:
    """A named tuple of C's, such as torch.max returns, that has no field beyond its items."""
    own = vars(cls)
    if cls.__base__ is not tuple or not isinstance(own.get("__new__"), types.BuiltinFunctionType):
        return False
    return "__match_args__" in own and own.get("n_fields") == len(own["__match_args__"])


def _above(cls: type, base: type) -> Iterator[type]:
    return (each for each in cls.__mro__ if each not in base.__mro__ and each is not Generic)


def base_of(cls: type) -> type | None:
    """One of BASES, if its contents and their attributes are all that instances of ``cls`` hold."""
    base = next(base for base in BASES if base in cls.__mro__)
    if base is object and not any("__dataclass_fields__" in vars(each) for each in cls.__mro__):
        return None
    if cls in (numpy.str_, numpy.bytes_) or _is_record(cls):
        return base
    return base if all(map(_is_written_in_python, _above(cls, base))) else None


def _is_code(name: str, value: object) -> bool:
    if isinstance(value, classmethod | staticmethod):
        value = value.__func__
    if isinstance(value, types.FunctionType):
        file = value.__code__.co_filename
        generated = file in _GENERATORS or (file == "<string>" and name in _GENERATED)
        return not generated and name not in _ANNOTATIONS
    return not isinstance(value, _ACCESSORS) and (
        callable(value) or hasattr(type(value), "__get__")
    )


def has_code(cls: type, base: type) -> bool:
    """Whether it has any but what ``base``, ``dataclass`` and ``namedtuple`` gave it."""
    return not _is_record(cls) and any(
        _is_code(*item) for each in _above(cls, base) for item in vars(each).items()
    )


def fields_of(cls: type) -> list[str] | None:
    """What both ends must agree on: the fields of a dataclass or a named tuple."""
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    if _is_record(cls):
        return list(vars(cls)["__match_args__"])
    fields = getattr(cls, "_fields", None) if issubclass(cls, tuple) else None
    return None if fields is None else list(fields)


def _slots_of(cls: type, base: type) -> dict[str, types.MemberDescriptorType]:
    return {
        name: slot
        for each in reversed([*filter(_is_written_in_python, _above(cls, base))])
        for name, slot in vars(each).items()
        if isinstance(slot, types.MemberDescriptorType)
    }


def attributes_of(data: object, base: type) -> dict[str, object]:
    """As they are stored, whatever a ``__getattr__`` or a property makes of them."""
    attributes: dict[str, object] = {}
    with contextlib.suppress(AttributeError):
        attributes.update(object.__getattribute__(data, "__dict__"))
    attributes.pop("__orig_class__", None)  # typing's note of how a generic class was called
    for name, slot in _slots_of(type(data), base).items():
        with contextlib.suppress(AttributeError):
            attributes[name] = slot.__get__(data)
    return attributes


def set_attributes(data: object, base: type, attributes: dict[str, object]) -> None:
    slots = _slots_of(type(data), base)
    for name, value in attributes.items():
        if name in slots:
            slots[name].__set__(data, value)
        else:
            object.__getattribute__(data, "__dict__")[name] = value


def create(cls: type, base: Any, *contents: object) -> Any:
    """An instance, for which no Python code of ``cls`` has run."""
    return (base if _is_written_in_python(cls) else cls).__new__(cls, *contents)


def find(name: str) -> type | None:
    """Looks only into namespaces, since a module's ``__getattr__`` may import."""
    if name in _registered:
        return _registered[name]
    module, _, path = name.partition(":")
    found: object = sys.modules.get(module)
    for part in path.split("."):
        if not issubclass(type(found), type | types.ModuleType):
            return None
        kind: Any = type if issubclass(type(found), type) else object
        found = kind.__getattribute__(found, "__dict__").get(part)
    return found if issubclass(type(found), type) else None  # type: ignore[return-value]


def refusal(name: str, reason: str) -> UnsupportedError:
    return UnsupportedError(f"the message holds a {shown(name)}, which {reason}")


def _require(name: str) -> type:
    if (cls := find(name)) is None:
        raise refusal(
            name,
            "this process has not loaded under that name; import it, and if it is not at the top "
            "of its module, pass it to convoy.register",
        )
    return cls


def admit(name: str, base: type, fields: list[str] | None) -> type:
    cls = _require(name)
    if base_of(cls) is not base or issubclass(cls, enum.Enum):
        raise refusal(name, "is another kind of class in this process")
    if _registered.get(name) is not cls and has_code(cls, base):
        raise refusal(name, "has code of its own; to accept it, pass it to convoy.register")
    if (own := fields_of(cls)) != fields:
        raise refusal(name, f"has the fields {own} in this process, but {fields!a:.200} there")
    return cls


def member_of(name: str, member: str | int) -> enum.Enum:
    """``member`` is its name, or the number of a combination of flags."""
    cls = _require(name)
    if issubclass(cls, enum.Enum) and member in cls.__members__:
        return cls.__members__[str(member)]
    if issubclass(cls, enum.Flag) and isinstance(member, int):
        # Not by calling the class, which could run its own _missing_.
        combination = cls._value2member_map_.get(member)
        if combination is None:
            with contextlib.suppress(ValueError):
                combination = vars(enum.Flag)["_missing_"].__func__(cls, member)
        if isinstance(combination, cls) and combination._value_ == member:
            return combination
    raise refusal(name, f"has no member {member!a:.200} in this process")


@functools.lru_cache(maxsize=256)
def named_tuple(name: str, fields: tuple[str, ...]) -> type:
    """The like of a named tuple that is nothing but its fields, for a process that lacks it."""
    module, _, path = name.partition(":")
    cls = collections.namedtuple(  # type: ignore[misc]
        path.rpartition(".")[2], fields, rename=True, module=module
    )
    cls.__qualname__ = path
    return cls
