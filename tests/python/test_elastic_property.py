"""Random loops under random kills, joins, retirements and votes give what one process gives.

ELASTIC_SEEDS=100:400 runs other seeds. A seed fixes the loop and the faults, not their timing.
"""

import os
import random
import time

import pytest

from support import die, in_processes

torch = pytest.importorskip("torch", reason="no PyTorch")

import convoy  # noqa: E402
from loops import EPOCHS, Training, recipe  # noqa: E402

STEPS = 3 * EPOCHS
PLACES = ["start", "backward", "commit", "end"]


def fates(seed):
    """For each process: at which step it comes, and what it does at a step and a place in it."""
    draw = random.Random(f"fates {seed}")
    arrivals = [None] * draw.randint(1, 3) + [
        draw.randrange(STEPS) for _ in range(draw.randint(0, 2))
    ]
    scripts = [{} for _ in arrivals]
    survivor = draw.randrange(len(arrivals))
    # The others go only when the survivor holds the state, and has admitted all newcomers.
    safe = max(step or 0 for step in arrivals) + 1 if arrivals[survivor] is not None else 0
    for index, script in enumerate(scripts):
        if draw.random() < 0.5:
            script[draw.randrange(STEPS), draw.choice(["start", "commit"])] = "vote no"
        if index != survivor and draw.random() < 0.7:
            step = draw.randint(max(safe, arrivals[index] or 0), STEPS)
            act = draw.choice(["die", "die", "retire"])
            script[step, "start" if act == "retire" else draw.choice(PLACES)] = act
    return arrivals, scripts, survivor


def found_by_files(folder, rank, size):
    store, turns = torch.distributed.FileStore(str(folder / "store")), iter(range(9))

    def allgather(mine):
        turn = next(turns)
        store.set(f"{turn}/{rank}", mine)
        return [store.get(f"{turn}/{other}") for other in range(size)]

    return convoy.init(rank, size, allgather, address_file=folder / "job")


def take_part(seed, index, folder):
    arrivals, scripts, _ = fates(seed)
    training, script = Training(recipe(seed), weight_seed=index), scripts[index]
    if arrivals[index] is None:
        member = found_by_files(folder, index, arrivals.count(None))
        group = member.world
    else:
        while not (folder / f"call {index}").exists():
            time.sleep(0.005)
        member = convoy.join(folder / "job")
        group = member.enter()

    def disturb(step, place):
        if place == "start":
            (folder / f"here {index}").touch()
            due = [i for i, arrival in enumerate(arrivals) if arrival == step]
            for newcomer in due:
                (folder / f"call {newcomer}").touch()
            if not all((folder / f"here {newcomer}").exists() for newcomer in due):
                time.sleep(0.03)
                return True
        act = script.pop((step, place), None)
        if act == "die":
            die()
        if act == "retire":
            group.retire()
        return act == "vote no"

    with member:
        return training.together(group, disturb)


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("seed", range(*map(int, os.getenv("ELASTIC_SEEDS", "0:24").split(":"))))
def test_any_loop_gives_what_one_process_gives(seed, tmp_path):
    arrivals, scripts, survivor = fates(seed)
    print(recipe(seed), arrivals, scripts, sep="\n")
    results = in_processes(*((take_part, seed, i, tmp_path) for i in range(len(arrivals))))
    steps, weights = results[survivor]
    assert steps == STEPS
    torch.testing.assert_close(weights, Training(recipe(seed), weight_seed=0).alone())
    for result, script in zip(results, scripts, strict=True):
        if set(script.values()) <= {"vote no"}:
            torch.testing.assert_close(result, (steps, weights), rtol=0, atol=0)
