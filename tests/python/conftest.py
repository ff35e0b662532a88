import pytest

import convoy
from support import as_torch_rank, found, in_processes, on_each


@pytest.fixture
def member():
    with convoy.create() as member:
        yield member


@pytest.fixture
def pair():
    members = found(2)
    yield members
    on_each(members, convoy.Member.leave)


@pytest.fixture
def worlds():
    members = found(3)
    yield [member.world for member in members]
    on_each(members, convoy.Member.leave)


@pytest.fixture
def job(tmp_path):
    """Runs a function of the rank in each process of a torch.distributed job."""

    def run(function, size=2, backend="convoy"):
        rest = (size, tmp_path / "store", backend)
        return in_processes(*[(as_torch_rank, function, rank, *rest) for rank in range(size)])

    return run
