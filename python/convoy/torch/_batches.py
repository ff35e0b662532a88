"""An epoch's batches, and a member's share of each. They do not depend on who takes part."""

import array
import contextlib
import random
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy
import torch
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    default_collate,
)

import convoy


class Share(NamedTuple):
    batch: Any
    samples: int | None  # None if the loop loads its own
    digest: int = 0  # of the whole batch


def _share_of(batch: Any, rank: int, size: int) -> Any:
    """A member with no sample gets one all the same, to count for nothing, so that all members
    run the same loop with the same collectives."""
    return batch[rank::size] if rank < len(batch) else batch[:1]


def _count_of(batch: Any, rank: int, size: int) -> int:
    return len(range(rank, len(batch), size))


def _digest_of(indices: list[Any]) -> int:
    try:
        return zlib.crc32(array.array("q", indices))
    except (TypeError, OverflowError):  # keys of another kind may differ in all but meaning
        return len(indices)


@contextlib.contextmanager
def _drawing_alike(seed: int) -> Iterator[None]:
    """Seeds the global generators for a while."""
    states = random.getstate(), numpy.random.get_state(), torch.get_rng_state()
    random.seed(seed)
    numpy.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        numpy.random.set_state(states[1])
        torch.set_rng_state(states[2])


def _set_epoch(source: object, epoch: int) -> None:
    if hasattr(source, "set_epoch"):
        source.set_epoch(epoch)


def _draw(sampler: Any, epoch: int, seed: int) -> list[Any]:
    if not hasattr(sampler, "__len__"):
        raise convoy.ArgumentError("a sampler needs __len__, since each epoch is drawn at once")
    for source in (sampler, getattr(sampler, "sampler", None)):
        if isinstance(source, DistributedSampler) and source.num_replicas > 1:
            raise convoy.ArgumentError(
                "batches() shares each batch out itself; remove the DistributedSampler"
            )
        _set_epoch(source, epoch)
        if isinstance(generator := getattr(source, "generator", None), torch.Generator):
            generator.manual_seed(seed)  # a newcomer's has not drawn the earlier epochs
    with _drawing_alike(seed):
        return list(sampler)


class IndexedEpoch:
    """Of a data set with indices. A member loads only its own samples."""

    def __init__(
        self, dataset: Any, batch_size: int | None, epoch: int, seed: int, options: dict[str, Any]
    ) -> None:
        self._dataset = dataset
        self._options = options = dict(options)
        sampler, batch_sampler = options.pop("sampler", None), options.pop("batch_sampler", None)
        shuffle, drop_last = options.pop("shuffle", True), options.pop("drop_last", True)
        self._loaded: Iterator[Any] = iter(())
        self._expected: tuple[int, int, int] | None = None
        if batch_size is None:
            self._batches = [list(batch) for batch in _draw(batch_sampler, epoch, seed)]
        else:
            if sampler is not None:
                order = _draw(sampler, epoch, seed)
            elif shuffle:
                generator = torch.Generator().manual_seed(seed)
                order = torch.randperm(len(dataset), generator=generator, device="cpu").tolist()
            else:
                order = list(range(len(dataset)))
            if drop_last and batch_size > len(order):
                raise convoy.ArgumentError(
                    f"argument `batch_size` is {batch_size}, not 1 to {len(order)}"
                )
            starts = range(0, len(order) - (batch_size - 1 if drop_last else 0), batch_size)
            self._batches = [order[start : start + batch_size] for start in starts]

    def length_up_to(self, limit: int) -> int:
        return min(len(self._batches), limit)

    def share(self, position: int, rank: int, size: int) -> Share:
        if self._expected != (position, rank, size):
            shares = [_share_of(batch, rank, size) for batch in self._batches[position:]]
            self._loaded = iter(DataLoader(self._dataset, batch_sampler=shares, **self._options))
        self._expected = (position + 1, rank, size)
        whole = self._batches[position]
        return Share(next(self._loaded), _count_of(whole, rank, size), _digest_of(whole))


class StreamedEpoch:
    """Of an iterable data set. Every member reads all of it, and keeps its own samples."""

    def __init__(
        self, dataset: Any, batch_size: int | None, epoch: int, seed: int, options: dict[str, Any]
    ) -> None:
        options = {"drop_last": True, "generator": torch.Generator().manual_seed(seed), **options}
        self._collate = options.pop("collate_fn", None) or default_collate
        _set_epoch(dataset, epoch)
        self._loaded = iter(DataLoader(dataset, batch_size, collate_fn=list, **options))
        self._read = 0
        self._whole: list[Any] = []

    def length_up_to(self, limit: int) -> int:
        while self._read < limit and (whole := next(self._loaded, None)) is not None:
            self._read, self._whole = self._read + 1, whole
        if self._read > limit:
            raise convoy.ArgumentError("`step` was set back, but a stream is read only forwards")
        return self._read

    def share(self, position: int, rank: int, size: int) -> Share:
        batch = self._collate(_share_of(self._whole, rank, size))
        return Share(batch, _count_of(self._whole, rank, size), len(self._whole))


def open_epoch(
    dataset: Dataset[Any], batch_size: int | None, epoch: int, seed: int, options: dict[str, Any]
) -> IndexedEpoch | StreamedEpoch:
    if isinstance(dataset, DataLoader):
        raise convoy.ArgumentError("pass the DataLoader's data set and options, not the DataLoader")
    if (batch_size is None) == (options.get("batch_sampler") is None):
        raise convoy.ArgumentError("give either `batch_size` or `batch_sampler`")
    if batch_size is not None and batch_size < 1:
        raise convoy.ArgumentError(f"argument `batch_size` is {batch_size}, but must be 1 or more")
    if not options.get("in_order", True):
        raise convoy.ArgumentError("argument `in_order` must be true, or members' batches differ")
    kind = StreamedEpoch if isinstance(dataset, IterableDataset) else IndexedEpoch
    return kind(dataset, batch_size, epoch, seed + epoch, options)
