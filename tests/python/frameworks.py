"""frameworks.py NAME checks that recipe of docs/frameworks.md. Under torchrun it is a rank."""

import json
import os
import re
import runpy
import sys
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from support import SOURCE, free_port, output_of

FIRST, LAST = 0, 2  # steps of one epoch, so that little but gradients travels between them


def bytes_sent():
    """By member 0, as the library counts them."""
    address = f"file:{os.environ['CONVOY_ADDRESS_FILE']}"
    status = output_of([sys.executable, "-m", "convoy", "status", "--json", address])
    return json.loads(status)["members"][0]["bytes_sent"]


def observe(name):
    """Runs the recipe, and saves the weights after each of its steps."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    weights, sent = [], []

    def after_step(optimizer, *arguments):
        assert torch.distributed.get_backend() == "convoy"
        if rank == 0 and size > 1 and len(weights) in (FIRST, LAST):
            sent.append(bytes_sent())
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        weights.append(torch.nn.utils.parameters_to_vector(parameters).detach())

    register_optimizer_step_post_hook(after_step)
    runpy.run_path(name, run_name="__main__")
    torch.save((torch.stack(weights), sent), f"{name}.{rank}of{size}")


def train(name, size):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={size}"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    output_of([*launcher, __file__, name], CONVOY_ADDRESS_FILE=Path(f"{name}.job{size}").resolve())
    return [torch.load(f"{name}.{rank}of{size}") for rank in range(size)]


def check(name):
    pattern = rf"```python\n(# torchrun --nproc-per-node=(\d+) {re.escape(name)}\n.*?)```"
    code, size = re.search(pattern, (SOURCE / "docs/frameworks.md").read_text(), re.S).groups()
    Path(name).write_text(code)
    (weights, sent), *others = train(name, int(size))
    ((alone, _),) = train(name, 1)

    assert sent[1] - sent[0] >= (LAST - FIRST) * weights[0].nbytes, (sent, weights[0].nbytes)
    assert others
    assert all(torch.equal(theirs, weights) for theirs, _ in others)
    assert (alone[-1] - alone[0]).abs().max() > 1e-2, "it learns too little to tell"
    torch.testing.assert_close(weights, alone, rtol=1e-4, atol=1e-5)


if __name__ == "__main__":
    (observe if "RANK" in os.environ else check)(sys.argv[1])
