"""Steps the optimizers, the scaler and the schedulers once a step, whether or not the loop does."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler, OptState
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

import convoy
from convoy.torch._buckets import Marks


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for entry in optimizer.param_groups for parameter in entry["params"]]


def _gradients_of(optimizer: Optimizer) -> list[Tensor]:
    return [p.grad for p in parameters_of(optimizer) if p.grad is not None]


def _count_of(scheduler: Any) -> int:
    """Of its steps. A chain of schedulers keeps none of its own."""
    if not hasattr(scheduler, "last_epoch") and hasattr(scheduler, "_schedulers"):
        return _count_of(scheduler._schedulers[0])
    return getattr(scheduler, "last_epoch", 0)


def _trace_of(scheduler: Any) -> object:
    """Each step replaces it, also one by a fraction of an epoch, which leaves the count."""
    return getattr(scheduler, "_last_lr", None)


class Updater:
    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        schedulers: Sequence[LRScheduler],
        scaler: GradScaler | None,
    ) -> None:
        self.optimizers = optimizers
        self.schedulers = schedulers
        self.scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self._by_loop: list[bool | None] = [None] * len(optimizers)  # who steps each, once known
        self._scheduled_by_loop: list[bool | None] = [None] * len(schedulers)
        self.begin()

    def state_dict(self) -> list[list[bool | None]]:
        return [list(self._by_loop), list(self._scheduled_by_loop)]

    def load_state_dict(self, state: list[list[bool | None]]) -> None:
        self._by_loop, self._scheduled_by_loop = map(list, state)

    def left_to_the_loop(self) -> list[Optimizer]:
        return [o for o, by_loop in zip(self.optimizers, self._by_loop, strict=True) if by_loop]

    def begin(self) -> None:
        """From here on, what the loop steps is noticed."""
        self.stepped: set[Optimizer] = set()
        self._spent = Marks(())  # the gradients that a commit has used
        self._sums: dict[int, Tensor] = {}
        self._counts = [_count_of(scheduler) for scheduler in self.schedulers]
        self._traces = [_trace_of(scheduler) for scheduler in self.schedulers]
        self._records = self._scaler_records()

    def _has_stepped(self, index: int) -> bool:
        count, trace = _count_of(self.schedulers[index]), _trace_of(self.schedulers[index])
        return count != self._counts[index] or trace is not self._traces[index]

    def _scaler_records(self) -> dict[int, dict[str, Any]] | None:
        """What the scaler has done for each optimizer. Its ``update`` replaces the dict."""
        return self.scaler._per_optimizer_states if self.scaler else None

    def unscalings(self) -> list[object]:
        return list((self._scaler_records() or {}).values())

    def plan(self, has_computed: bool, has_loss: bool) -> list[Optimizer]:
        """Returns the optimizers that are left to step. Raises where the loop's meaning is unclear,
        so it comes before the vote."""
        plateaus = [s for s in self.schedulers if isinstance(s, ReduceLROnPlateau)]
        if has_loss and not plateaus:
            raise convoy.ArgumentError("argument `metric` needs a ReduceLROnPlateau in `scheduler`")
        for index, by_loop in enumerate(self._scheduled_by_loop):
            if by_loop is False and self._has_stepped(index):
                raise convoy.ArgumentError(
                    "the loop steps a scheduler in some steps only, and commit() has stepped it in "
                    "the others; pass it in `extras` to step it yourself"
                )
        if self._scaler_records() is not self._records:
            return []
        scaled = {
            key for key, done in (self._records or {}).items() if done["stage"] is OptState.STEPPED
        }
        due = []
        for optimizer, by_loop in zip(self.optimizers, self._by_loop, strict=True):
            stepped = optimizer in self.stepped or id(optimizer) in scaled
            if by_loop is not None and by_loop != stepped and (stepped or _gradients_of(optimizer)):
                raise convoy.ArgumentError(
                    "the loop calls optimizer.step() in some steps only. Leave it to commit(), and "
                    "accumulate within one step; if a GradScaler skips it, pass that as `scaler`"
                )
            if not (stepped or by_loop):
                due.append(optimizer)
        if has_computed and len(due) == len(self.optimizers) == self._by_loop.count(None):
            self._check_first_gradients()
        return due

    def _check_first_gradients(self) -> None:
        """A leftover of a loop that stepped its own optimizer shows at once."""
        gradients = [g for optimizer in self.optimizers for g in _gradients_of(optimizer)]
        trained = any(p.requires_grad for o in self.optimizers for p in parameters_of(o))
        if trained and all(gradient._version and not gradient.any() for gradient in gradients):
            raise convoy.ArgumentError(
                "the gradients were cleared before commit(), which steps the optimizer; remove "
                "zero_grad(), since each step begins without gradients"
            )
        if not self.scaler and not all(g.is_sparse or g.isfinite().all() for g in gradients):
            raise convoy.ArgumentError(
                "the first gradients are not finite; if the loop has a GradScaler, pass it as "
                "`scaler`"
            )

    def apply(self, due: Sequence[Optimizer], metric: float | None) -> None:
        is_first = self._by_loop.count(None) == len(self.optimizers)
        for index, optimizer in enumerate(self.optimizers):
            if optimizer not in due:
                if optimizer in self.stepped:
                    self._by_loop[index] = True
                continue
            if gradients := _gradients_of(optimizer):
                self._by_loop[index] = False
            if not self.scaler:
                optimizer.step()
            elif gradients:
                self.scaler.scale(gradients[0].new_zeros((), layout=torch.strided))  # creates it
                self.scaler.step(optimizer)
        if self.scaler and self._scaler_records():
            self.scaler.update()
        stepped = [self._has_stepped(index) for index in range(len(self.schedulers))]
        for index, scheduler in enumerate(self.schedulers):
            if isinstance(scheduler, ReduceLROnPlateau):
                if metric is not None and not stepped[index]:
                    scheduler.step(metric)
                continue
            self._scheduled_by_loop[index] = self._scheduled_by_loop[index] or stepped[index]
            if not self._scheduled_by_loop[index]:
                scheduler.step()
        self.begin()
        self._spent = Marks([p for optimizer in due for p in parameters_of(optimizer)])
        if is_first and not self.scaler:  # one that the loop keeps to itself leaves no other trace
            spent = self._spent.parameters
            self._sums = {id(p): p.grad.abs().sum() for p in spent if p.grad is not None}

    def has_only_spent_gradients(self, optimizer: Optimizer) -> bool:
        """Whether a step after the commit would only repeat the commit's."""
        spent = set(map(id, self._spent.parameters)) - set(map(id, self._spent.changed()))
        for parameter in parameters_of(optimizer):
            if (gradient := parameter.grad) is None:
                continue
            total = self._sums.get(id(parameter))
            is_scaled = total is not None and total != gradient.abs().sum()
            if (is_scaled or id(parameter) not in spent) and gradient.any():
                return False
        return self.scaler is not None or not hasattr(optimizer, "grad_scale")

    def refuse_second_steps(self) -> None:
        """Looks at what the loop has done since the commit."""
        if self._scaler_records() is not self._records:
            raise convoy.ArgumentError(
                "commit() has updated the scaler; remove scaler.step() and scaler.update()"
            )
        for scheduler, count in zip(self.schedulers, self._counts, strict=True):
            if _count_of(scheduler) == count + 1 and not isinstance(scheduler, ReduceLROnPlateau):
                raise convoy.ArgumentError(
                    "commit() steps the scheduler, and the loop stepped it again; remove that "
                    "call, or pass the scheduler in `extras` to step it yourself"
                )
