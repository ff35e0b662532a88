"""One attempt at a step, from its beginning to its verdict."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

import convoy
from convoy.torch._batches import Share
from convoy.torch._channel import Channel
from convoy.torch._gradients import Averager, Note, Want, mean_loss, weights_of
from convoy.torch._renorm import Renormer
from convoy.torch._replica import CHECKSUM_PERIOD, Replica, checksum
from convoy.torch._state import Stateful
from convoy.torch._update import Updater, parameters_of

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def refuse_strangers(optimizers: Sequence[Optimizer], parameters: Sequence[torch.Tensor]) -> None:
    known = set(map(id, parameters))
    if not all(known.issuperset(map(id, parameters_of(each))) for each in optimizers):
        raise convoy.ArgumentError(
            "argument `optimizer` has parameters that `model` lacks; pass an nn.ModuleList of all "
            "that is trained"
        )


class Stepper:
    """``begin`` is followed by ``prepare`` and ``apply``, or at any point by ``undo``."""

    def __init__(
        self,
        channel: Channel,
        model: nn.Module,
        updater: Updater,
        others: Sequence[Stateful],
        bucket_size: int,
        checks_drift: bool,
    ) -> None:
        self._channel = channel
        self._model = model
        self._updater = updater
        self._others = others
        self._checks_drift = checks_drift
        self._renormer = Renormer(channel, self._ask_for_renorm, self._keep_rows)
        self.averager = Averager(channel, bucket_size, self._renormer.renorm, updater.unscalings)
        self._hooks: list[RemovableHandle] = []
        self._is_applying = False
        self.replica: Replica | None = None  # while the step is open

    def begin(self, step: int, share: Share) -> None:
        replica = Replica(self._model, self._updater.optimizers, self._others)
        refuse_strangers(self._updater.optimizers, replica.parameters)
        for optimizer in self._updater.left_to_the_loop():
            replica.keep_weights(optimizer)
        self._sums = replica.sum_bits(step) if self._checks_drift else []
        self._position = zlib.crc32(repr((step, share.digest)).encode())
        self._hooks = self._hooks or [
            optimizer.register_step_pre_hook(self._before_optimizer)
            for optimizer in self._updater.optimizers
        ]
        self._updater.begin()
        self._renormer.begin(replica.modules)
        self.averager.begin(replica.parameters, share.samples)
        self.replica = replica

    def remove_hooks(self) -> None:
        self.averager.remove_hooks()
        while self._hooks:
            self._hooks.pop().remove()

    def _ask_for_renorm(self, embedding: int) -> None:
        self.averager.ask_for_renorm(embedding)

    def _keep_rows(self, table: torch.Tensor, rows: torch.Tensor) -> None:
        assert self.replica
        self.replica.keep_rows(table, rows)

    def _before_optimizer(
        self, optimizer: Optimizer, arguments: tuple[Any, ...], named: dict[str, Any]
    ) -> Arguments | None:
        """The loop's own call takes effect at once, as what follows may depend on it."""
        if self._is_applying:
            return None
        closure = arguments[1] if len(arguments) > 1 else named.get("closure")
        if not self.replica:
            if closure or not self._updater.has_only_spent_gradients(optimizer):
                raise convoy.ArgumentError(
                    "commit() has stepped the optimizer, with other gradients than this call would "
                    "use; move the call before commit(), with any clipping, and pass a GradScaler "
                    "as `scaler`"
                )
            optimizer.zero_grad()  # the commit has stepped, so this call must do nothing
            return None
        if torch._C._current_graph_task_id() >= 0:
            raise convoy.UnsupportedError(
                "gradients are averaged only when the backward pass ends; do not step an optimizer "
                "inside it"
            )
        self.replica.keep(optimizer)
        self._updater.stepped.add(optimizer)
        self.averager.settle(Note(Want.STEP))
        if closure:
            return arguments[:1], {**named, "closure": lambda: self._evaluate(closure)}
        return None

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        """An optimizer such as L-BFGS decides by the loss, so it gets the whole batch's."""
        loss = closure()
        notes = self.averager.settle(Note(Want.STEP, loss=0 if loss is None else number(loss)))
        if loss is None or notes is None:
            return loss
        mean = mean_loss(notes)
        return torch.full_like(loss, mean) if isinstance(loss, torch.Tensor) else mean

    def prepare(self, metric: float | None) -> bool:
        """Does all that can fail before the vote, and returns the vote."""
        assert self.replica
        mine = Note(Want.COMMIT, metric is not None, metric or 0, checksum(self._sums))
        buffers = self.replica.gather_buffers()
        notes = self.averager.settle(mine._replace(position=self._position, buffers=buffers))
        if notes is None:
            return False
        with self._channel.tolerating_faults():
            _compare(notes)
            self._due = self._updater.plan(self.averager.has_computed, metric is not None)
            self._metric = None if metric is None else mean_loss(notes)
            root = next(rank for rank, weight in enumerate(weights_of(notes)) if weight)
            self.replica.align_buffers(self._channel.group, root)
        return self._channel.is_open

    def apply(self) -> None:
        self._end()
        self._is_applying = True
        try:
            self._updater.apply(self._due, self._metric)
        finally:
            self._is_applying = False

    def undo(self) -> str | None:
        """Returns the name of a parameter that the loop has written to, and that stays so."""
        assert self.replica
        changed = self.replica.find_changed_weight()
        self.replica.undo()
        self._end()
        self._updater.begin()
        return next((name for name, p in self._model.named_parameters() if p is changed), None)

    def _end(self) -> None:
        self.replica = None
        self.averager.end()
        self._renormer.end()


def number(value: float | torch.Tensor) -> float:
    return float(value.detach() if isinstance(value, torch.Tensor) else value)


def _compare(notes: Sequence[Note]) -> None:
    for rank, note in enumerate(notes):
        if note.position != notes[0].position:
            raise convoy.MismatchError(
                f"ranks 0 and {rank} are at different steps or batches; give all members the same "
                "data set, sampler and seed, and set `step` only before the first loop"
            )
        if note.subject != notes[0].subject:
            raise convoy.MismatchError(f"only one of ranks 0 and {rank} gave commit() a `metric`")
        if note.buffers != notes[0].buffers:
            raise convoy.MismatchError(
                f"the buffers of ranks 0 and {rank} differ in size; keep what depends on a "
                "member's own samples, such as a cache, in a plain attribute"
            )
        if note.checksum != notes[0].checksum:
            raise convoy.MismatchError(
                f"the weights of ranks 0 and {rank} have drifted apart in the last "
                f"{CHECKSUM_PERIOD} steps. What changes weights, averaged gradients or an "
                "optimizer must be the same on all members: it cannot depend on a member's own "
                "samples, loss or random numbers"
            )
