"""Ranked members that run collectives together."""

import math
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, Self, TypeVar, cast, get_args

from convoy import _core
from convoy._data import Tensor, as_tuple
from convoy._errors import ArgumentError
from convoy._message import Message
from convoy._refusal import collective
from convoy._request import Envelope, Operations, Request, milliseconds, to_envelope

if TYPE_CHECKING:
    from convoy._member import Member

Done = TypeVar("Done")
Received = TypeVar("Received")
# In convoy_op's order
Op = Literal["sum", "avg", "prod", "min", "max", "and", "or", "xor", "land", "lor", "lxor"]
Counts = Iterable[int] | None

_OPS = {name: number for number, name in enumerate(get_args(Op), 1)}
_ANY_RANK, _NO_RANK, _NO_COLOR = -1001, -1002, -1

# As in collectives.c
_ALLREDUCE, _REDUCE, _BROADCAST, _BARRIER = range(4)
_ALLGATHER, _REDUCE_SCATTER, _GATHER, _SCATTER, _ALLTOALL, _SCAN, _EXCLUSIVE_SCAN = range(4, 11)


def _op(name: Op) -> int:
    if name not in _OPS:
        raise ArgumentError(f"argument `op` is {name!r}, but must be one of {', '.join(_OPS)}")
    return _OPS[name]


def _counts(counts: Counts) -> bytes | None:
    return None if counts is None else array("q", counts).tobytes()


def _given(number: int | None, otherwise: int, argument: str) -> int:
    """C's stand-ins for None are negative, and a caller's negative number must not pass for one."""
    if number is not None and number < 0:
        raise ArgumentError(f"argument `{argument}` is {number}, but must be 0 or more, or None")
    return otherwise if number is None else number


@dataclass(frozen=True, slots=True)
class Verdict:
    """What a commit decided, true if it committed. ``removed`` counts the retired and the lost."""

    committed: bool
    retired: bool
    epoch: int
    entered: int
    removed: int

    def __bool__(self) -> bool:
        return self.committed


@dataclass(frozen=True, slots=True)
class Counters:
    """What a member has done with a peer or in a group. ``waited`` is in seconds."""

    messages_sent: int
    messages_received: int
    collectives: int
    bytes_sent: int
    bytes_received: int
    waited: float


class Straggler(NamedTuple):
    """``lag`` is how many seconds longer than this rank the others have waited, on average."""

    rank: int
    lag: float


class Edge(NamedTuple):
    """One send or receive of a plan. With no rank, for a missing neighbour, it is skipped."""

    tensor: Tensor
    rank: int | None
    tag: int = 0


class Plan:
    """An exchange that is run many times. It keeps its tensors until it is freed or dropped."""

    def __init__(self, handle: _core.Handle) -> None:
        self._handle = handle

    def start(self) -> None:
        self._handle.start_plan()

    def wait(self) -> None:
        self._handle.wait_plan()

    def free(self) -> None:
        self._handle.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.free()


class GroupOperations(Operations, Generic[Done, Received]):
    """The tensor that is read comes first. A ``whole`` holds one part for each rank, in row-major
    order; ``counts`` has their numbers of elements, unless they are equal."""

    def _run(self, kind: int, *arguments: Any) -> Done:
        returned = self._handle.collective(self._starts, kind, *arguments)
        return cast(Done, self._finish(returned))

    @collective
    def allreduce(self, tensor: Tensor, out: Tensor | None = None, *, op: Op = "sum") -> Done:
        """Gives every rank the same bits, in ``out`` or else in place."""
        if out is None:
            return self._run(_ALLREDUCE, None, tensor, _op(op))
        return self._run(_ALLREDUCE, tensor, out, _op(op))

    @collective
    def allreduce_list(
        self, tensors: Iterable[Tensor], out: Iterable[Tensor] | None = None, *, op: Op = "sum"
    ) -> Done:
        """As ``allreduce`` for each, but one collective in which small ones travel together."""
        read, written = as_tuple(tensors), None if out is None else as_tuple(out)
        if written is None:
            read, written = (), read
        elif len(written) != len(read):
            raise ArgumentError(f"argument `out` has {len(written)} tensors, not {len(read)}")
        returned = self._handle.allreduce_list(self._starts, read, written, _op(op))
        return cast(Done, self._finish(returned))

    @collective
    def reduce(
        self, tensor: Tensor, out: Tensor | None = None, *, root: int, op: Op = "sum"
    ) -> Done:
        """As ``allreduce``, but only ``root`` gets the result."""
        if root != self._handle.rank():
            return self._run(_REDUCE, tensor, None, _op(op), root)
        return self._run(_REDUCE, tensor, tensor if out is None else out, _op(op), root)

    @collective
    def scan(
        self, tensor: Tensor, out: Tensor | None = None, *, op: Op = "sum", exclusive: bool = False
    ) -> Done:
        """Reduces over the ranks up to this one, or if ``exclusive`` over those before it."""
        kind = _EXCLUSIVE_SCAN if exclusive else _SCAN
        if out is None:
            return self._run(kind, None, tensor, _op(op))
        return self._run(kind, tensor, out, _op(op))

    @collective
    def broadcast(self, tensor: Tensor, *, root: int) -> Done:
        if root == self._handle.rank():
            return self._run(_BROADCAST, tensor, None, 0, root)
        return self._run(_BROADCAST, None, tensor, 0, root)

    @collective
    def barrier(self) -> Done:
        return self._run(_BARRIER, None, None)

    @collective
    def allgather(self, part: Tensor, whole: Tensor, *, counts: Counts = None) -> Done:
        return self._run(_ALLGATHER, part, whole, 0, 0, None, _counts(counts))

    @collective
    def reduce_scatter(
        self, whole: Tensor, part: Tensor, *, counts: Counts = None, op: Op = "sum"
    ) -> Done:
        return self._run(_REDUCE_SCATTER, whole, part, _op(op), 0, _counts(counts))

    @collective
    def gather(
        self, part: Tensor, whole: Tensor | None, *, root: int, counts: Counts = None
    ) -> Done:
        """Only ``root`` needs a ``whole``."""
        return self._run(_GATHER, part, whole, 0, root, None, _counts(counts))

    @collective
    def scatter(
        self, whole: Tensor | None, part: Tensor, *, root: int, counts: Counts = None
    ) -> Done:
        """Only ``root`` needs a ``whole``."""
        return self._run(_SCATTER, whole, part, 0, root, _counts(counts))

    @collective
    def alltoall(
        self, tensor: Tensor, out: Tensor, *, counts: Counts = None, out_counts: Counts = None
    ) -> Done:
        """Part j of rank i's ``tensor`` becomes part i of rank j's ``out``."""
        return self._run(_ALLTOALL, tensor, out, 0, 0, _counts(counts), _counts(out_counts))

    def send(self, tensor: Tensor, to: int, *, tag: int = 0) -> Done:
        """Sends to a rank, in a tag space of the group's own."""
        if to < 0:  # it might pass for C's "no rank"
            raise ArgumentError(f"argument `to` is {to}, but must be 0 or more")
        return cast(Done, self._finish(self._handle.group_send(self._starts, to, tag, tensor)))

    def recv_into(
        self, tensor: Tensor, source: int | None = None, *, tag: int | None = None
    ) -> Received:
        """Receives from a rank. None is any source or tag."""
        rank = _given(source, _ANY_RANK, "source")
        returned = self._handle.group_recv(self._starts, rank, tag, tensor)
        return cast(Received, self._finish(returned, to_envelope))


class Group(GroupOperations[None, Envelope]):
    """A lost member breaks it until ``commit``, the one call in which its membership changes. It
    lasts until ``free``, the end of its ``with`` block, or its member's leaving."""

    def __init__(self, handle: _core.Handle, member: "Member") -> None:
        super().__init__(handle, False)
        self.member = member
        self.start: GroupOperations[Request[None], Request[Envelope]]
        self.start = GroupOperations(handle, True)

    @property
    def rank(self) -> int:
        """-1 once this member is out of the group."""
        return self._handle.rank()

    @property
    def size(self) -> int:
        return self._handle.size()

    @property
    def ids(self) -> list[int]:
        """The members' ids, by rank."""
        return [self._handle.id_of(rank) for rank in range(self.size)]

    def probe(
        self, source: int | None = None, *, tag: int | None = None, timeout: float | None = None
    ) -> Message:
        """As ``Member.probe``, but by rank."""
        rank = _given(source, _ANY_RANK, "source")
        return Message(*self._handle.group_probe(rank, tag, milliseconds(timeout)))

    def counters(self) -> Counters:
        """This member's, since the group's membership last changed."""
        return Counters(*self._handle.group_counters())

    @collective
    def straggler(self) -> Straggler | None:
        """Collective. The rank for which the others have waited most, if any."""
        rank, lag = self._handle.straggler()
        return None if rank < 0 else Straggler(rank, lag)

    @collective
    def split(self, color: int | None, *, key: int = 0, name: str | None = None) -> "Group | None":
        """Collective. Members of one color form a group, ranked by ``key`` and then as here."""
        handle = self._handle.split(name, _given(color, _NO_COLOR, "color"), key)
        return None if handle is None else Group(handle, self.member)

    @collective
    def to_mpi(self) -> Any:
        """Collective. An mpi4py communicator of the present members, which the caller frees."""
        from mpi4py import MPI

        return MPI.Intracomm.f2py(self._handle.to_mpi())

    def plan(self, sends: Iterable[Edge], receives: Iterable[Edge]) -> Plan:
        """Checks and keeps an exchange, such as that of a grid's halos. Nobody else takes part."""
        sent, received = (
            tuple((_given(edge.rank, _NO_RANK, "rank"), edge.tag, edge.tensor) for edge in edges)
            for edges in (sends, receives)
        )
        return Plan(self._handle.create_plan(sent, received))

    @collective
    def commit(self, ok: bool = True) -> Verdict:
        """Collective. Ends a step, with one verdict for all. No retry helps if it raises."""
        return Verdict(*self._handle.commit(ok))

    def retire(self) -> None:
        """Asks to be dropped at the next commit, which costs the others no step."""
        self._handle.retire()

    @property
    def sync_needed(self) -> bool:
        """Whether any member lacks the state. The same on all, and constant between commits."""
        return self._handle.sync_needed()

    @collective
    def sync_state(self, tensors: Iterable[Tensor]) -> None:
        """Collective. Copies to the members that lack the state; they hold it after a commit."""
        self._handle.sync_state(as_tuple(tensors))

    def set_timeout(self, timeout: float | None) -> None:
        """Seconds that this member waits for a live one in the group's collectives and commits.
        None brings back the job's setting."""
        if timeout is not None and not timeout > 0:
            raise ArgumentError(f"argument `timeout` is {timeout}, but must be above 0, or None")
        self._handle.set_timeout(0 if timeout is None else math.ceil(min(timeout * 1000, 2**62)))

    def free(self, timeout: float | None = None) -> None:
        """Unless this member retired first, those that go on using the group find it lost.

        If it only sent in the last collective, it waits up to ``timeout`` seconds for the others to
        come to that, to hear of a mismatch.
        """
        self._handle.release(milliseconds(timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.free()
