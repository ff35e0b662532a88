"""allreduce of sparse tensors: every rank gathers all entries, and sums them in rank order."""

import math
import zlib
from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch import Tensor

import convoy


def _count_entries(group: convoy.Group, tensor: Tensor, op: convoy.Op) -> list[int]:
    """The gathers would not notice that ranks disagree on the shape or the op, so this does."""
    call = f"{op} of shape {list(tensor.shape)} with {tensor.sparse_dim()} sparse dimensions"
    mine = numpy.array([tensor._nnz(), zlib.crc32(call.encode())], numpy.int64)
    everybodys = numpy.empty((group.size, 2), numpy.int64)
    group.allgather(mine, everybodys)
    for rank, (_, checksum) in enumerate(everybodys):
        if checksum != mine[1]:
            error = convoy.MismatchError(
                f"rank {group.rank} called a sparse allreduce, {call}, but rank {rank} another"
            )
            error.peer = group.ids[rank]
            raise error
    counts: list[int] = everybodys[:, 0].tolist()
    return counts


def start_allreduce(
    group: convoy.Group, tensor: Tensor, out: Tensor, op: convoy.Op
) -> tuple[list[convoy.Request[Any]], Callable[[], None]]:
    """Waits for the other ranks. Returns the requests, and what fills ``out`` after them."""
    if op not in ("sum", "avg") or (op == "avg" and not tensor.is_floating_point()):
        raise convoy.UnsupportedError(f"sparse tensors of {tensor.dtype} have no {op}")
    tensor = tensor.detach().coalesce()
    counts = _count_entries(group, tensor, op)
    requests, wholes = [], []
    for part in (tensor.indices().T, tensor.values()):
        wholes.append(part.new_empty(sum(counts), *part.shape[1:]))
        sizes = [count * math.prod(part.shape[1:]) for count in counts]
        requests.append(group.start.allgather(part, wholes[-1], counts=sizes))
    indices, values = wholes
    size = group.size

    def add_up() -> None:
        with torch.inference_mode(out.is_inference()), torch.no_grad():
            total = torch.sparse_coo_tensor(indices.T, values, out.shape, check_invariants=True)
            out.copy_(total.coalesce() / size if op == "avg" else total.coalesce())

    return requests, add_up
