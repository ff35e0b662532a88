"""monitored_barrier: a barrier after which rank 0 can say who did not come.

Programs, and PyTorch's tests, match the phrases of its errors, so those are Gloo's.
"""

import contextlib

import numpy

import convoy

_TAG = 2**32  # above PyTorch's


def _reworded(error: convoy.Error, text: str) -> convoy.Error:
    reworded = type(error)(text)
    reworded.peer = error.peer
    return reworded


def _has_succeeded(request: convoy.Request[convoy.Envelope]) -> bool:
    try:
        request.wait(0)
    except convoy.Error:
        return False
    return True


def _watch(group: convoy.Group, seconds: float, names_all: bool) -> None:
    # A note that comes too late finds its receive still there, and so does not count as lost.
    notes = [group.start.recv_into(numpy.empty(0), rank, tag=_TAG) for rank in range(1, group.size)]
    barrier = group.start.barrier()
    timed_out = False
    try:
        convoy.wait_any((barrier,), seconds)
    except convoy.TimeoutError:
        timed_out = True
        barrier.cancel()  # which ends the others' too
    try:
        barrier.wait()
    except convoy.Error as error:
        if timed_out:
            missing = [rank for rank, note in enumerate(notes, 1) if not _has_succeeded(note)]
        elif error.peer in group.ids:
            missing = [group.ids.index(error.peer)]
        else:
            raise
        missing = missing or [0]  # the others came in the last moment
        who = f"Ranks {', '.join(map(str, missing))}" if names_all else f"Rank {missing[0]}"
        failure = f"{who} failed to pass monitoredBarrier"
        if not timed_out:
            raise _reworded(error, f"{failure}: {error}") from None
        late = convoy.TimeoutError(
            f"{failure} within {seconds:g} s, so Rank 0 timed out in monitoredBarrier"
        )
        late.peer = group.ids[missing[0]]
        raise late from None
    for note in notes:
        with contextlib.suppress(convoy.PeerLostError):  # it passed, and has gone since
            note.wait()


def _report(group: convoy.Group) -> None:
    group.start.send(numpy.empty(0), 0, tag=_TAG)
    try:
        group.barrier()
    except convoy.Error as error:
        raise _reworded(
            error,
            f"Rank {group.rank} successfully reached monitoredBarrier, but received errors while "
            f"waiting for send/recv from rank 0, whose error says who is missing: {error}",
        ) from None


def monitored_barrier(group: convoy.Group, seconds: float, names_all: bool) -> None:
    if group.rank == 0:
        _watch(group, seconds, names_all)
    else:
        _report(group)
