"""Runs convoy-bench beside one peer, and keeps what it printed."""

import json
import re
import subprocess
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from .peers import Build, Peer, job_command
from .rows import GIGABIT, MIB, WAYS, Machine, Row

Result = dict[str, Any]  # one of convoy-bench's `results`
TIMED_OUT = (124, 137)  # as timeout exits

# Ranks that share a core and never yield it take a time slice for each step, and minutes for a row.
SPINNER_SECONDS = 4


@dataclass
class Run:
    results: list[Result] = field(default_factory=list)
    mpi: str = ""  # its version
    failure: str = ""  # if set, `results` has the sizes that ended before it
    timed_out: bool = False

    def at(self, size: int) -> Result | None:
        return next((result for result in self.results if size_of(result) == size), None)


def size_of(result: Result) -> int:
    return int(result["receives"] if "receives" in result else result["bytes"])


def parse(output: str) -> Result:
    """convoy-bench prints a size when it is done, so output that breaks off still counts."""
    text = output[output.find("{") : output.rfind("}") + 1]  # a launcher may add its own words
    for ending in ("", "]}"):
        try:
            return dict(json.loads(text + ending))
        except ValueError:
            continue
    return {}


def explain(finished: subprocess.CompletedProcess[str]) -> str:
    lines = [line.strip() for line in finished.stderr.splitlines() if re.search(r"\w", line)]
    own = [line for line in lines if line.startswith("convoy-bench:")]
    return (own + lines + [f"exit status {finished.returncode}"])[0][:300]


def launch(peer: Peer, build: Build, machine: Machine, arguments: list[str], seconds: int) -> Run:
    if machine.crowded and not machine.networked and not peer.yields:
        seconds = min(seconds, SPINNER_SECONDS)
    finished = subprocess.run(
        [*job_command(peer, build, machine, seconds), *arguments, "--json"],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    output = parse(finished.stdout)
    run = Run(output.get("results", []), " ".join(output.get("mpi", "").split()))
    if output and output["path"] != machine.path:
        return Run(failure=f"Convoy took the path {output['path']}, not {machine.path}")
    if finished.returncode in TIMED_OUT:
        run.failure, run.timed_out = f"not done after {seconds} s", True
    elif finished.returncode != 0 or not output:
        run.failure = explain(finished)
    return run


def find_shortcut(peer: Peer, build: Build, seconds: int) -> str:
    """Why this peer cannot be trusted to use the network between hosts, or nothing.

    Whatever carries a message faster than a slow link can has found a way around it.
    """
    size = 2 * MIB
    arguments = ["latency", "--vs-mpi", "--sizes", str(size), "-i", "2", "-x", "0", "-r", "1"]
    run = launch(peer, build, Machine(networked=True, link_rate=GIGABIT), arguments, seconds)
    if run.failure:
        return run.failure
    fastest = max(run.results[0][library]["bandwidth_mb_s"] for library in ("convoy", "mpi"))
    # The link's bucket lets an eighth of the message through at once.
    return "messages bypass the network" if fastest * 8e6 > 1.5 * GIGABIT else ""


def arguments_for(row: Row, way: str, sizes: list[int]) -> list[str]:
    arguments = [*row.arguments, *WAYS[way], "--round-time", str(row.round_ms)]
    if row.has_peers:
        arguments.append("--vs-mpi")
    if row.name != "barrier":
        arguments += ["--sizes", ",".join(map(str, sizes))]
    return arguments


class Store:
    """A file for each row, way and peer, so that any of them can be measured again alone."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def path(self, row: Row, way: str, peer: Peer) -> Path:
        return self.directory / f"{row.name}.{way}.{peer.name if row.has_peers else 'alone'}.json"

    def load(self, row: Row, way: str, peer: Peer) -> Run | None:
        path = self.path(row, way, peer)
        return Run(**json.loads(path.read_text())) if path.exists() else None

    def save(self, row: Row, way: str, peer: Peer, run: Run, sizes: list[int]) -> None:
        """Replaces what was known of `sizes`, also where the run did not get to them."""
        earlier = self.load(row, way, peer) or Run()
        kept = [result for result in earlier.results if size_of(result) not in sizes]
        merged = asdict(run) | {"results": sorted(kept + run.results, key=size_of)}
        self.directory.mkdir(parents=True, exist_ok=True)
        self.path(row, way, peer).write_text(json.dumps(merged, indent=1) + "\n")
