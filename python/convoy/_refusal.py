"""A collective that raises before it reaches the library still takes its place in the order."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from convoy import _core
from convoy._errors import DeviceError, Error, ResourceError

Owner = TypeVar("Owner")
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_ARGUMENT, _RESOURCE, _DEVICE = 1, 9, 12  # as in convoy_status


def _status_of(error: BaseException) -> int:
    if isinstance(error, MemoryError | ResourceError) or type(error).__name__ == "OutOfMemoryError":
        return _RESOURCE
    return _DEVICE if isinstance(error, DeviceError) else _ARGUMENT


def collective(
    method: Callable[Concatenate[Owner, Arguments], Result],
) -> Callable[Concatenate[Owner, Arguments], Result]:
    """For a method of a class whose ``_handle`` is a group's."""
    is_sync = method.__name__ == "sync_state"
    places_taken = _core.places_taken

    @functools.wraps(method)
    def call(self: Any, /, *arguments: Any, **keywords: Any) -> Result:
        before = places_taken()
        try:
            return method(self, *arguments, **keywords)
        except BaseException as error:
            if places_taken() == before:
                with contextlib.suppress(Error):  # the group was freed
                    self._handle.refuse(_status_of(error), is_sync)
            raise

    return cast(Callable[Concatenate[Owner, Arguments], Result], call)
