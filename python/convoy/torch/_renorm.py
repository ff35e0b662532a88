"""Embeddings with ``max_norm``, whose forward pass shrinks the rows that it looks up."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from convoy.torch._channel import Channel


class Renormer:
    """Every member shrinks the rows of the whole batch before it looks up its own, since a layer
    that is tied to the table reads them all. ``ask`` leads to ``renorm`` on every member, and
    ``keep`` is told of a table's rows before they change."""

    def __init__(
        self, channel: Channel, ask: Callable[[int], None], keep: Callable[[Tensor, Tensor], None]
    ) -> None:
        self._channel = channel
        self._ask = ask
        self._keep = keep
        self._hooks: list[RemovableHandle] = []
        self._embeddings: list[nn.Embedding | nn.EmbeddingBag] = []

    def begin(self, modules: Iterable[nn.Module]) -> None:
        self._embeddings = [
            module
            for module in modules
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None
        ]

        # A function, so that a deep copy of the model does not copy this object too.
        def hook(module: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
            if self._hooks and module in self._embeddings:
                self._look_up(module, arguments[0] if arguments else named["input"])

        self._hooks = [
            embedding.register_forward_pre_hook(torch.compiler.disable(hook), with_kwargs=True)
            for embedding in self._embeddings
        ]

    def end(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._hooks = []

    def _look_up(self, embedding: Any, indices: Tensor) -> None:
        self._rows = indices.reshape(-1).long().unique()
        self._keep(embedding.weight, self._rows)  # which it shrinks also after a fault
        self._ask(self._embeddings.index(embedding))

    def renorm(self, index: int, is_asking: bool) -> None:
        embedding = self._embeddings[index]
        table, limit = embedding.weight.data, embedding.max_norm
        assert limit is not None
        wanted = table.new_zeros(len(table), dtype=torch.bool)
        if is_asking:
            wanted[self._rows] = True
        self._channel.group.allreduce(wanted, op="or")
        rows = wanted.nonzero().view(-1)
        self._keep(embedding.weight, rows)
        # Rounding can leave a row just too long, and the module would then shrink it once more on
        # some members alone.
        before = None
        while before is None or not table[rows].allclose(before, 0, 0, equal_nan=True):
            before = table[rows]
            torch.embedding_renorm_(table, rows, limit, embedding.norm_type)
