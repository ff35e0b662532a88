"""Decides when gradients are averaged, and with what weights.

Members need not run the same passes. So before each piece of common work they exchange notes of
what they want. All then do the most urgent thing, and those that wanted another ask again.
"""

import contextlib
import enum
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy
import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

import convoy
from convoy.torch._buckets import Layout, Marks, Reduction
from convoy.torch._channel import Channel


class Want(enum.IntEnum):
    """From the least urgent."""

    COMMIT = 0
    STEP = 1  # an optimizer, by the loop's own call
    FLUSH = 2  # to average what no backward pass has
    AVERAGE = 3  # within a backward pass
    RENORM = 4  # rows of an embedding


class Note(NamedTuple):
    want: float
    subject: float = 0  # which embedding
    loss: float = 0
    checksum: float = 0
    position: float = 0  # a digest of the step's number and its samples
    buffers: float = 0  # a digest of their sizes
    weight: float = 0  # NaN if the member has neither a weight nor gradients
    layout: float = 0
    changed: float = 0  # whether the loop has changed the gradients since they were averaged
    unscaled: float = 0  # whether a scaler has looked at them


class _Exchange:
    def __init__(self, group: convoy.Group, mine: Note) -> None:
        self._table = numpy.empty((group.size, len(mine)))
        self.request = group.start.allgather(numpy.array(mine, numpy.float64), self._table)

    def notes(self) -> list[Note]:
        self.request.wait()
        return [Note(*row) for row in self._table.tolist()]


def weights_of(notes: Sequence[Note]) -> list[float]:
    """Scaled so that their mean is 1."""
    weights = [1 if math.isnan(note.weight) else note.weight for note in notes]
    total = sum(weights)
    return [weight * len(notes) / total if total else 1 for weight in weights]


def mean_loss(notes: Sequence[Note]) -> float:
    pairs = zip(notes, weights_of(notes), strict=True)
    return sum(note.loss * weight for note, weight in pairs if weight) / len(notes)


class Averager:
    """``renorm`` is called on all members when one wants that, with whether this one does.
    ``unscalings`` gives an object for each time that a scaler has looked at gradients."""

    def __init__(
        self,
        channel: Channel,
        bucket_size: int,
        renorm: Callable[[int, bool], None],
        unscalings: Callable[[], Sequence[object]],
    ) -> None:
        self._channel = channel
        self._bucket_size = bucket_size
        self._renorm = renorm
        self._unscalings = unscalings
        self._lock = threading.Lock()  # autograd has a thread for each device
        self._hooks: dict[int, tuple[Tensor, RemovableHandle]] = {}
        self._layouts: dict[object, Layout] = {}
        self.end()

    def begin(self, parameters: Sequence[Tensor], share: float | None) -> None:
        """``share`` is the weight unless the loop gives one. A share of 0 stays 0."""
        for parameter in parameters:
            parameter.grad = None
            if id(parameter) not in self._hooks:
                self._listen_to(parameter)
        self._parameters, self._share, self._is_open = parameters, share, True

    def end(self) -> None:
        self._is_open = False
        self._parameters = ()
        self._share = None
        self._given: float | None = None
        self._applied: float | None = None  # the weight in the last reduction
        self._defers = False
        self._is_local = False  # whether the gradients hold something that is not averaged
        self._marks = Marks(())  # as autograd or a reduction left the gradients
        self._unscaled: Sequence[object] = ()  # by then
        self._leader: int | None = None  # who ran the last backward pass, if not all did
        self._tasks: set[int] = set()
        self._ready: dict[int, torch.cuda.Stream | None] = {}
        self._lacking = self._bucket_size  # bytes of gradients until a bucket can be full
        self._identity: tuple[object, ...] | None = None  # of the parameters, once asked for
        self._asked: _Exchange | None = None
        self._reduction: Reduction | None = None
        self._has_run_backward = self.has_computed = False

    def remove_hooks(self) -> None:
        for _, hook in self._hooks.values():
            hook.remove()
        self._hooks.clear()

    def _listen_to(self, parameter: Tensor) -> None:
        """Also to a frozen one, which the loop may thaw at any time."""
        if parameter.is_floating_point() or parameter.is_complex():
            was = parameter.requires_grad
            hook = parameter.requires_grad_().register_post_accumulate_grad_hook(self._take)
            self._hooks[id(parameter)] = (parameter.requires_grad_(was), hook)

    @contextlib.contextmanager
    def deferring(self) -> Iterator[None]:
        before, self._defers = self._defers, True
        try:
            yield
        finally:
            self._defers = before and self._is_open

    def weigh(self, weight: float) -> None:
        if self._is_local and self._given not in (None, weight):
            raise convoy.ArgumentError(
                "backward passes that are averaged together have one weight: give their total "
                "once, or run them outside no_sync()"
            )
        self._given = weight

    @property
    def _weight(self) -> float:
        if self._given is not None and self._share != 0:
            return self._given
        if self._share is not None:
            return self._share
        return 1 if self.has_computed else math.nan

    def _take(self, parameter: Tensor) -> None:
        """It runs for every parameter, so it does little until a bucket may be full."""
        with self._lock:
            if not self._is_open:
                return
            if (task := torch._C._current_graph_task_id()) not in self._tasks:
                self._begin_task(task, parameter)
            if self._defers:
                return
            stream = torch.cuda.current_stream(parameter.device) if parameter.is_cuda else None
            self._ready[id(parameter)] = stream
            self._lacking -= parameter.nbytes
            if self._lacking <= 0 and self._channel.is_open:
                self._start_full_buckets()

    def _begin_task(self, task: int, first: Tensor) -> None:
        if torch.is_grad_enabled():
            raise convoy.UnsupportedError(
                "the average of gradients has no graph: use torch.autograd.grad in place of "
                "backward(create_graph=True)"
            )
        if self._is_local and not self._tasks:
            self._refuse_early_changes(but=first)
        self._tasks.add(task)
        self._call_at_the_end()
        self._is_local = self._has_run_backward = self.has_computed = True
        if not (self._defers or self._asked or self._reduction) and self._channel.is_open:
            with self._channel.tolerating_faults():
                self._asked = self._ask(Note(Want.AVERAGE))

    def _start_full_buckets(self) -> None:
        with self._channel.tolerating_faults():
            if not self._reduction:
                self._asked = self._asked or self._ask(Note(Want.AVERAGE))
                if self._asked.request.done():  # else computing on is better than waiting
                    self._reduction = self._hear_answer(self._asked)
            if self._reduction:
                self._lacking += self._reduction.advance(self._ready)

    def _call_at_the_end(self) -> None:
        torch.autograd.Variable._execution_engine.queue_callback(self._end_task)

    def _end_task(self) -> None:
        # A reentrant checkpoint runs a backward pass inside a node of the one that the loop began.
        if (outer := torch._C._current_autograd_node()) is not None:

            def resume(*gradients: object) -> None:
                hook.remove()
                self._call_at_the_end()

            hook = outer.register_hook(resume)
            return
        with self._lock:
            if self._tasks:
                self._end_pass()

    def _end_pass(self) -> None:
        self._tasks.clear()
        if self._ready and self._channel.is_open:
            with self._channel.tolerating_faults():
                while not self._reduction:
                    asked = self._asked or self._ask(Note(Want.AVERAGE))
                    self._reduction = self._hear_answer(asked)
                self._reduction.advance(self._ready)
                self._finish(self._reduction)
        else:
            self._mark()
        self._ready, self._asked, self._reduction = {}, None, None
        self._lacking = self._bucket_size

    def _hear_answer(self, asked: _Exchange) -> Reduction | None:
        self._asked = None
        notes = asked.notes()
        return None if self._serve_renorm(notes) else self._reduce(notes)

    def _finish(self, reduction: Reduction) -> None:
        reduction.finish()
        self._is_local, self._applied = False, self._weight
        self._mark()

    def _mark(self) -> None:
        self._marks, self._unscaled = Marks(self._parameters), self._unscalings()

    def _is_unscaled(self) -> bool:
        """Since the marks. An optimizer that was stepped before them is done with."""
        return not set(map(id, self._unscaled)).issuperset(map(id, self._unscalings()))

    def _ask(self, note: Note) -> _Exchange:
        note = note._replace(weight=self._weight, layout=self._choose_layout().digest)
        return _Exchange(self._channel.group, note)

    def _choose_layout(self) -> Layout:
        """It holds from a note until the work that follows it."""
        parameters = self._parameters
        if self._identity is None:
            self._identity = tuple([(id(p), p.dtype, p.get_device(), p.shape) for p in parameters])
        chosen = [i for i, p in enumerate(parameters) if p.requires_grad or p.grad is not None]
        key = (self._identity, *chosen)
        if (layout := self._layouts.get(key)) is None:
            if len(self._layouts) == 8:  # enough for a loop that trains its parts by turns
                self._layouts.clear()
            layout = Layout(parameters, chosen, self._bucket_size)
            self._layouts[key] = layout
        self._layout = layout
        return layout

    def _serve_renorm(self, notes: list[Note]) -> bool:
        urgent = max(note[:2] for note in notes)
        if urgent[0] == Want.RENORM:
            self._renorm(int(urgent[1]), notes[self._channel.group.rank][:2] == urgent)
        return urgent[0] == Want.RENORM

    def _reduce(self, notes: list[Note]) -> Reduction:
        for rank, note in enumerate(notes):
            if note.layout != notes[0].layout:
                raise convoy.MismatchError(
                    f"ranks 0 and {rank} differ in their parameters' shapes, dtypes, memory "
                    "formats or requires_grad, or in bucket_size; make these the same on all"
                )
            if math.isnan(note.weight):
                raise convoy.MismatchError(
                    f"rank {rank} ran no backward pass, but others did; give each member's number "
                    "of samples to weigh(), which is 0 for an empty share"
                )
            if (note.changed or note.unscaled) and note.weight and note.want < Want.FLUSH:
                raise convoy.MismatchError(
                    f"rank {rank} changed its gradients while others had a backward pass to come; "
                    "run every backward pass of a step but the last under no_sync()"
                )
        wants = [note.want for note in notes]
        uneven = min(wants) < max(wants) == Want.AVERAGE
        self._leader = wants.index(Want.AVERAGE) if uneven else None
        group = self._channel.group
        return Reduction(group, self._layout, weights_of(notes)[group.rank])

    def ask_for_renorm(self, embedding: int) -> None:
        if self._tasks:  # a checkpoint computes again, or a backward pass raised
            return
        with self._channel.tolerating_faults():
            while True:
                notes = self._ask(Note(Want.RENORM, embedding)).notes()
                self._serve_renorm(notes)
                if max(note[:2] for note in notes) == (Want.RENORM, embedding):
                    return

    def settle(self, note: Note) -> list[Note] | None:
        """Serves the others until all want to step or to commit, and returns their notes. All then
        have the same gradients. None means a fault."""
        with self._channel.tolerating_faults():
            if self._tasks:  # a backward pass raised, and the loop went on
                self._end_pass()
            self._check_before_settling()
            while True:
                changed = bool(self._marks.changed())
                mine = note._replace(changed=changed, unscaled=self._is_unscaled())
                notes = self._ask(
                    mine._replace(want=Want.FLUSH) if self._is_local else mine
                ).notes()
                if self._serve_renorm(notes):
                    continue
                if max(other.want for other in notes) < Want.FLUSH:
                    break
                self._finish(self._reduce(notes))
            if any(other.want != note.want for other in notes):
                raise convoy.MismatchError(
                    "only some members called optimizer.step(); call it on all, or leave it to "
                    "commit()"
                )
            self._follow_leader(notes)
            return notes
        return None

    def _check_before_settling(self) -> None:
        if not self._channel.is_open:
            return
        if self._is_local:
            self._refuse_early_changes()
        elif self._has_assigned_gradients():
            self._is_local = self.has_computed = True
        elif self._applied not in (None, self._weight):
            raise convoy.ArgumentError("call weigh() before the backward pass that it is for")

    def _has_assigned_gradients(self) -> bool:
        if self._applied is None:
            return any(parameter.grad is not None for parameter in self._parameters)
        # It may assign more, for a second optimizer. An average that is averaged again stays so.
        assigns = self.has_computed and not self._has_run_backward
        return assigns and any(parameter.grad is not None for parameter in self._marks.changed())

    def _refuse_early_changes(self, but: Tensor | None = None) -> None:
        """To clip each member's part is not to clip the whole. To discard each part is fine."""
        changed = (p.grad for p in self._marks.changed() if p is not but and p.grad is not None)
        if self._channel.is_open and (self._is_unscaled() or any(g.any() for g in changed)):
            raise convoy.ArgumentError(
                "gradients were changed before they were averaged; clip or unscale them only "
                "after a backward pass outside no_sync()"
            )

    def _follow_leader(self, notes: list[Note]) -> None:
        """Members that got the last average in here have missed what the loop did to it."""
        leader, self._leader = self._leader, None
        if leader is None:
            return
        if any(note.unscaled for note in notes):
            raise convoy.MismatchError(
                "gradients were unscaled although members ran different numbers of backward "
                "passes; run one on every member outside no_sync(), after weigh(0) if need be"
            )
        if notes[leader].changed:
            group = self._channel.group
            # The sum of one member's gradients and zeros is exact, unlike their mean.
            self._finish(Reduction(group, self._layout, group.rank == leader, "sum"))
