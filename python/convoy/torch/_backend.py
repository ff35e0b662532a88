"""torch.distributed's operations on a Convoy group.

This subclasses ProcessGroup, not Backend. Only that is possible before PyTorch 2.14, and calls from
Python then arrive without a trip through the dispatcher. PyTorch chose the methods' names and
arguments; where it has renamed one, both names are here.
"""

# The base class has overloads that torch.distributed never calls, and other names for arguments.
# mypy: disable-error-code="override, assignment"

import math
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import convoy
from convoy._refusal import collective
from convoy.torch._work import Tensors, Waiters, Work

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


def _op(options: Any) -> convoy.Op:
    """Callers pass options, a bare op, or nothing."""
    if options is None:
        return "sum"
    op = getattr(options, "reduceOp", options)
    kind = getattr(op, "op", op)
    name = _OPS.get(kind.value)
    if name is None:
        raise convoy.UnsupportedError(f"Convoy has no {kind}")
    return name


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
        if whole.is_cuda:  # this may not be the stream, or even the thread, that reads them
            torch.cuda.current_stream(whole.device).synchronize()

    return whole, unpack


class ProcessGroup(dist.ProcessGroup):
    supports_coalescing = False
    supports_splitting = False

    def __init__(self, group: convoy.Group, timeout: timedelta, owns_member: bool) -> None:
        super().__init__(group.rank, group.size)  # type: ignore[call-arg]
        self.group = group
        self._handle = group._handle
        self._timeout = timeout.total_seconds()
        self._owns_member = owns_member
        self._name = self._description = ""
        self._waiters = Waiters()
        self._ended = Work((), [], self._waiters)
        self._batch: list[Work] | None = None
        for device in ("cpu", "cuda"):
            self._register_backend(torch.device(device), self.BackendType.CUSTOM, None)

    # ---- What PyTorch would ask of a backend ----

    def getBackendName(self) -> str:
        return "convoy"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _get_backend(self, device: torch.device) -> Any:
        return self

    def shutdown(self) -> None:
        try:
            if self._owns_member:
                self.group.member.leave()
            else:
                self.group.free()
        finally:
            self._waiters.join()

    abort = shutdown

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
        started = [request for request in requests if request]
        if not started and not finish:
            return self._ended
        work = Work(started, outputs, self._waiters, finish, patience)
        if not started:
            work.wait()
        elif self._batch is not None:
            self._batch.append(work)
        return work

    def _start_coalescing(self, device: torch.device) -> None:
        self._batch = []

    def _end_coalescing(self, device: torch.device) -> Work:
        works, self._batch = self._batch or [], None
        requests = [request for work in works for request in work.requests]
        return self._work(requests, [], lambda: [work.wait() for work in works], self._timeout)

    # ---- Collectives on whole tensors ----

    @collective
    def allreduce(self, tensors: Any, opts: Any = None) -> Work:
        tensor = _only(tensors)
        return self._work([self._calls(opts).allreduce(tensor, op=_op(opts))], [tensor])

    @collective
    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        return self._work([self._calls(opts).allreduce_list(tensors, op=_op(opts))], tensors)

    @collective
    def reduce(self, tensors: Any, opts: Any = None) -> Work:
        tensor = _only(tensors)
        op = _op(getattr(opts, "reduceOp", None))
        return self._work([self._calls(opts).reduce(tensor, root=_root(opts), op=op)], [tensor])

    @collective
    def broadcast(self, tensors: Any, opts: Any = None) -> Work:
        tensor = _only(tensors)
        return self._work([self._calls(opts).broadcast(tensor, root=_root(opts))], [tensor])

    @collective
    def barrier(self, opts: Any = None) -> Work:
        timeout = getattr(opts, "timeout", timedelta()).total_seconds()
        if timeout > 0:
            return self._work([self.group.start.barrier()], [], patience=timeout)
        return self._work([self._calls(opts).barrier()], [])

    @collective
    def monitored_barrier(self, timeout: timedelta, wait_all_ranks: bool = False) -> None:
        self._work([self.group.start.barrier()], [], patience=timeout.total_seconds()).wait()

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    @collective
    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        calls, pairs = self._calls(opts), _pairs(inputs, outputs)
        return self._work([calls.allgather(part, whole) for part, whole in pairs], outputs)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    @collective
    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        calls, op, pairs = self._calls(opts), _op(opts), _pairs(inputs, outputs)
        requests = [calls.reduce_scatter(whole, part, op=op) for whole, part in pairs]
        return self._work(requests, outputs)

    @collective
    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self._work([self._calls(opts).gather(input, output, root=_root(opts))], [output])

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

    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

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

    @collective
    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        parts = self._parts([outputs] if isinstance(inputs, Tensor) else outputs)
        whole, unpack = _room_for(parts)
        request = self._calls(opts).allgather(_only(inputs), whole, counts=_sizes(parts))
        return self._work([request], parts, unpack)

    @collective
    def allgather_coalesced(
        self, outputs: list[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work:
        parts = [part for of_rank in outputs for part in of_rank]
        if _sizes(parts) != _sizes(inputs) * self.group.size:
            raise convoy.ArgumentError("each rank's outputs must have the sizes of the inputs")
        whole, unpack = _room_for(parts)
        return self._work([self._calls(opts).allgather(_pack(inputs), whole)], parts, unpack)

    @collective
    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = None) -> Work:
        parts = self._parts(inputs)
        request = self._calls(opts).reduce_scatter(
            _pack(parts), _only(outputs), counts=_sizes(parts), op=_op(opts)
        )
        return self._work([request], outputs)

    @collective
    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        tensor, root = _only(inputs), _root(opts)
        if root != self.group.rank:
            return self._work([self._calls(opts).gather(tensor, None, root=root)], [])
        parts = self._parts(outputs, tensor)
        whole, unpack = _room_for(parts)
        return self._work([self._calls(opts).gather(tensor, whole, root=root)], parts, unpack)

    @collective
    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = None) -> Work:
        tensor, root = _only(outputs), _root(opts)
        whole = _pack(self._parts(inputs, tensor)) if root == self.group.rank else None
        return self._work([self._calls(opts).scatter(whole, tensor, root=root)], outputs)

    @collective
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        whole, unpack = _room_for(self._parts([outputs]))
        request = self._calls(opts).alltoall(
            _pack(self._parts([inputs])), whole, counts=_sizes(inputs), out_counts=_sizes(outputs)
        )
        return self._work([request], outputs, unpack)

    # ---- Point to point; PyTorch's tags are 32 bits with a sign ----

    def send(self, tensors: Tensors, to: int, tag: int) -> Work:
        request = self.group.start.send(_only(tensors), to, tag=tag % 2**32)
        return self._work([request], tensors, patience=self._timeout)

    def recv(self, tensors: Tensors, source: int | None, tag: int) -> Work:
        request = self.group.start.recv_into(_only(tensors), source, tag=tag % 2**32)
        return self._work([request], tensors, patience=self._timeout)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self.recv(tensors, None, tag)

    recvAnysource = recv_anysource
