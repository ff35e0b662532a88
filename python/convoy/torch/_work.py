"""torch.distributed's Work and its futures, for Convoy's requests."""

import queue
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

import convoy

Tensors = list[torch.Tensor]
Job = Callable[[], None]


class Waiters:
    """Threads that complete futures, since DDP waits for those and not for their Work.

    Collectives end in order, so one thread serves a group's. A send or receive gets its own.
    """

    _inside = threading.local()

    def __init__(self) -> None:
        self._in_order: queue.SimpleQueue[Job | None] | None = None
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()

    @classmethod
    def is_current(cls) -> bool:
        return hasattr(cls._inside, "marked")

    def submit(self, job: Job, in_order: bool) -> None:
        with self._lock:
            if not in_order:
                self._start([job])
                return
            if self._in_order is None:
                self._in_order = queue.SimpleQueue()
                self._start(iter(self._in_order.get, None))
            self._in_order.put(job)

    def join(self) -> None:
        """Their requests must have ended, or been cancelled."""
        with self._lock:
            if self._in_order is not None:
                self._in_order.put(None)
            threads, self._threads, self._in_order = self._threads, [], None
        for thread in threads:
            if thread is not threading.current_thread():
                thread.join()

    def _start(self, jobs: Iterable[Job]) -> None:
        thread = threading.Thread(target=self._run, args=[jobs], name="convoy-future", daemon=True)
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        thread.start()

    def _run(self, jobs: Iterable[Job]) -> None:
        self._inside.marked = True
        for job in jobs:
            job()
            del job  # and with it the tensors


class Work(dist.Work):
    """Ends when its requests have, and ``finish`` has run.

    ``patience`` is how long a send or receive may take, in seconds; collectives have none, but
    the job's timeout.
    """

    def __init__(
        self,
        requests: Sequence[convoy.Request[Any]],
        outputs: Tensors,
        waiters: Waiters,
        finish: Callable[[], object] | None = None,
        patience: float | None = None,
    ) -> None:
        super().__init__()
        self.requests = requests
        self._patience = patience
        self._outputs = outputs
        self._waiters = waiters
        self._finish = finish
        self._lock = threading.Lock()

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else self._patience
        deadline = None if seconds is None else time.monotonic() + seconds
        for request in self.requests:
            if deadline is not None:
                self._await(request, deadline, seconds, cancels=not timeout)
            request.wait()
        with self._lock:
            if self._finish:
                self._finish()
                self._finish = None
        return True

    @staticmethod
    def _await(
        request: convoy.Request[Any], deadline: float, seconds: float | None, cancels: bool
    ) -> None:
        try:
            convoy.wait_any((request,), deadline - time.monotonic())
        except convoy.TimeoutError:
            if cancels:
                request.cancel()
            raise convoy.TimeoutError(f"the operation did not end within {seconds} s") from None

    def is_completed(self) -> bool:
        """Once this is true, the outputs may be read without a wait."""
        if not all(request.done() for request in self.requests):
            return False
        self.exception()
        return True

    def exception(self) -> convoy.Error | None:
        try:
            if all(request.done() for request in self.requests):
                self.wait()
        except convoy.Error as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> Tensors:
        self.wait()
        return self._outputs

    def source_rank(self) -> int:
        rank: int = self.requests[0].wait().rank
        return rank

    _source_rank = source_rank

    def get_future(self) -> torch.futures.Future[Tensors]:
        promise: torch.futures.Future[Tensors] = torch.futures.Future()
        # C++ sees an exception as an error only if a callback raised it.
        future = promise.then(lambda outcome: outcome.value())
        # A callback that waits for a further future must not queue behind itself.
        if Waiters.is_current() or self.is_completed():
            self._keep(promise)
        else:
            self._waiters.submit(lambda: self._keep(promise), in_order=self._patience is None)
        return future

    def _keep(self, promise: torch.futures.Future[Tensors]) -> None:
        try:
            outputs = self.result()
        except Exception as error:
            promise.set_exception(error)  # type: ignore[arg-type]
        else:
            promise.set_result(outputs)
