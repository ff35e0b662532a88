"""Runs the suite in PyTorch's wheel, with Gloo's gates opened to Convoy, on the processor.

A test that Convoy does not pass is run on Gloo, and fails if Gloo passes it. Every test has three
processes of its own, forked from this one, since importing PyTorch takes longer than most tests.
"""

import argparse
import collections
import importlib.util
import inspect
import multiprocessing
import multiprocessing.connection
import os
import re
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

os.environ.update(WORLD_SIZE="3", CUDA_VISIBLE_DEVICES="")  # which these imports read

import torch
import torch._dynamo
import torch.distributed as dist
from torch.testing._internal import common_distributed

import convoy.torch  # noqa: F401
from support import PATIENCE

RANKS = int(os.environ["WORLD_SIZE"])
FORKS = multiprocessing.get_context("fork")
SKIPS = {skip.exit_code for skip in common_distributed.TEST_SKIPS.values()}
SUITE = "torch.testing._internal.distributed.distributed_test"


def open_gates(source):
    """Makes the suite ask for Convoy wherever it asks whether the backend is Gloo."""
    for backends in common_distributed.DistTestCases.backend_feature.values():
        backends.add("convoy")
    source, gates = re.subn(r'(BACKEND [!=]= |is_available\(\{)"gloo"', r'\1"convoy"', source)
    source, lists = re.subn(r"(PROFILING_SUPPORTED_BACKENDS = \[)", r'\1"convoy",', source)
    assert gates and lists, "the suite's gates have another form now"
    return source


def open_monitored_barrier():
    """Older releases have that gate in the function itself."""
    usual = dist.monitored_barrier
    if "Backend.GLOO" not in inspect.getsource(usual):
        return

    def monitored_barrier(*arguments, **keywords):
        with mock.patch.object(dist.distributed_c10d, "get_backend", return_value="gloo"):
            return usual(*arguments, **keywords)

    dist.monitored_barrier = monitored_barrier


class Suite:
    def __init__(self, backend, scratch):
        self.backend, self.scratch = backend, scratch
        self.init_file = scratch / "init"
        os.environ.update(BACKEND=backend, INIT_METHOD=f"file://{self.init_file}")
        path = importlib.util.find_spec(SUITE).origin
        source = Path(path).read_text()
        name = f"suite_for_{backend}"
        module = sys.modules[name] = type(sys)(name)
        module.__file__ = path
        exec(
            compile(open_gates(source) if backend == "convoy" else source, path, "exec"),
            vars(module),
        )
        bases = (module.TestDistBackend, module.DistributedTest._DistTestBase)
        self.cases = type("Cases", bases, {})
        self.names = unittest.defaultTestLoader.getTestCaseNames(self.cases)

    def run_rank(self, rank, name, folder):
        with open(folder / "output", "a") as output:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
        _kept_open, pipe = FORKS.Pipe()
        self.cases._run(rank, name, str(folder / "store"), pipe)

    def run(self, name):
        """Returns "passed", "skipped" or "failed", and the output."""
        test = getattr(self.cases, name)
        if getattr(test, "__unittest_skip__", False) or getattr(test, "_skipped_reason", None):
            return "skipped", ""
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        for part in ("barrier", "test_dir"):
            (folder / part).mkdir()
        self.init_file.unlink(missing_ok=True)
        os.environ.update(BACKEND=self.backend, TEMP_DIR=str(folder))
        ranks = [FORKS.Process(target=self.run_rank, args=(r, name, folder)) for r in range(RANKS)]
        for process in ranks:
            process.start()
        outcome, running = "passed", {process.sentinel: process for process in ranks}
        while running and outcome == "passed":
            ended = multiprocessing.connection.wait(running, PATIENCE)
            if not ended:
                outcome = "failed"
                break
            process = running.pop(ended[0])
            process.join()
            if process.exitcode != 0:
                outcome = "skipped" if process.exitcode in SKIPS else "failed"
        for process in ranks:
            process.kill()
            process.join()
        return outcome, (folder / "output").read_text(errors="replace")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gloo", action="store_true", help="run all on Gloo too, for its counts")
    parser.add_argument("pattern", nargs="?", default="", help="chooses tests by name")
    options = parser.parse_args()
    open_monitored_barrier()
    counts = collections.defaultdict(collections.Counter)
    shortfalls = 0
    with tempfile.TemporaryDirectory() as scratch:
        ours, gloo = Suite("convoy", Path(scratch)), Suite("gloo", Path(scratch))
        for name in filter(re.compile(options.pattern).search, ours.names):
            outcome, output = ours.run(name)
            counts["convoy"][outcome] += 1
            gloos = gloo.run(name)[0] if options.gloo or outcome != "passed" else None
            if options.gloo:
                counts["gloo"][gloos] += 1
            if outcome == "passed":
                print(f"ok {name}", flush=True)
            elif gloos == "passed":
                shortfalls += 1
                print(f"{output}\nnot ok {name}: {outcome}, but Gloo passes", flush=True)
            elif outcome == "failed":
                print(f"{name} failed, and on Gloo it {gloos}", flush=True)
    for backend, count in counts.items():
        figures = ", ".join(f"{count[kind]} {kind}" for kind in ("passed", "failed", "skipped"))
        print(f"PyTorch {torch.__version__} on {backend}: {figures}")
    return 1 if shortfalls else 0


if __name__ == "__main__":
    sys.exit(main())
