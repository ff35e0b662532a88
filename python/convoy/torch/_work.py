"""torch.distributed's Work and its futures, for Convoy's requests."""

import contextlib
import functools
import queue
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

import convoy
from convoy.torch._errors import called_by_torch
from convoy.torch._versions import Future, is_profiling, make_future, record_until, typed_future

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
        self._latest: threading.Event | None = None
        self._lock = threading.Lock()

    @classmethod
    def is_current(cls) -> bool:
        return hasattr(cls._inside, "marked")

    def backlog(self) -> threading.Event | None:
        """What is set once the jobs that are now in order have run, unless they have."""
        latest = self._latest
        return None if latest is None or latest.is_set() or self.is_current() else latest

    def submit(self, job: Job, in_order: bool) -> None:
        with self._lock:
            if not in_order:
                self._start([job])
                return
            if self._in_order is None:
                self._in_order = queue.SimpleQueue()
                self._start(iter(self._in_order.get, None))
            self._latest = threading.Event()
            self._in_order.put(job)
            self._in_order.put(self._latest.set)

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

    ``patience`` is how long a send or receive may take, in seconds. Collectives need none, since
    the library times them.
    """

    needs_typed_future = False
    _recorded: Future | None = None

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

    def _cuda_devices(self) -> list[torch.device]:
        return list({output.device for output in self._outputs if output.is_cuda})

    @called_by_torch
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
                for device in self._cuda_devices():  # this may not be the stream that reads them
                    torch.cuda.current_stream(device).synchronize()
        if self._recorded is not None and not Waiters.is_current():
            self._recorded.wait()  # or the profile might end first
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
            raise convoy.TimeoutError(
                f"the operation did not end within its timeout of {seconds} s"
            ) from None

    @called_by_torch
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

    @called_by_torch
    def result(self) -> Tensors:
        self.wait()
        return self._outputs

    @called_by_torch
    def source_rank(self) -> int:
        rank: int = self.requests[0].wait().rank
        return rank

    _source_rank = source_rank

    @called_by_torch
    def get_future(self) -> Future:
        if self.needs_typed_future:
            return typed_future(self.result())
        # Without its devices, what a callback queues is not ordered before the waiter's stream.
        promise, future = make_future(self._cuda_devices())
        # A callback that waits for a further future must not queue behind itself.
        if Waiters.is_current() or self.is_completed():
            self._keep(promise)
        else:
            self._waiters.submit(lambda: self._keep(promise), in_order=self._patience is None)
        return future

    def _keep(self, promise: Future) -> None:
        try:
            outputs = self.result()
        except Exception as error:
            promise.set_exception(error)  # type: ignore[arg-type]
        else:
            promise.set_result(outputs)

    def close_range(self, ended: Future, recorded: Future) -> None:
        """Completes ``ended`` with the requests. The profiler takes a range that ends on another
        thread for asynchronous, and so lets it overlap the caller's."""

        def close() -> None:
            with contextlib.suppress(convoy.Error):
                for request in self.requests:
                    request.wait()
            ended.set_result([])

        self._recorded = recorded
        self._waiters.submit(close, in_order=self._patience is None and not Waiters.is_current())


Operation = TypeVar("Operation", bound=Callable[..., Work])


def _tensors_in(argument: Any) -> Tensors:
    if isinstance(argument, list | tuple):
        return [tensor for item in argument for tensor in _tensors_in(item)]
    return [argument] if isinstance(argument, torch.Tensor) else []


def profiled(title: str, inputs: int = 0) -> Callable[[Operation], Operation]:
    """Shows a method in torch.profiler, with the shapes of its argument number ``inputs``."""

    def decorate(method: Operation) -> Operation:
        @functools.wraps(method)
        def call(self: object, *arguments: Any, **keywords: Any) -> Work:
            if not is_profiling():
                return method(self, *arguments, **keywords)
            ended: Future = torch.futures.Future()
            tensors = _tensors_in(arguments[inputs : inputs + 1])
            recorded = record_until(ended, f"convoy:{title}", tensors)
            try:
                work = method(self, *arguments, **keywords)
            except BaseException:
                ended.set_result([])
                raise
            work.close_range(ended, recorded)
            return work

        return cast(Operation, called_by_torch(call))

    return decorate
