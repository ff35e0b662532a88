"""Averages the gradients once, in buckets that start as the backward pass fills them."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

import convoy

_NONE, _DENSE = 0, 255  # kinds of gradient; between them, a sparse one's number of sparse axes


class Marks:
    """Tells whose gradients have since been replaced or written to."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.parameters = parameters
        self.gradients = [parameter.grad for parameter in parameters]
        self._versions = [0 if g is None else g._version for g in self.gradients]

    def changed(self) -> list[Tensor]:
        marked = zip(self.parameters, self.gradients, self._versions, strict=True)
        return [
            parameter
            for parameter, gradient, version in marked
            if parameter.grad is not gradient
            or (gradient is not None and gradient._version != version)
        ]


class _Bucket:
    """Parameters of one dtype and device. Each one's place has the parameter's order in memory."""

    def __init__(self) -> None:
        self.parameters: list[Tensor] = []
        self.places: list[tuple[torch.Size, tuple[int, ...], int]] = []
        self.length = 0

    def add(self, parameter: Tensor) -> None:
        strides = torch.empty_like(parameter, device="meta").stride()
        self.parameters.append(parameter)
        self.places.append((parameter.shape, strides, self.length))
        self.length += parameter.numel()


class Layout:
    """The last parameters come first, as their gradients usually do."""

    def __init__(self, parameters: Sequence[Tensor], chosen: Sequence[int], size: int) -> None:
        self.buckets: list[_Bucket] = []
        filling: dict[tuple[torch.dtype, torch.device], _Bucket] = {}
        for parameter in (parameters[index] for index in reversed(chosen)):
            kind = (parameter.dtype, parameter.device)
            if kind not in filling:
                filling[kind] = _Bucket()
            filling[kind].add(parameter)
            if filling[kind].length * parameter.element_size() >= size:
                self.buckets.append(filling.pop(kind))
        self.buckets += filling.values()
        self.parameters = [p for bucket in self.buckets for p in bucket.parameters]
        described = [(bucket.parameters[0].dtype, bucket.places) for bucket in self.buckets]
        self.digest = zlib.crc32(repr((chosen, described)).encode())


class _Flight(NamedTuple):
    flat: Tensor
    parts: list[Tensor]
    marks: Marks
    request: convoy.Request[None]


class Reduction:
    """Gives each parameter the mean, or the sum, of each member's ``factor`` times its gradient.

    Gradients are copied, since autograd may still read them, and stay as they are until ``finish``.
    The copies then become the gradients, so each reduction has memory of its own. All members
    start the buckets in one order, whatever order their backward passes take.
    """

    def __init__(
        self, group: convoy.Group, layout: Layout, factor: float, op: convoy.Op = "avg"
    ) -> None:
        self._group = group
        self._layout = layout
        self._factor = float(factor)
        self._op: convoy.Op = op
        self._flights: list[_Flight] = []
        self._arrived = 0  # of the next bucket's parameters, from its first on

    def advance(self, ready: dict[int, torch.cuda.Stream | None]) -> int:
        """``ready`` has, by the id of its parameter, the stream that wrote each gradient. Returns
        the bytes of the buckets that it started."""
        started = 0
        for bucket in self._layout.buckets[len(self._flights) :]:
            while self._arrived < len(bucket.parameters):
                if id(bucket.parameters[self._arrived]) not in ready:
                    return started
                self._arrived += 1
            for stream in {ready[id(parameter)] for parameter in bucket.parameters}:
                if stream is not None:
                    torch.cuda.current_stream(stream.device).wait_stream(stream)
            self._flights.append(self._start(bucket))
            self._arrived = 0
            started += self._flights[-1].flat.nbytes
        return started

    def _start(self, bucket: _Bucket) -> _Flight:
        flat = bucket.parameters[0].new_empty(bucket.length)
        # Unlike a view, `data` counts its own versions.
        parts = [flat.as_strided(*place).data for place in bucket.places]
        marks = Marks(bucket.parameters)
        dense = [g for g in marks.gradients if g is not None and not g.is_sparse]
        with torch.no_grad():
            if self._factor == 1 and len(dense) == len(parts):
                torch._foreach_copy_(parts, dense)
            else:
                self._scale_into(parts, marks.gradients)
        return _Flight(flat, parts, marks, self._group.start.allreduce(flat, op=self._op))

    def _scale_into(self, parts: list[Tensor], gradients: list[Tensor | None]) -> None:
        for part, gradient in zip(parts, gradients, strict=True):
            if gradient is None or not self._factor:  # the mean of no samples may be NaN
                part.zero_()
            elif gradient.is_sparse:
                part.zero_().add_(gradient, alpha=self._factor)
            else:
                torch.mul(gradient, self._factor, out=part)

    def finish(self) -> None:
        """A parameter that no member used is left without a gradient."""
        buckets, parameters, flights = self._layout.buckets, self._layout.parameters, self._flights
        # A parameter that several reentrant checkpoints use gets its gradient in instalments.
        stale = [bool(flight.marks.changed()) for flight in flights]
        stale += [False] * (len(buckets) - len(flights))
        flights += map(self._start, buckets[len(flights) :])
        flags = numpy.array([*map(self._kind, parameters), *stale, 0], numpy.uint8)
        self._group.allreduce(flags, op="max")
        agreed = flags.tolist()
        for index, bucket in enumerate(buckets):
            if agreed[len(parameters) + index]:
                flights[index].request.wait()
                flights[index] = self._start(bucket)
        for flight in flights:
            flight.request.wait()
            if flight.flat.is_cuda:
                flight.flat.record_stream(torch.cuda.current_stream(flight.flat.device))
        parts = [part for flight in flights for part in flight.parts]
        for parameter, part, kind in zip(parameters, parts, agreed, strict=False):
            if kind == _DENSE:
                parameter.grad = part
            else:
                parameter.grad = None if kind == _NONE else self._sparse(parameter, part, kind)

    def _kind(self, parameter: Tensor) -> int:
        gradient = parameter.grad
        if gradient is None or not self._factor:
            return _NONE
        return gradient.sparse_dim() if gradient.is_sparse else _DENSE

    def _sparse(self, parameter: Tensor, mean: Tensor, axes: int) -> Tensor:
        """Optimizers tell an entry that is zero from one that is absent."""
        present = mean.new_zeros(mean.shape[:axes], dtype=torch.bool)
        if parameter.grad is not None and self._factor:
            present[tuple(parameter.grad.coalesce().indices())] = True
        self._group.allreduce(present, op="or")
        return torch.sparse_coo_tensor(
            present.nonzero().T,
            mean[present],
            mean.shape,
            device=mean.device,
            is_coalesced=True,
            check_invariants=False,
        )
