"""The findings as Markdown."""

import math
import os
import platform
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean

from .findings import Findings, Point
from .rows import GIB, KIB, MIB, SMALL_SIZES, Row


def table(heads: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    """A head that starts with > is aligned right. Without lines there is no table."""
    body = [f"| {' | '.join(line)} |" for line in lines]
    head = f"| {' | '.join(head.removeprefix('>') for head in heads)} |"
    rule = f"|{'|'.join('--:' if head.startswith('>') else '---' for head in heads)}|"
    return "\n".join([head, rule, *body]) if body else "Not measured."


def size_text(size: int) -> str:
    for unit, name in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if size >= unit and 4 * size % unit == 0:
            return f"{size / unit:g} {name}"
    return f"{size:,} B"


def figure(value: float) -> str:
    return f"{value:,.{2 if value < 10 else 1 if value < 100 else 0}f}"


def microseconds(point: Point, library: str) -> str:
    return figure(point.result[library]["latency_us"])


def ratio(value: float, least: float = 1) -> str:
    """Rounded down, so that a loss never reads as a tie, and bold if below `least`."""
    text = f"{math.floor(value * 100 + 1e-9) / 100:.2f}"
    return f"**{text}**" if value < least else text


def percent(share: float) -> str:
    return f"{math.floor(share * 100 + 1e-9)}%"


def mean_and_worst(findings: Findings, row: Row, way: str, sizes: Sequence[int]) -> list[str]:
    points = findings.points(row, way, sizes)
    if len(points) < len(sizes):
        return ["", ""]
    worst = min(points, key=lambda point: point.speed)
    mean = geometric_mean(point.speed for point in points)
    return [ratio(mean), f"{ratio(worst.speed)} at {size_text(worst.size)}"]


def summary(findings: Findings) -> str:
    lines = []
    for row in (row for row in findings.rows if row.is_summarised):
        for way in findings.ways_of(row):
            mean, worst = mean_and_worst(findings, row, way, findings.main_sizes(row))
            small = mean_and_worst(findings, row, way, SMALL_SIZES)
            lines.append([row.title, way, mean or "not measured", worst, *small])
    return table(["Work", "Buffer", ">Mean", ">Worst", ">Small calls: mean", ">Worst"], lines)


def losses(findings: Findings) -> str:
    lines = []
    for row in (row for row in findings.rows if row.is_summarised):
        for way in findings.ways_of(row):
            points = findings.points(row, way, findings.all_sizes(row))
            lost = [f"{size_text(at.size)} ({ratio(at.speed, 0)})" for at in points if at.speed < 1]
            if lost:
                lines.append([row.title, way, f"{len(lost)} of {len(points)}", ", ".join(lost)])
    if not lines:
        return "At no size that was measured."
    return table(["Work", "Buffer", ">Sizes lost", "Size (speed)"], lines)


def gaps(findings: Findings) -> str:
    """Every size at which a peer is missing from "best", and why."""
    lines = []
    for row in findings.rows:
        for way in findings.ways_of(row):
            runs = dict(findings.runs(row, way))
            for peer in findings.peers_of(row) if runs else []:
                run = runs.get(peer)
                missing = [size for size in findings.all_sizes(row) if not (run and run.at(size))]
                if missing or (run and run.failure):
                    reason = run.failure.replace("|", "/") if run and run.failure else "not run"
                    start = size_text(missing[0]) if missing else "the end"
                    lines.append([row.title, way, peer.title, start, reason])
    if not lines:
        return "Every run finished, with right results."
    return table(["Work", "Buffer", "Beside", ">From", "What happened"], lines)


def side_by_side(
    findings: Findings, row: Row, heads: list[str], cells: Callable[[Point], list[str]]
) -> str:
    """A line for each size, with the same columns for each way."""
    ways, sizes = findings.ways_of(row), findings.main_sizes(row)
    columns = [{at.size: cells(at) for at in findings.points(row, way, sizes)} for way in ways]
    all_heads = [">Size"]
    for way in ways:
        first = f">{way.capitalize()}: {heads[0][1:]}" if len(row.ways) > 1 else heads[0]
        all_heads += [first, *heads[1:]]
    blank = [""] * len(heads)
    lines = [
        [size_text(size), *(cell for column in columns for cell in column.get(size, blank))]
        for size in sizes
        if any(size in column for column in columns)
    ]
    return table(all_heads, lines)


def speed_table(findings: Findings, row: Row) -> str:
    def cells(at: Point) -> list[str]:
        return [microseconds(at, "convoy"), at.peer.title, microseconds(at, "mpi"), ratio(at.speed)]

    return side_by_side(findings, row, [">Convoy (µs)", "Best peer", ">µs", ">Speed"], cells)


def dtype_table(findings: Findings, row: Row) -> str:
    def cells(at: Point) -> list[str]:
        share = percent(at.speed)
        return [microseconds(at, "convoy"), microseconds(at, "float32"), share]

    heads = [">bfloat16 (µs)", ">float32", ">Rate"]
    note = "The rate is in bytes, as a share of float32's."
    return f"{note}\n\n{side_by_side(findings, row, heads, cells)}"


def points_of(findings: Findings, row: Row) -> list[Point]:
    return findings.every_point(row, row.ways[0], findings.main_sizes(row))


def link_table(findings: Findings, row: Row) -> str:
    def share(at: Point, library: str) -> float:
        rate = row.machine.link_rate * row.machine.cards
        return float(at.result[library]["bus_bandwidth_mb_s"]) * 8e6 / rate

    lines = [
        [
            size_text(at.size),
            at.peer.title,
            percent(share(at, "convoy")),
            percent(share(at, "mpi")),
        ]
        for at in points_of(findings, row)
    ]
    note = "Bus bandwidth as a share of a host's rate."
    return f"{note}\n\n{table(['>Size', 'Beside', '>Convoy', '>The peer'], lines)}"


def rate_table(findings: Findings, row: Row) -> str:
    def rate(at: Point, library: str) -> str:
        return figure(at.result[library]["bus_bandwidth_mb_s"])

    lines = [
        [size_text(at.size), at.peer.title, rate(at, "convoy"), rate(at, "mpi"), ratio(at.speed)]
        for at in points_of(findings, row)
    ]
    return table([">Size", "Beside", ">Convoy (MB/s)", ">The peer", ">Speed"], lines)


def overlap_table(findings: Findings, row: Row) -> str:
    def cells(at: Point, library: str) -> list[str]:
        figures = at.result[library]
        return [figure(figures["alone_us"] / 1000), percent(figures["hidden_percent"] / 100)]

    lines = [
        [size_text(at.size), at.peer.title, *cells(at, "convoy"), *cells(at, "mpi")]
        for at in points_of(findings, row)
    ]
    heads = [">Size", "Beside", ">Convoy alone (ms)", ">Hidden", ">The peer alone (ms)", ">Hidden"]
    note = "How much of an allreduce hides behind arithmetic."
    return f"{note}\n\n{table(heads, lines)}"


def scale_table(findings: Findings, row: Row) -> str:
    lines = []
    for at in points_of(findings, row):
        milliseconds = at.result["convoy"]["latency_us"] / 1000
        memory = at.result["extra_resident_bytes"] / MIB
        figures = [milliseconds, milliseconds * GIB / max(at.size, 1), memory]
        lines.append([size_text(at.size), *map(figure, figures)])
    return table([">Size", ">Time (ms)", ">For each GiB (ms)", ">Extra memory (MiB)"], lines)


def matching_table(findings: Findings, row: Row) -> str:
    lines = [
        [
            f"{at.size:,}",
            microseconds(at, "convoy"),
            at.peer.title,
            microseconds(at, "mpi"),
            ratio(at.speed),
        ]
        for at in findings.points(row, row.ways[0], row.sizes)
    ]
    return table([">Receives posted", ">Convoy (µs)", "Best peer", ">µs", ">Speed"], lines)


FORMS = {
    "speed": speed_table,
    "dtype": dtype_table,
    "link": link_table,
    "rate": rate_table,
    "overlap": overlap_table,
    "scale": scale_table,
    "matching": matching_table,
}


def details(findings: Findings) -> str:
    return "\n\n".join(
        f"### {row.title}\n\n{FORMS[row.form](findings, row)}"
        for row in findings.rows
        if findings.ways_of(row)
    )


def setting(findings: Findings) -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = {
        run.mpi.replace("Version: ", "")
        for row in findings.rows
        for way in row.ways
        for _, run in findings.runs(row, way)
    }
    return (
        f"Measured on {os.cpu_count()} cores of {model[1] if model else platform.machine()}, "
        f"beside {', '.join(sorted(versions - {''})) or 'nothing'}."
    )
