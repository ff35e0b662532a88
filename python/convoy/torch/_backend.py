"""torch.distributed's operations on a Convoy group. PyTorch chose their names and arguments."""

import atexit
import contextlib
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import convoy
from convoy._refusal import collective
from convoy.torch import _monitor, _sparse
from convoy.torch._errors import called_by_torch
from convoy.torch._versions import BackendBase, backend_options, factor_of, is_profiling
from convoy.torch._work import Tensors, Waiters, Work, profiled

# Seconds for which ending a group waits for other ranks: enough to hear of a mismatch from those
# that are in step.
_LINGER = 0.25

# By number, since these enumerators are slow to hash.
_OPS: dict[int, convoy.Op] = {
    dist.ReduceOp.SUM.value: "sum",
    dist.ReduceOp.AVG.value: "avg",
    dist.ReduceOp.PRODUCT.value: "prod",
    dist.ReduceOp.MIN.value: "min",
    dist.ReduceOp.MAX.value: "max",
    dist.ReduceOp.BAND.value: "and",
    dist.ReduceOp.BOR.value: "or",
    dist.ReduceOp.BXOR.value: "xor",
}


def _reduction(options: Any, tensors: Tensors) -> tuple[convoy.Op, Tensors]:
    """The op, and the tensors to give it. Callers pass options, a bare op, or nothing."""
    if options is None:
        return "sum", tensors
    op = getattr(options, "reduceOp", options)
    kind = getattr(op, "op", op)
    name = _OPS.get(kind.value)
    if name is not None:
        return name, tensors
    if kind != dist.ReduceOp.RedOpType.PREMUL_SUM:  # type: ignore[attr-defined]
        raise convoy.UnsupportedError(f"Convoy has no {kind}")
    factor = factor_of(op)
    return "sum", [_scaled(tensor, factor) for tensor in tensors]


def _scaled(tensor: Tensor, factor: Tensor | float) -> Tensor:
    if not tensor.is_floating_point():
        raise convoy.ArgumentError(f"PREMUL_SUM takes floating-point tensors, not {tensor.dtype}")
    if isinstance(factor, Tensor):
        factor = factor.detach().reshape(()).to(tensor.device)
    return tensor.detach() * factor


def _root(options: Any) -> int:
    root: int = getattr(options, "rootRank", options or 0)
    return root


def _only(items: Any) -> Any:
    """PyTorch wraps arguments in a list with one entry for each of the process's devices."""
    if isinstance(items, Tensor):
        return items
    if len(items) != 1:
        raise convoy.ArgumentError(f"a call takes one tensor, not {len(items)}")
    return items[0]


def _pairs(inputs: Tensors, outputs: Tensors) -> list[tuple[Tensor, Tensor]]:
    """A list, so that a call is refused before any of its collectives has started."""
    return list(zip(inputs, outputs, strict=True))


def _sizes(parts: Tensors) -> list[int]:
    return [part.numel() for part in parts]


def _pack(parts: Tensors) -> Tensor:
    return torch.cat([part.detach().reshape(-1) for part in parts])


def _room_for(parts: Tensors) -> tuple[Tensor, Callable[[], None]]:
    """A tensor for the elements of all ``parts``, and the function that hands them out."""
    sizes = _sizes(parts)
    whole = parts[0].new_empty(sum(sizes))

    def unpack() -> None:
        with torch.inference_mode():  # in which any tensor may be written
            for part, elements in zip(parts, whole.split(sizes), strict=True):
                part.copy_(elements.view(part.shape))

    return whole, unpack


def _may_be_fp16_hook(tensor: Tensor) -> bool:
    """DDP's built-in hook takes only a future of a kind that Python cannot complete later. Nothing
    marks its calls, except that they do not come through torch.distributed.all_reduce."""
    if tensor.dtype is not torch.float16:
        return False
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith("convoy."):
        frame = frame.f_back
    return frame is None or frame.f_code.co_name != "all_reduce"


class Backend(BackendBase):
    supports_coalescing = False

    def __init__(self, group: convoy.Group, timeout: timedelta, owns_member: bool) -> None:
        """``timeout`` holds for collectives only after ``set_timeout``."""
        super().__init__(group.rank, group.size)
        self.group = group
        self._handle = group._handle
        self._timeout = timeout.total_seconds()
        self._collective_timeout: float | None = None
        self._owns_member = owns_member
        self._collectives = 0
        self._waiters = Waiters()
        self._ended = Work((), [], self._waiters)
        self._unfinished: dict[object, Work] = {}  # whose outputs have yet to be filled, in order
        self._batch: list[Work] | None = None
        _open.append(self)

    # ---- The group ----

    def getBackendName(self) -> str:
        return "convoy"

    def _get_sequence_number_for_group(self) -> int:
        """TORCH_DISTRIBUTED_DEBUG=DETAIL compares it among the ranks."""
        return self._collectives

    def _set_sequence_number_for_group(self) -> None:
        """It starts at 0 on every rank."""

    @property
    def options(self) -> Any:
        return backend_options(timedelta(seconds=self._timeout))

    @called_by_torch
    def set_timeout(self, timeout: timedelta) -> None:
        self.group.set_timeout(timeout.total_seconds())
        self._timeout = self._collective_timeout = timeout.total_seconds()

    _set_default_timeout = set_timeout

    @property
    def supports_splitting(self) -> bool:
        """Not for new_group, which would give this to other backends as the source of theirs."""
        return sys._getframe(1).f_code.co_name != "_get_split_source"

    def eager_connect_single_device(self, device: torch.device) -> None:
        """Paths open on first use."""

    def split(self, store: object, ranks: list[int], opts: Any) -> "Backend | None":
        return self.subgroup(ranks, opts._timeout)

    @called_by_torch
    def subgroup(self, ranks: list[int], timeout: timedelta | None) -> "Backend | None":
        ids = self.group.ids
        if not all(0 <= rank < len(ids) for rank in ranks):
            raise convoy.ArgumentError(f"{ranks} are not all ranks of a group of {len(ids)}")
        if self.group.rank not in ranks:
            return None
        timeout = timeout or timedelta(seconds=self._timeout)
        part = Backend(self.group.member.create_group(ids[rank] for rank in ranks), timeout, False)
        part.set_timeout(timeout)
        return part

    def _free_groups(self, linger: float) -> list["Backend"]:
        """Returns the backends that end with this one."""
        member = self.group.member
        ending = [b for b in _open if b is self or (self._owns_member and b.group.member is member)]
        deadline = time.monotonic() + linger
        for backend in ending:
            with contextlib.suppress(ValueError):  # another thread was faster
                _open.remove(backend)
            backend.group.free(deadline - time.monotonic())
        return ending

    def _close(self, ending: list["Backend"]) -> None:
        try:
            if self._owns_member and ending:
                self.group.member.leave()
        finally:
            for backend in ending:
                backend._waiters.join()
                backend._collect()

    @called_by_torch
    def shutdown(self) -> None:
        self._close(self._free_groups(_LINGER))

    @called_by_torch
    def abort(self) -> None:
        """Leaving waits for a frozen peer until that is found lost, so a thread does it."""
        ending = self._free_groups(0)

        def close() -> None:
            with contextlib.suppress(convoy.Error):
                self._close(ending)

        closer = threading.Thread(target=close, name="convoy-abort", daemon=False)
        closer.start()
        closer.join(_LINGER)

    # ---- Work ----

    def _calls(self, options: Any) -> Any:
        """The group's blocking calls if the caller is about to wait anyway."""
        return self.group.start if getattr(options, "asyncOp", True) else self.group

    def _work(
        self,
        requests: Sequence[convoy.Request[Any] | None],
        outputs: Tensors,
        finish: Callable[[], object] | None = None,
        patience: float | None = None,
    ) -> Work:
        self._collectives += patience is None
        started = [request for request in requests if request]
        if not started and not finish and not is_profiling():
            return self._ended
        if started and finish and patience is None:
            work = self._work_to_finish(started, outputs, finish)
        else:
            work = Work(started, outputs, self._waiters, finish, patience)
        if not started:
            work.wait()
        elif self._batch is not None:
            self._batch.append(work)
        return work

    def _work_to_finish(
        self, requests: list[convoy.Request[Any]], outputs: Tensors, finish: Callable[[], object]
    ) -> Work:
        """It is kept for a barrier to finish, since its caller may drop it."""

        def finish_and_forget() -> None:
            finish()
            self._unfinished.pop(finish, None)

        self._collect()
        work = self._unfinished[finish] = Work(requests, outputs, self._waiters, finish_and_forget)
        return work

    def _collect(self) -> None:
        for key, work in self._unfinished.copy().items():
            if not work.is_completed():
                break
            self._unfinished.pop(key, None)  # it is still there if it failed

    def _catching_up(self) -> Callable[[], None] | None:
        """What completes the collectives so far and their futures, once their requests end."""
        works, backlog = list(self._unfinished.values()), self._waiters.backlog()

        def catch_up() -> None:
            for work in works:
                work.wait()
            if backlog:
                backlog.wait()

        return catch_up if works or backlog else None

    def start_coalescing(self) -> None:
        self._batch = []

    @called_by_torch
    def end_coalescing(self) -> Work:
        works, self._batch = self._batch or [], None
        requests = [request for work in works for request in work.requests]
        return self._work(requests, [], lambda: [work.wait() for work in works], self._timeout)

    # ---- Collectives on whole tensors ----

    @profiled("all_reduce")
    @collective
    def allreduce(self, tensors: Any, opts: Any = None) -> Work:
        tensor = _only(tensors)
        op, (source,) = _reduction(opts, [tensor])
        if tensor.is_sparse:
            requests, add_up = _sparse.start_allreduce(self.group, source, tensor, op)
            return self._work(requests, [tensor], add_up)
        out = None if source is tensor else tensor
        work = self._work([self._calls(opts).allreduce(source, out, op=op)], [tensor])
        if work.requests and _may_be_fp16_hook(tensor):
            work.needs_typed_future = True
        return work

    allreduce_sparse = allreduce

    @profiled("all_reduce")
    @collective
    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        op, sources = _reduction(opts, tensors)
        out = None if sources is tensors else tensors
        return self._work([self._calls(opts).allreduce_list(sources, out, op=op)], tensors)

    @profiled("reduce")
    @collective
    def reduce(self, tensors: Any, opts: Any = None) -> Work:
        tensor = _only(tensors)
        op, (source,) = _reduction(getattr(opts, "reduceOp", None), [tensor])
        request = self._calls(opts).reduce(source, tensor, root=_root(opts), op=op)
        return self._work([request], [tensor])

    @profiled("broadcast")
    @collective
    def broadcast(self, tensors: Any, opts: Any = None) -> Work:
        tensor = _only(tensors)
        return self._work([self._calls(opts).broadcast(tensor, root=_root(opts))], [tensor])

    @profiled("barrier")
    @collective
    def barrier(self, opts: Any = None) -> Work:
        timeout = getattr(opts, "timeout", timedelta()).total_seconds()
        if timeout > 0:
            return self._work([self.group.start.barrier()], [], self._catching_up(), timeout)
        return self._work([self._calls(opts).barrier()], [], self._catching_up())

    @profiled("monitored_barrier")
    @collective
    def monitored_barrier(self, timeout: Any, wait_all_ranks: bool = False) -> Work:
        seconds = getattr(timeout, "timeout", timeout).total_seconds()  # C++ passes options
        # The group's own timeout must leave rank 0 the time to find out who is missing.
        self.group.set_timeout(max(self._timeout, 2 * seconds + 1))
        try:
            _monitor.monitored_barrier(self.group, seconds, wait_all_ranks)
        finally:
            self.group.set_timeout(self._collective_timeout)
        return self._work([], [], self._catching_up())

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    @profiled("all_gather", 1)
    @collective
    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        calls, pairs = self._calls(opts), _pairs(inputs, outputs)
        return self._work([calls.allgather(part, whole) for part, whole in pairs], outputs)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    @profiled("reduce_scatter", 1)
    @collective
    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        op, sources = _reduction(opts, inputs)
        calls, pairs = self._calls(opts), _pairs(sources, outputs)
        requests = [calls.reduce_scatter(whole, part, op=op) for whole, part in pairs]
        return self._work(requests, outputs)

    @profiled("gather", 1)
    @collective
    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self._work([self._calls(opts).gather(input, output, root=_root(opts))], [output])

    @profiled("all_to_all", 1)
    @collective
    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_rows: list[int],
        input_rows: list[int],
        opts: Any = None,
    ) -> Work:
        counts, out_counts = self._counts(input, input_rows), self._counts(output, output_rows)
        request = self._calls(opts).alltoall(input, output, counts=counts, out_counts=out_counts)
        return self._work([request], [output])

    def _counts(self, tensor: Tensor, rows: list[int]) -> list[int]:
        """Equal parts are spelt out too, since another rank's may not be equal."""
        size = self.group.size
        if not rows and len(tensor) % size != 0:
            raise convoy.ArgumentError(f"{len(tensor)} rows do not split among {size} ranks")
        return [
            count * math.prod(tensor.shape[1:]) for count in rows or [len(tensor) // size] * size
        ]

    # ---- Collectives on a list with a tensor for each rank, which travels packed ----

    def _parts(self, lists: list[Tensors], like: Tensor | None = None) -> Tensors:
        parts: Tensors = _only(lists)
        if len(parts) != self.group.size:
            raise convoy.ArgumentError(
                f"the list has {len(parts)} tensors, but the group has {self.group.size} ranks"
            )
        if any(part.dtype != parts[0].dtype for part in parts):
            raise convoy.ArgumentError("the tensors of the list differ in dtype")
        if like is not None and set(_sizes(parts)) != {like.numel()}:
            raise convoy.ArgumentError(f"each tensor of the list must have {like.numel()} elements")
        return parts

    @profiled("all_gather", 1)
    @collective
    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        parts = self._parts([outputs] if isinstance(inputs, Tensor) else outputs)
        whole, unpack = _room_for(parts)
        request = self._calls(opts).allgather(_only(inputs), whole, counts=_sizes(parts))
        return self._work([request], parts, unpack)

    @profiled("all_gather", 1)
    @collective
    def allgather_coalesced(
        self, outputs: list[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work:
        parts = [part for of_rank in outputs for part in of_rank]
        if _sizes(parts) != _sizes(inputs) * self.group.size:
            raise convoy.ArgumentError("each rank's outputs must have the sizes of the inputs")
        whole, unpack = _room_for(parts)
        return self._work([self._calls(opts).allgather(_pack(inputs), whole)], parts, unpack)

    @profiled("reduce_scatter", 1)
    @collective
    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = None) -> Work:
        parts = self._parts(inputs)
        op, (whole,) = _reduction(opts, [_pack(parts)])
        request = self._calls(opts).reduce_scatter(
            whole, _only(outputs), counts=_sizes(parts), op=op
        )
        return self._work([request], outputs)

    @profiled("gather", 1)
    @collective
    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        tensor, root = _only(inputs), _root(opts)
        if root != self.group.rank:
            return self._work([self._calls(opts).gather(tensor, None, root=root)], [])
        parts = self._parts(outputs, tensor)
        whole, unpack = _room_for(parts)
        return self._work([self._calls(opts).gather(tensor, whole, root=root)], parts, unpack)

    @profiled("scatter", 1)
    @collective
    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = None) -> Work:
        tensor, root = _only(outputs), _root(opts)
        whole = _pack(self._parts(inputs, tensor)) if root == self.group.rank else None
        return self._work([self._calls(opts).scatter(whole, tensor, root=root)], outputs)

    @profiled("all_to_all", 1)
    @collective
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        whole, unpack = _room_for(self._parts([outputs]))
        request = self._calls(opts).alltoall(
            _pack(self._parts([inputs])), whole, counts=_sizes(inputs), out_counts=_sizes(outputs)
        )
        return self._work([request], outputs, unpack)

    # ---- Point to point; PyTorch's tags are 32 bits with a sign ----

    @profiled("send")
    def send(self, tensors: Tensors, to: int, tag: int) -> Work:
        request = self.group.start.send(_only(tensors), to, tag=tag % 2**32)
        return self._work([request], tensors, patience=self._timeout)

    def _receive(self, tensors: Tensors, source: int | None, tag: int) -> Work:
        request = self.group.start.recv_into(_only(tensors), source, tag=tag % 2**32)
        return self._work([request], tensors, patience=self._timeout)

    @profiled("recv")
    def recv(self, tensors: Tensors, source: int, tag: int) -> Work:
        return self._receive(tensors, source, tag)

    @profiled("recvAnySource")
    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self._receive(tensors, None, tag)


_open: list[Backend] = []
os.register_at_fork(after_in_child=_open.clear)


@atexit.register
def _shut_down_all() -> None:
    """A thread that is inside PyTorch when the interpreter ends aborts the process."""
    with contextlib.ExitStack() as shutdowns:
        for backend in _open:
            shutdowns.callback(backend.shutdown)
