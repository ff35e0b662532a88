import pytest

import convoy
from support import found, on_each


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
