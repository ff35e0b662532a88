"""Data-parallel training that survives losses and admits newcomers."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import torch
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset

import convoy
from convoy.torch._gradients import Averager
from convoy.torch._state import fetch_state


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> object: ...


class Elastic:
    """Takes the place of DistributedDataParallel, and of the calls that step the optimizer::

        elastic = Elastic(member.world, model, optimizer, scheduler)
        for inputs, targets in elastic.batches(dataset, batch_size=64, epochs=10):
            loss_function(model(inputs), targets).backward()
            elastic.commit()

    Founders and newcomers run the same loop. They get the state of the model, the optimizer, the
    scheduler and whatever is in ``extras``, and ``step``, the number of steps that have committed.
    Gradients travel in buckets of about ``bucket_size`` bytes during the backward pass.
    """

    def __init__(
        self,
        group: convoy.Group,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        scheduler: LRScheduler | None = None,
        *,
        extras: Iterable[Stateful] = (),
        bucket_size: int = 8 << 20,
    ) -> None:
        optimized = {p for entry in optimizer.param_groups for p in entry["params"]}
        if not optimized.issubset(model.parameters()):
            raise convoy.ArgumentError("argument `optimizer` has parameters that `model` lacks")
        if group.size > 1 and not group.sync_needed:
            raise convoy.ArgumentError(
                "argument `group` holds another state already; use a new one"
            )
        self.step = 0
        self._group = group
        self._model = model
        self._optimizer = optimizer
        self._scheduler = scheduler
        self._stateful: list[Stateful] = [model, optimizer, *filter(None, [scheduler]), *extras]
        self._bucket_size = bucket_size
        self._has_state = False
        self._averager: Averager | None = None  # while a step is open

    def steps(self, total: int) -> Iterator[int]:
        """Yields ``step`` until ``total`` steps have committed or this member has retired.

        The loop's body computes gradients for the group's present rank and size, and calls
        ``commit``. A step that does not commit comes again.
        """
        if self._averager:  # an exception or a break left it open
            self.commit(ok=False)
        averager = Averager(self._group, self._model.parameters(), self._bucket_size)
        with contextlib.closing(averager):
            while self._group.rank >= 0:
                if self._group.sync_needed or not self._has_state:
                    self._sync()
                    continue
                if self.step >= total:
                    return
                averager.begin()
                self._averager = averager
                yield self.step
                if self._averager:
                    raise convoy.ArgumentError("the body of the loop must call commit()")

    def batches(
        self, dataset: Dataset[Any], batch_size: int, epochs: int, *, seed: int = 0, **options: Any
    ) -> Iterator[Any]:
        """As ``steps``, but yields this member's share of each batch of a shuffled ``dataset``.

        ``batch_size`` is that of the whole group, so a step sees the same samples whoever takes
        part. An epoch's last, smaller batch is dropped. ``options`` go to the DataLoader.
        """
        length = len(dataset)  # type: ignore[arg-type]
        if not 0 < batch_size <= length:
            raise convoy.ArgumentError(f"argument `batch_size` is {batch_size}, not 1 to {length}")
        per_epoch = length // batch_size
        loaded: Iterator[Any] = iter(())
        expected = None
        for step in self.steps(epochs * per_epoch):
            rank, size = self._group.rank, self._group.size
            epoch, position = divmod(step, per_epoch)
            if position == 0 or expected != (step, rank, size):
                if size > batch_size:
                    raise convoy.ArgumentError(f"{size} members cannot share {batch_size} samples")
                generator = torch.Generator().manual_seed(seed + epoch)
                order = torch.randperm(length, generator=generator, device="cpu")
                shares = order[: per_epoch * batch_size].view(per_epoch, -1)[position:, rank::size]
                loaded = iter(DataLoader(dataset, batch_sampler=shares.tolist(), **options))
            expected = (step + 1, rank, size)
            yield next(loaded)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in here only add to the gradients."""
        averager = self._open_step()
        listened, averager.listening = averager.listening, False
        try:
            yield
        finally:
            averager.listening = listened and averager is self._averager

    def commit(self, ok: bool = True) -> convoy.Verdict:
        """Ends the step. If all members vote ``ok`` and none is lost, each steps its optimizer and
        scheduler with the average gradient, and takes rank 0's buffers. Otherwise none does."""
        averager = self._open_step()
        buffers: dict[torch.Tensor, torch.Tensor] = {}
        if ok:
            ok = False
            with self._tolerating_faults():
                averager.finish()
                buffers = self._fetch_buffers()
                ok = True
        self._averager = None
        try:
            verdict = self._group.commit(ok)
        finally:
            averager.end()
        if verdict.committed:
            for buffer, value in buffers.items():
                if 0 not in buffer.stride():  # an expanded one cannot be written, so is constant
                    buffer.detach().copy_(value)
            self._optimizer.step()
            if self._scheduler:
                self._scheduler.step()
            self.step += 1
        return verdict

    def _open_step(self) -> Averager:
        if not self._averager:
            raise convoy.ArgumentError("no step is open: call this once in each turn of steps()")
        return self._averager

    def _fetch_buffers(self) -> dict[torch.Tensor, torch.Tensor]:
        """Rank 0's value of each buffer, such as a batch norm's running mean."""
        by_dtype: dict[torch.dtype, list[torch.Tensor]] = {}
        for buffer in self._model.buffers():
            by_dtype.setdefault(buffer.dtype, []).append(buffer)
        values = {}
        for alike in by_dtype.values():
            packed = torch.cat([b.detach().reshape(-1).to(alike[0].device) for b in alike])
            self._group.broadcast(packed, root=0)
            for buffer, value in zip(alike, packed.split([b.numel() for b in alike]), strict=True):
                values[buffer] = value.view(buffer.shape).to(buffer.device)
        return values

    def _sync(self) -> None:
        """A step of its own, so that a newcomer holds the state before it has to compute."""
        own = (self.step, [part.state_dict() for part in self._stateful])
        ok, arrived = False, None
        with self._tolerating_faults():
            arrived = fetch_state(self._group, own)
            ok = True
        if self._group.commit(ok).committed:
            if arrived:
                self.step, states = arrived
                for part, state in zip(self._stateful, states, strict=True):
                    part.load_state_dict(state)
            self._has_state = True

    @contextlib.contextmanager
    def _tolerating_faults(self) -> Iterator[None]:
        """Leaves the group's faults to the commit, which mends them or raises. A fault of this
        member's own would only come again."""
        try:
            yield
        except (convoy.ArgumentError, convoy.UnsupportedError):
            raise
        except (convoy.DeviceError, convoy.ResourceError) as error:
            if error.peer in (None, self._group.member.id):
                raise
        except convoy.Error:
            pass
