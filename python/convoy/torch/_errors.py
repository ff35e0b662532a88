"""Convoy's errors as PyTorch's users catch them: each is also a DistBackendError."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeVar, cast

import torch.distributed as dist

import convoy
from convoy.torch._versions import hide_from_compiler

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@functools.cache
def _twin(kind: type[convoy.Error]) -> type[convoy.Error]:
    """A subclass, since the package must not import PyTorch for those who do not use it."""

    def reduce(error: convoy.Error) -> tuple[Any, ...]:
        return _rebuild, (kind, error.args), vars(error)

    members = {"__module__": kind.__module__, "__reduce__": reduce}
    return type(kind.__name__, (kind, dist.DistBackendError), members)


def _rebuild(kind: type[convoy.Error], arguments: tuple[Any, ...]) -> convoy.Error:
    return _twin(cast(Hashable, kind))(*arguments)


def called_by_torch(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For every way into the backend. It converts errors, and keeps torch.compile out."""

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        try:
            return function(*arguments, **keywords)
        except convoy.Error as error:
            if not isinstance(error, dist.DistBackendError):
                error.__class__ = _twin(cast(Hashable, type(error)))
            raise

    hide_from_compiler(call)
    return call
