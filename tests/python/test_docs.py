"""The manual's whole programs run, and it has every public name."""

import os
import re

import pytest

import convoy
from support import SOURCE, free_port, in_processes, mpirun, output_of, python


def programs(page):
    """By file name, each with its number of ranks."""
    pattern = r"```python\n# mpirun -n (\d+) python (\S+).*?\n(.*?)```"
    text = (SOURCE / "docs" / page).read_text()
    return {name: (int(ranks), code) for ranks, name, code in re.findall(pattern, text, re.S)}


@pytest.mark.parametrize("name", programs("python.md"))
def test_a_program_prints_what_it_says(name):
    ranks, code = programs("python.md")[name]
    assert output_of(mpirun(ranks) + python(code)) == code.rpartition("# ")[2]


def run_as_rank(code, rank, size, port):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
    exec(code, {})
    return True


PYTORCH_PROGRAMS = [
    (page.name, name)
    for page in sorted((SOURCE / "docs").glob("*.md"))
    for name, (_, code) in programs(page.name).items()
    if "import torch" in code
]


@pytest.mark.parametrize(("page", "name"), PYTORCH_PROGRAMS)
def test_pytorchs_programs_run(page, name):
    pytest.importorskip("torch", reason="no PyTorch")
    (ranks, code), port = programs(page)[name], free_port()
    if "init_process_group" in code:  # forked ranks are quicker, but only these can do without MPI
        calls = [(run_as_rank, code, rank, ranks, port) for rank in range(ranks)]
        assert in_processes(*calls) == [True] * ranks
    else:
        output_of(mpirun(ranks) + python(code))


def test_every_public_name_is_in_the_manual():
    classes = [convoy.Member, convoy.Group, convoy.Message, convoy.Request, convoy.Plan]
    names = {name for of in classes for name in dir(of) if not name.startswith("_")}
    words = re.findall(r"\w+", (SOURCE / "docs/python.md").read_text())
    assert names.union(convoy.__all__) - set(words) == set()
