"""Writes the tables and the plot into a page, between its markers."""

import re
import subprocess
from pathlib import Path

from . import tables
from .findings import Findings
from .rows import Row

COLUMNS = 3

PREAMBLE = """
set terminal svg size 960,{height} font "sans-serif,11" background "white" noenhanced
set multiplot layout {lines},{columns}
set logscale xy 2
set xrange [4:2**28]
set yrange [0.25:8]
set xtics ("8 B" 8, "4 KiB" 2**12, "1 MiB" 2**20, "128 MiB" 2**27) nomirror
set ytics ("0.25" 0.25, "0.5" 0.5, "1" 1, "2" 2, "4" 4, "8" 8) nomirror
set key top left horizontal samplen 2
set clip two
set arrow from graph 0, first 1 to graph 1, first 1 nohead linecolor "gray40"
"""

STYLES = {"untouched": 'linecolor "#0072b2"', "rewritten": 'linecolor "#d55e00" dashtype 2'}


def panel(findings: Findings, row: Row) -> str:
    """gnuplot's commands for one row, or nothing if it has no line to draw."""
    curves, data = [], ""
    for way in findings.ways_of(row):
        points = findings.points(row, way, findings.all_sizes(row))
        if len(points) > 1:
            curves.append(f'"-" with lines linewidth 1.5 {STYLES[way]} title "{way}"')
            data += "".join(f"{point.size} {point.speed}\n" for point in points) + "e\n"
    title = row.title.replace("`", "")
    return f'set title "{title}"\nplot {", ".join(curves)}\n{data}' if curves else ""


def plot(findings: Findings, path: Path) -> str:
    panels = [text for row in findings.rows if row.is_summarised and (text := panel(findings, row))]
    if not panels:
        return "Not measured."
    lines = -(-len(panels) // COLUMNS)
    script = PREAMBLE.format(height=220 * lines, lines=lines, columns=COLUMNS) + "".join(panels)
    image = subprocess.check_output(["gnuplot"], input=script + "unset multiplot\n", text=True)
    path.write_text(re.sub(r"\s*\n\s*", "\n", image))
    return f"![Speed over the best peer, by size]({path.name})"


def write_page(findings: Findings, path: Path) -> None:
    parts = {
        "setting": tables.setting(findings),
        "summary": tables.summary(findings),
        "losses": tables.losses(findings),
        "plot": plot(findings, path.with_suffix(".svg")),
        "gaps": tables.gaps(findings),
        "details": tables.details(findings),
    }
    page = path.read_text()
    for name, text in parts.items():
        start, end = f"<!-- compare: {name} -->\n", "<!-- end -->"
        before, found, rest = page.partition(start)
        if not found or end not in rest:
            raise SystemExit(f"compare: {path} lacks {start.strip()} or its {end}")
        page = f"{before}{start}{text}\n\n{rest[rest.index(end) :]}"
    path.write_text(page)
