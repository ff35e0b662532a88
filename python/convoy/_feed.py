"""Feeds, which take the newest version of a state from one member to many."""

import contextlib
from types import ModuleType
from typing import Any, Self

import numpy

from convoy import _core
from convoy._errors import TimeoutError
from convoy._message import Message, MessageOperations, pack
from convoy._request import Request, milliseconds, no_result


class _Feed:
    """It lasts until it is closed or dropped, or its member leaves."""

    def __init__(self, handle: _core.Handle) -> None:
        self._handle = handle

    def close(self) -> None:
        self._handle.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Publisher(_Feed):
    """From ``Member.publisher``."""

    def publish(self, data: object) -> int:
        """Takes a snapshot of whatever ``Member.send`` takes, and returns its version. It waits for
        no subscriber."""
        meta, tensors = pack(data)
        return self._handle.publish(tensors, meta)


class Subscription(_Feed):
    """From ``Member.subscribe``. ``version`` is that of the last fetch, or 0."""

    def __init__(self, handle: _core.Handle) -> None:
        super().__init__(handle)
        self.version = 0
        self._claimed: tuple[int, Message] | None = None  # until a fetch has taken it
        self._waits: set[Request[None]] = set()

    @property
    def aio(self) -> "AsyncSubscription":
        return AsyncSubscription(self)

    def _claim(self, timeout: float | None) -> Message:
        try:
            version, claimed = self._handle.fetch(0 if self._claimed else milliseconds(timeout))
            self._claimed = version, Message(*claimed)
        except TimeoutError:
            if not self._claimed:
                raise
        return self._claimed[1]

    def _take(self, operations: MessageOperations[Any, Any], **options: Any) -> Any:
        assert self._claimed
        data = operations.recv(**options)
        self.version, self._claimed = self._claimed[0], None
        return data

    def fetch(
        self,
        *,
        into: object = None,
        timeout: float | None = None,
        library: ModuleType = numpy,
        device: object = None,
    ) -> Any:
        """Waits for a version that has not been fetched, and returns the newest as ``Member.recv``
        would. It raises StateLostError once if a restart has taken the versions back."""
        return self._take(self._claim(timeout), into=into, library=library, device=device)

    def poll(
        self, *, into: object = None, library: ModuleType = numpy, device: object = None
    ) -> Any:
        """As ``fetch``, but returns None if no new version has arrived."""
        try:
            return self.fetch(into=into, timeout=0, library=library, device=device)
        except TimeoutError:
            return None

    def close(self) -> None:
        self._claimed = None
        for request in [*self._waits]:
            request.cancel()
        super().close()


class AsyncSubscription:
    def __init__(self, subscription: Subscription) -> None:
        self._subscription = subscription

    async def fetch(
        self, *, into: object = None, library: ModuleType = numpy, device: object = None
    ) -> Any:
        subscription, message = self._subscription, None
        while True:
            with contextlib.suppress(TimeoutError):
                message = subscription._claim(0)
            if message:
                return await subscription._take(
                    message.start, into=into, library=library, device=device
                )
            request = Request(subscription._handle.await_version(), no_result)
            subscription._waits.add(request)
            try:
                await request._await(has_effect=False)
            finally:
                subscription._waits.discard(request)
