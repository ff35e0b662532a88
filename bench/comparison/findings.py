"""Draws the speed over the best peer from the stored runs."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from .peers import Peer
from .rows import Row
from .runs import Result, Run, Store


@dataclass(frozen=True)
class Point:
    """One size, beside one peer."""

    size: int
    peer: Peer
    result: Result

    @property
    def speed(self) -> float:
        return float(self.result["speedup"])


@dataclass(frozen=True)
class Findings:
    """A selection from the stored runs."""

    store: Store
    rows: list[Row]
    peers: list[Peer]
    ways: list[str]
    sizes: list[int] | None  # in place of each row's own

    def ways_of(self, row: Row) -> list[str]:
        return [way for way in row.ways if way in self.ways]

    def peers_of(self, row: Row) -> list[Peer]:
        return self.peers if row.has_peers else self.peers[:1]

    def main_sizes(self, row: Row) -> list[int]:
        return list(self.sizes if self.sizes and row.takes_bytes else row.sizes)

    def all_sizes(self, row: Row) -> list[int]:
        return sorted({*self.main_sizes(row), *(() if self.sizes else row.between)})

    def runs(self, row: Row, way: str) -> Iterator[tuple[Peer, Run]]:
        for peer in self.peers_of(row):
            if run := self.store.load(row, way, peer):
                yield peer, run

    def every_point(self, row: Row, way: str, sizes: Iterable[int]) -> list[Point]:
        runs = list(self.runs(row, way))
        return [
            Point(size, peer, result)
            for size in sizes
            for peer, run in runs
            if (result := run.at(size))
        ]

    def points(self, row: Row, way: str, sizes: Iterable[int]) -> list[Point]:
        """Times from different runs are never compared: only the ratios within each are."""
        best: dict[int, Point] = {}
        for point in self.every_point(row, way, sizes):
            if point.size not in best or point.speed < best[point.size].speed:
                best[point.size] = point
        return list(best.values())
