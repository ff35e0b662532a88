"""The command line, and the order of the runs."""

import argparse
import re
import sys
import time
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

from . import tables
from .findings import Findings
from .page import write_page
from .peers import PEERS, SOURCE, Build, Peer, make_build, open_build
from .rows import ROWS, WAYS
from .runs import Run, Store, arguments_for, find_shortcut, launch

PAGE = SOURCE / "docs" / "performance.md"


def list_of(known: list[str]) -> Callable[[str], list[str]]:
    def names(text: str) -> list[str]:
        for name in text.split(","):
            if name not in known:
                raise argparse.ArgumentTypeError(f"'{name}' is none of {', '.join(known)}")
        return text.split(",")

    return names


def parse_sizes(text: str) -> list[int]:
    sizes = set()
    for word in text.split(","):
        if not (match := re.fullmatch(r"([0-9]+)([KMG]?)", word)):
            raise argparse.ArgumentTypeError(f"takes a list such as 8,4K,1M, not '{text}'")
        sizes.add(int(match[1]) << 10 * ["", "K", "M", "G"].index(match[2]))
    return sorted(sizes)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="bench/compare",
        description="Measures Convoy beside every packaged MPI. With no selection it measures "
        "everything, and writes docs/performance.md.",
    )

    def selection(flag: str, known: Iterable[str]) -> None:
        names = list(known)
        parser.add_argument(flag, type=list_of(names), metavar="LIST", help=", ".join(names))

    selection("--rows", (row.name for row in ROWS))
    selection("--peers", (peer.name for peer in PEERS))
    selection("--ways", WAYS)
    add = parser.add_argument
    add("--sizes", type=parse_sizes, metavar="LIST", help="in place of each row's own")
    add("--timeout", type=int, default=60, metavar="SECONDS", help="for one run (60)")
    add(
        "--use",
        type=Path,
        action="append",
        metavar="BUILD",
        help="install and build nothing: use this build, and the MPI that it has; may be repeated",
    )
    add(
        "--results",
        type=Path,
        default=SOURCE / "build" / "compare" / "results",
        metavar="DIRECTORY",
        help="where each run is kept (build/compare/results)",
    )
    add("--no-run", action="store_true", help="only report what is kept")
    add(
        "--page",
        type=Path,
        nargs="?",
        const=PAGE,
        metavar="FILE",
        help="write all that is kept into docs/performance.md, or into FILE",
    )
    return parser.parse_args()


def measure(findings: Findings, builds: dict[str, Build], seconds: int) -> bool:
    """Returns whether no run failed. One that is merely too slow is reported with the results."""

    @cache
    def shortcut(peer: Peer) -> str:
        return find_shortcut(peer, builds[peer.stack], seconds)

    sound = True
    for row in findings.rows:
        start, sizes = time.monotonic(), findings.all_sizes(row)
        for way in findings.ways_of(row):
            for peer in findings.peers_of(row):
                if row.machine.networked and shortcut(peer):
                    run = Run(failure=shortcut(peer))
                else:
                    arguments = arguments_for(row, way, sizes)
                    run = launch(peer, builds[peer.stack], row.machine, arguments, seconds)
                findings.store.save(row, way, peer, run, sizes)
                if run.failure:
                    print(f"{row.name}, {way}, {peer.name}: {run.failure}", file=sys.stderr)
                sound &= not run.failure or run.timed_out
        print(f"{row.name}: {time.monotonic() - start:.0f} s", file=sys.stderr, flush=True)
    return sound


def main() -> int:
    options = parse_arguments()
    store = Store(options.results)
    rows = [row for row in ROWS if not options.rows or row.name in options.rows]
    peers = [peer for peer in PEERS if not options.peers or peer.name in options.peers]
    builds = {build.stack: build for build in map(open_build, options.use or [])}
    if options.use:
        lacking = [peer.name for peer in peers if peer.stack not in builds]
        if lacking and options.peers:
            raise SystemExit(f"compare: --use names no build for {', '.join(lacking)}")
        peers = [peer for peer in peers if peer.stack in builds]
    elif not options.no_run:
        stacks = dict.fromkeys(peer.stack for peer in peers)
        builds = {stack: make_build(stack) for stack in stacks}

    chosen = Findings(store, rows, peers, options.ways or list(WAYS), options.sizes)
    sound = options.no_run or measure(chosen, builds, options.timeout)
    print(tables.details(chosen))
    if any(row.is_summarised for row in rows):
        print(f"\n### Speed over the best peer\n\n{tables.summary(chosen)}")
        print(f"\n### Where Convoy loses\n\n{tables.losses(chosen)}")
    print(f"\n{tables.gaps(chosen)}")

    selected = options.rows or options.peers or options.ways or options.sizes or options.use
    if page := options.page or (None if selected else PAGE):
        write_page(Findings(store, list(ROWS), list(PEERS), list(WAYS), None), page)
    return 0 if sound else 1


sys.exit(main())
