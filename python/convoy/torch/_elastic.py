"""Data-parallel training that survives losses and admits newcomers."""

import contextlib
import enum
import math
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy
import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import Dataset

import convoy
from convoy.torch._batches import Share, open_epoch
from convoy.torch._channel import Channel
from convoy.torch._replica import Replica, load_unsaved_buffers, unsaved_buffers
from convoy.torch._state import Stateful, fetch_state
from convoy.torch._step import Stepper, number, refuse_strangers
from convoy.torch._update import Updater

T = TypeVar("T")

_MOST_FAILURES = 10  # of one step
_MOST_VOTES = 3000  # against one step, with those of a loop that only waits for something
_PAUSE = 0.05  # seconds between looks for newcomers


class _Setback(enum.IntEnum):
    """Why a step did not commit, as a member sees it. The greatest is the cause."""

    NONE = 0
    FAULT = 1  # which is also how others see a vote of no
    IDLE_VOTE = 2  # before any backward pass
    VOTE = 3


def _listed(given: T | Iterable[T] | None) -> list[T]:
    if isinstance(given, Iterable):
        return list(given)
    return [] if given is None else [given]


class Elastic:
    """Takes the place of DistributedDataParallel, and of the calls that step the optimizer::

        elastic = Elastic(member.world, model, optimizer, scheduler)
        for inputs, targets in elastic.batches(dataset, batch_size=64, epochs=10):
            loss_function(model(inputs), targets).backward()
            elastic.commit()

    The weights are those of the same loop in one process, on the whole batches. Founders and
    newcomers run the same program. They get the state of the model, the optimizers, the schedulers,
    the scaler and whatever is in ``extras``, and ``step``, the number of steps that are done.

    Gradients travel in buckets of about ``bucket_size`` bytes during the backward pass. Training
    pauses while there are fewer than ``min_members``. A step that is voted down ``skip_after``
    times is skipped. ``check_drift`` compares the members' weights, bit for bit.
    """

    def __init__(
        self,
        group: convoy.Group,
        model: torch.nn.Module,
        optimizer: Optimizer | Iterable[Optimizer],
        scheduler: LRScheduler | Iterable[LRScheduler] | None = None,
        *,
        scaler: GradScaler | None = None,
        extras: Iterable[Stateful] = (),
        bucket_size: int = 8 << 20,
        min_members: int = 1,
        skip_after: int | None = None,
        check_drift: bool = True,
    ) -> None:
        optimizers: list[Optimizer] = _listed(optimizer)
        schedulers: list[LRScheduler] = _listed(scheduler)
        extras = list(extras)
        refuse_strangers(optimizers, list(model.parameters()))
        if any(map(torch.nn.parameter.is_lazy, model.parameters())):
            raise convoy.ArgumentError("argument `model` is lazy; run a forward pass first")
        if any(isinstance(extra, GradScaler) for extra in extras):
            raise convoy.ArgumentError("pass the GradScaler as `scaler`, not in `extras`")
        if skip_after is not None and skip_after < 1:
            raise convoy.ArgumentError(f"argument `skip_after` is {skip_after}, not 1 or more")
        if group.size > 1 and not group.sync_needed:
            raise convoy.ArgumentError(
                "argument `group` holds another state already; use a new one"
            )
        self.step = 0
        self._group = group
        self._model = model
        self._min_members = min_members
        self._skip_after = skip_after
        self._channel = Channel(group)
        self._updater = Updater(optimizers, schedulers, scaler)
        others: list[Stateful] = [*schedulers, *filter(None, [self._updater.scaler]), *extras]
        self._parts: list[Stateful] = [model, *optimizers, self._updater, *others]
        self._stepper = Stepper(
            self._channel, model, self._updater, others, bucket_size, check_drift
        )
        self._has_state = False
        self._ahead: dict[str, Any] | None = None  # a state from further on in the program
        self._epoch = 0  # how many this program has been through
        self._origin = 0  # the step at which the present epoch or call of steps() began
        self._totals: list[int] = []  # of the calls that a break has ended, and then of the last
        self._has_overshot = False  # whether `step` lay beyond the last call of batches()
        self._loop: object = None  # the one that may have a step open
        self._owes_vote = False
        self._committed: int | None = None  # `step` after the last commit, until the next step
        self._spoilt: Replica | None = None  # of a step that a loss ended, until its turn is over
        self._setback = _Setback.NONE
        self._failures = self._votes = 0  # of this step

    def steps(self, total: int) -> Iterator[int]:
        """Yields ``step`` until ``total`` steps are done or this member has retired.

        The loop's body computes gradients for the group's present rank and size, and calls
        ``commit``. A step that does not commit comes again.
        """

        def is_reached(state: dict[str, Any]) -> bool:
            return max(total, 1) > state["origin"] and total not in state["totals"][:-1]

        with self._looping():
            if self._regroup() and self._catch_up(is_reached):
                self._totals = [t for t in self._totals if self._origin < t != total] + [total]
                yield from self._run(lambda: self.step < total, lambda: Share(self.step, None))
            if self.step >= total:
                self._origin = max(self._origin, total)

    def batches(
        self,
        dataset: Dataset[Any],
        batch_size: int | None = None,
        epochs: int = 1,
        *,
        seed: int = 0,
        **options: Any,
    ) -> Iterator[Any]:
        """As ``steps``, but yields this member's share of each batch, which is also its weight.

        It runs the next epoch, or with more ``epochs``, until that many have run in all.
        ``batch_size`` is that of the whole group, so a step sees the same samples whoever takes
        part. ``options`` are the DataLoader's, but ``shuffle`` and ``drop_last`` default to true.
        """
        if 1 < epochs <= self._epoch:
            raise convoy.ArgumentError(
                f"argument `epochs` is a total, and {self._epoch} have run; leave it out to run "
                "one more"
            )
        if epochs == 1 and self._has_overshot:
            raise convoy.ArgumentError(
                "`step` was set beyond the last epoch; to resume a loop that calls batches() once "
                "an epoch, use state_dict() and load_state_dict()"
            )
        goal = self._epoch + 1 if epochs == 1 else epochs
        with self._looping():
            if self._regroup() and self._catch_up(lambda state: goal > state["epoch"]):
                while self._epoch < goal and self._group.rank >= 0:
                    yield from self._run_epoch(dataset, batch_size, seed, options)
                self._has_overshot = self.step > self._origin and self._group.rank >= 0
            elif self._ahead:
                self._epoch = goal

    def _run_epoch(
        self, dataset: Dataset[Any], batch_size: int | None, seed: int, options: dict[str, Any]
    ) -> Iterator[Any]:
        opened, epoch = self._epoch, open_epoch(dataset, batch_size, self._epoch, seed, options)

        def goes_on() -> bool:
            if self._epoch != opened:  # the loop has loaded a checkpoint
                return False
            position = self.step - self._origin
            if position < 0:
                raise convoy.ArgumentError("`step` was set back to an epoch that has ended")
            if (length := epoch.length_up_to(position + 1)) > position:
                return True
            self._origin += length
            self._epoch += 1
            return False

        def load() -> Share:
            return epoch.share(self.step - self._origin, self._group.rank, self._group.size)

        return self._run(goes_on, load)

    def weigh(self, weight: float | torch.Tensor) -> None:
        """Says what this member's loss is the mean of, such as its number of tokens. It holds for
        the step's backward passes from here on, and for those that are not yet averaged."""
        self._need_step()
        if not 0 <= (weight := number(weight)) < math.inf:
            raise convoy.ArgumentError(f"argument `weight` is {weight}, but must be 0 or more")
        self._stepper.averager.weigh(weight)

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """Backward passes in here only add to this member's gradients."""
        self._need_step()
        return self._stepper.averager.deferring()

    def commit(
        self, ok: bool = True, *, metric: float | torch.Tensor | None = None
    ) -> convoy.Verdict:
        """Ends the step. If all members vote ``ok`` and none is lost, each steps what the loop has
        not, and takes rank 0's buffers. Otherwise each undoes the step.

        A ReduceLROnPlateau is stepped if there is a ``metric``, with its mean over the members.
        """
        self._need_step()
        stepper, replica = self._stepper, self._stepper.replica
        try:
            if ok:
                ok = stepper.prepare(None if metric is None else number(metric))
                self._setback = _Setback.NONE if ok else _Setback.FAULT
            else:
                self._note_vote_of_no()
            verdict = self._vote(bool(ok))
        except BaseException:
            self._give_up()
            raise
        if verdict.committed:
            self._failures = self._votes = 0
            stepper.apply()
            self.step += 1
        elif changed := stepper.undo():
            raise convoy.ArgumentError(
                f"the loop wrote to the parameter `{changed}` in a step that did not commit; do "
                "that after commit(), and only if its verdict is true"
            )
        elif verdict.removed and replica:
            replica.prepare_to_undo_again()
            self._spoilt = replica
        self._committed = self.step
        return verdict

    def state_dict(self) -> dict[str, Any]:
        """All that a newcomer gets, for a checkpoint. It shares its tensors with their owners."""
        if self._ahead:
            return {**self._ahead, "step": self.step}
        return {
            "step": self.step,
            "epoch": self._epoch,
            "origin": self._origin,
            "totals": list(self._totals),
            "requires_grad": [parameter.requires_grad for parameter in self._model.parameters()],
            "buffers": unsaved_buffers(self._model),
            "parts": [part.state_dict() for part in self._parts],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Loads the model and ``step`` now. The program then runs from its beginning, with loops
        that yield nothing, and the rest is loaded in the loop from which the state came."""
        if len(state["parts"]) != len(self._parts):
            raise convoy.MismatchError(
                "the state is of an Elastic with other optimizers, schedulers, scaler or extras"
            )
        self._model.load_state_dict(state["parts"][0])
        load_unsaved_buffers(self._model, state["buffers"])
        self._spoilt = None
        self.step, self._ahead, self._committed = state["step"], state, None

    def _catch_up(self, is_reached: Callable[[dict[str, Any]], bool]) -> bool:
        """Loading this late undoes what the program did between the loops that it passed."""
        if self._ahead and is_reached(self._ahead):
            state, self._ahead = self._ahead, None
            self._epoch, self._origin = state["epoch"], state["origin"]
            self._totals = list(state["totals"])
            for part, value in zip(self._parts, state["parts"], strict=True):
                part.load_state_dict(value)
            load_unsaved_buffers(self._model, state["buffers"])
            flags = zip(self._model.parameters(), state["requires_grad"], strict=True)
            for parameter, required in flags:
                parameter.requires_grad_(required)
        return not self._ahead

    def _need_step(self) -> None:
        if not self._stepper.replica:
            raise convoy.ArgumentError("no step is open: call this once in each turn of steps()")

    @contextlib.contextmanager
    def _looping(self) -> Iterator[None]:
        """An exception or a break ends a loop with its step open."""
        self._give_up()
        self._spoilt = None
        self._loop = loop = object()
        try:
            yield
        finally:
            if self._loop is loop:
                self._spoilt = None
                self._give_up()
                self._stepper.remove_hooks()

    def _give_up(self) -> None:
        """Never waits. The others get the vote when this member next loops, or find it gone."""
        if self._stepper.replica:
            self._owes_vote = True
            self._note_vote_of_no()
            self._channel.close()
            self._stepper.undo()

    def _note_vote_of_no(self) -> None:
        self._setback = _Setback.VOTE if self._stepper.averager.has_computed else _Setback.IDLE_VOTE

    def _run(self, goes_on: Callable[[], bool], load: Callable[[], Share]) -> Iterator[Any]:
        while self._regroup() and self._catch_up(lambda state: True) and goes_on():
            if self._group.size < self._min_members:
                time.sleep(_PAUSE)
                self._vote(True)
                continue
            share = load()
            self._stepper.begin(self.step, share)
            self._committed = None
            yield share.batch
            if self._stepper.replica:
                raise convoy.ArgumentError("the body of the loop must call commit()")

    def _vote(self, ok: bool) -> convoy.Verdict:
        if not ok:
            self._channel.close()
        self._owes_vote = False
        verdict = self._group.commit(ok)
        if not verdict.committed or verdict.entered or verdict.removed:
            self._channel.close()
        if verdict.removed and self._setback == _Setback.FAULT:
            self._setback = _Setback.NONE
        return verdict

    def _regroup(self) -> bool:
        """Makes the group ready for a step. False once this member is out of it."""
        if self._committed == self.step:
            self._committed = None
            self._updater.refuse_second_steps()
            self._committed = self.step
        # A loop need not expect losses, so what it did after that commit is undone as well.
        if self._spoilt:
            self._spoilt.undo()
            self._spoilt = None
        if self._owes_vote and self._group.rank >= 0:
            self._vote(False)
        in_vain = 0
        while self._group.rank >= 0 and not self._channel.is_open:
            verdict = self._meet()
            in_vain = 0 if verdict.committed or verdict.removed else in_vain + 1
            if in_vain == _MOST_FAILURES:
                raise self._channel.fault or convoy.CancelledError("the members cannot regroup")
        return self._group.rank >= 0

    def _meet(self) -> convoy.Verdict:
        """A commit of its own, so that a newcomer holds the state before it has to compute."""
        counts = numpy.array([self._setback, self._failures, self._votes])
        arrived, last_fault, self._channel.fault = None, self._channel.fault, None
        self._owes_vote = True
        with self._channel.tolerating_faults():
            if self._group.sync_needed or not self._has_state:
                arrived = fetch_state(self._group, self.state_dict())
            self._group.allreduce(counts, op="max")
            self._channel.open()
        verdict = self._vote(self._channel.is_open)
        if verdict.committed:
            self._has_state = True
            if arrived:
                self.load_state_dict(arrived)
            setback, failures, votes = counts.tolist()
            self._count(setback, failures, votes, last_fault)
        return verdict

    def _count(self, setback: int, failures: int, votes: int, fault: convoy.Error | None) -> None:
        """All members come to the same end here."""
        failures += setback in (_Setback.FAULT, _Setback.VOTE)
        votes += setback in (_Setback.IDLE_VOTE, _Setback.VOTE)
        self._setback, self._failures, self._votes = _Setback.NONE, 0, 0
        if self._skip_after and votes >= self._skip_after:
            self.step += 1
        elif setback == _Setback.FAULT and failures >= _MOST_FAILURES:
            raise convoy.CancelledError(f"step {self.step} failed {failures} times") from fault
        elif not self._skip_after and (failures >= _MOST_FAILURES or votes >= _MOST_VOTES):
            raise convoy.CancelledError(
                f"step {self.step} was voted down {votes} times; pass `skip_after` to skip such "
                "steps, or `min_members` to wait for members"
            )
        else:
            self._failures, self._votes = failures, votes
