"""Lets asyncio's loops wait for requests, with no thread and no polling.

The library writes a request's token to one pipe when it ends. Every loop that waits watches that
pipe, and whichever reads a token wakes its tasks. The pipe is never closed, since a request can
outlive any loop.
"""

import asyncio
import contextlib
import functools
import itertools
import os
import threading
from collections import Counter

from convoy import _core

_lock = threading.Lock()
_numbers = itertools.count(1)
_tokens: dict[_core.Handle, int] = {}
_waiting: dict[int, set[asyncio.Future[None]]] = {}  # by token
_watchers: Counter[asyncio.AbstractEventLoop] = Counter()


@functools.cache
def _pipe_of(process: int) -> tuple[int, int]:
    return os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)


def _wake(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


def _wake_all(token: int) -> None:
    with _lock:
        futures = _waiting.pop(token, set())
    for future in futures:
        if not future.done():
            with contextlib.suppress(RuntimeError):  # its loop is closed
                future.get_loop().call_soon_threadsafe(_wake, future)


def _read_tokens(fd: int) -> None:
    with contextlib.suppress(BlockingIOError):  # another loop was quicker
        for token in memoryview(os.read(fd, 1 << 16)).cast("Q"):
            _wake_all(token)


def _has_ended(request: _core.Handle) -> bool:
    return _core.wait_any((request,), 0) is not None


async def until_ended(request: _core.Handle) -> asyncio.CancelledError | None:
    """A cancellation of the task is passed to the request, and returned once that has ended."""
    if _has_ended(request):
        return None
    loop, cancellation = asyncio.get_running_loop(), None
    with _lock:
        reader, writer = _pipe_of(os.getpid())
        is_first = request not in _tokens
        token = _tokens.setdefault(request, next(_numbers))
    if _watchers[loop] == 0:
        loop.add_reader(reader, _read_tokens, reader)
    _watchers[loop] += 1
    try:
        while True:
            future: asyncio.Future[None] = loop.create_future()
            with _lock:
                _waiting.setdefault(token, set()).add(future)
            if _has_ended(request):  # its token may have been read before the future was there
                future.cancel()
                _tokens.pop(request, None)
                _wake_all(token)
                return cancellation
            if is_first:
                request.notify(writer, token)
                is_first = False
            try:
                await future
            except asyncio.CancelledError as error:
                cancellation = error
                request.cancel()
    finally:
        _watchers[loop] -= 1
        if _watchers[loop] == 0:
            del _watchers[loop]
            loop.remove_reader(reader)


def cancel_again() -> None:
    """Cancels the present task where it next waits, unless its canceller is content by then, as
    ``asyncio.timeout`` is when its block has ended."""
    task = asyncio.current_task()
    assert task is not None
    asked = task.cancelling()

    def cancel() -> None:
        if task.cancelling() >= asked:
            task.uncancel()
            task.cancel()

    task.get_loop().call_soon(cancel)


async def until_readable(fd: int) -> None:
    """By a duplicate, since a loop has one reader for each number, and ``fd`` may be closed."""
    loop, duplicate = asyncio.get_running_loop(), os.dup(fd)
    future: asyncio.Future[None] = loop.create_future()
    loop.add_reader(duplicate, _wake, future)
    try:
        await future
    finally:
        loop.remove_reader(duplicate)
        os.close(duplicate)
