"""Operations under way."""

import contextlib
import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from convoy import _core, _loop
from convoy._errors import ArgumentError, Error, TimeoutError

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

_LONGEST_MS = 2**31 - 1


@dataclass(frozen=True, slots=True)
class Envelope:
    """Where a message came from. ``rank`` is given only for a group's receive."""

    peer: int
    tag: int
    rank: int | None


def milliseconds(timeout: float | None) -> int:
    """What C cannot count, above 24 days, is no limit."""
    if timeout is None or timeout * 1000 > _LONGEST_MS:
        return -1
    return max(math.ceil(timeout * 1000), 0)


def no_result(outcome: None) -> None:
    return None


def to_envelope(outcome: tuple[int, int, int]) -> Envelope:
    peer, tag, rank = outcome
    return Envelope(peer, tag, None if rank < 0 else rank)


class Request(Generic[T_co]):
    """An operation that advances in the background, from a call under ``start``.

    It keeps its tensors alive until it ends. One that is dropped goes on, but nobody hears of its
    failure. Any thread may wait for it or cancel it, and a task may await it.
    """

    __slots__ = ("_handle", "_result")

    def __init__(self, handle: _core.Handle, result: Callable[[Any], T_co]) -> None:
        self._handle = handle
        self._result = result

    def wait(self, timeout: float | None = None) -> T_co:
        """Returns or raises what the blocking call would have, each time that it is called.

        After Ctrl-C, or a TimeoutError for ``timeout`` seconds, the operation is still under way.
        """
        wait_any((self,), timeout)
        return self._result(self._handle.outcome())

    def __await__(self) -> Generator[Any, None, T_co]:
        return self._await().__await__()

    async def _await(self, has_effect: bool = True) -> T_co:
        """Cancelling the task cancels this. If that comes too late, the result is not to be lost,
        so it is returned, and the task is cancelled where it next waits."""
        cancellation = await _loop.until_ended(self._handle)
        if cancellation is None:
            return self.wait()
        with contextlib.suppress(Error):
            result = self.wait()
            if has_effect:
                _loop.cancel_again()
                return result
        raise cancellation

    def done(self) -> bool:
        """Whether it has ended, with success or not. Never blocks."""
        return _core.wait_any((self._handle,), 0) is not None

    def cancel(self) -> None:
        """Asks for an early end. Cancelling a collective breaks its group until the next commit."""
        self._handle.cancel()


def wait_any(requests: Sequence[Request[Any]], timeout: float | None = None) -> int:
    """Returns the position of a request that has ended. All must be of one member."""
    if not requests:
        raise ArgumentError("argument `requests` is empty")
    index = _core.wait_any(tuple([request._handle for request in requests]), milliseconds(timeout))
    if index is None:
        raise TimeoutError(f"no request ended within {timeout} s")
    return index


class Operations:
    """Calls that block, and that under the attribute ``start`` return a Request instead.

    A subclass defines each call once, and its type arguments say which of the two it returns.
    """

    def __init__(self, handle: _core.Handle, starts: bool) -> None:
        self._handle = handle
        self._starts = starts

    def _finish(self, returned: Any, result: Callable[[Any], object] = no_result) -> Any:
        return Request(returned, result) if self._starts else result(returned)
