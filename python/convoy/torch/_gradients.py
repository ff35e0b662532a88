"""Averages gradients in buckets, each as soon as the backward pass has filled it."""

import threading
from collections.abc import Iterable

import torch
from torch import Tensor

import convoy


def _make_buckets(parameters: list[Tensor], bucket_size: int) -> list[list[Tensor]]:
    """The last parameters come first, as their gradients usually do."""
    buckets: list[list[Tensor]] = []
    size = bucket_size
    for parameter in reversed(parameters):
        if size >= bucket_size:
            buckets.append([])
            size = 0
        buckets[-1].append(parameter)
        size += parameter.nbytes
    return buckets


class Averager:
    """Gradients are reduced where they lie, so none is copied.

    All members start the buckets in one order, whatever order their backward passes take.
    """

    def __init__(self, group: convoy.Group, parameters: Iterable[Tensor], bucket_size: int) -> None:
        self._group = group
        self._parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self._buckets = _make_buckets(self._parameters, bucket_size)
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(self._take)
            for parameter in self._parameters
        ]
        self._lock = threading.Lock()  # autograd has a thread for each device
        self._ready: set[Tensor] = set()
        self._started = 0  # buckets
        self._requests: list[convoy.Request[None]] = []
        self.listening = False

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def begin(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None
        self._started = 0
        self.listening = True

    def _take(self, parameter: Tensor) -> None:
        with self._lock:
            if parameter in self._ready:
                raise convoy.ArgumentError(
                    "a gradient changed after its averaging was due; run every backward pass of a "
                    "step but the last under no_sync()"
                )
            if not self.listening:
                return
            self._ready.add(parameter)
            while self._started < len(self._buckets) and self._ready.issuperset(
                self._buckets[self._started]
            ):
                self._start_bucket()

    def _start_bucket(self) -> None:
        gradients = []
        for parameter in self._buckets[self._started]:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
        self._started += 1
        self._requests.append(self._group.start.allreduce_list(gradients, op="avg"))

    def finish(self) -> None:
        """Waits for the averages. A parameter that no member used is left without a gradient."""
        used = torch.tensor([p.grad is not None for p in self._parameters], device="cpu")
        while self._started < len(self._buckets):
            self._start_bucket()
        self._group.allreduce(used, op="or")
        for request in self._requests:
            request.wait()
        for parameter, is_used in zip(self._parameters, used.tolist(), strict=True):
            if not is_used:
                parameter.grad = None

    def end(self) -> None:
        self.listening = False
        self._ready.clear()
        self._requests.clear()
