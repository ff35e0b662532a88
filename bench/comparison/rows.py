"""What is measured."""

from dataclasses import dataclass, replace
from typing import Literal

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
GIGABIT = 10**9

SIZES = (8, 4 * KIB, 64 * KIB, MIB, 16 * MIB, 128 * MIB)
SMALL_SIZES = (8, 256, 4 * KIB)

# Halfway between powers of two, and an odd number of float32 elements.
ODD_SIZES = tuple(3 * 2**power + 4 for power in range(3, 24))
DENSE = tuple(sorted({*ODD_SIZES, *(2**power for power in range(4, 23))} - {*SIZES}))
SPARSE = (256, *(3 * 2**power + 4 for power in (7, 12, 16, 20)))

# The arguments for each way of treating the send buffer.
WAYS = {"untouched": (), "rewritten": ("--rewrite",)}


@dataclass(frozen=True)
class Machine:
    """Where the ranks run."""

    ranks: int = 2
    networked: bool = False  # each rank has a host of its own
    link_rate: int = 0  # of each card, in bits per second; 0 is no limit
    cards: int = 1
    delay_us: int = 0  # one way
    busy: bool = False  # another program computes on each core

    @property
    def crowded(self) -> bool:
        return self.ranks > 2

    @property
    def path(self) -> str:
        return "tcp" if self.networked else "shm"


ONE_HOST, TWO_HOSTS = Machine(), Machine(networked=True)


@dataclass(frozen=True)
class Row:
    name: str
    title: str
    arguments: tuple[str, ...]  # of convoy-bench
    sizes: tuple[int, ...] = SIZES  # that count towards the mean
    between: tuple[int, ...] = ()  # that are searched for cliffs
    machine: Machine = ONE_HOST
    ways: tuple[str, ...] = tuple(WAYS)
    form: Literal["speed", "dtype", "link", "rate", "overlap", "scale", "matching"] = "speed"
    round_ms: int = 2

    @property
    def has_peers(self) -> bool:
        return self.form not in ("dtype", "scale")

    @property
    def is_summarised(self) -> bool:
        return self.form == "speed"

    @property
    def takes_bytes(self) -> bool:
        """Whether any number of bytes will do as a size."""
        return self.arguments[0] not in ("barrier", "halo", "matching")


def collective(name: str, title: str) -> Row:
    return Row(name, f"{title}, one host", (name,), between=SPARSE)


def crowded(ranks: int) -> Row:
    title = f"Allreduce, {ranks} ranks on 2 cores"
    # A round has to span several of the scheduler's time slices.
    return Row(
        f"allreduce-{ranks}",
        title,
        ("allreduce",),
        SIZES[:-1],
        machine=Machine(ranks),
        round_ms=8,
    )


def untouched_only(row: Row) -> Row:
    return replace(row, ways=("untouched",))


SINGLE_CALLS = ("--iterations", "1", "--warmup", "0", "--rounds", "3")

# TCP's windows and Convoy's take a few calls to open.
WARM_CALLS = ("--iterations", "2", "--warmup", "1", "--rounds", "5")

ROWS = (
    Row("allreduce", "Allreduce, one host", ("allreduce",), between=DENSE),
    Row(
        "allreduce-alloc",
        "Allreduce on `convoy_alloc` memory",
        ("allreduce", "--alloc"),
        SIZES[3:],
    ),
    Row("ping-pong", "Ping-pong, one host", ("latency",), between=DENSE),
    collective("broadcast", "Broadcast"),
    collective("reduce", "Reduce"),
    collective("allgather", "Allgather"),
    collective("reduce-scatter", "Reduce-scatter"),
    collective("alltoall", "All-to-all"),
    collective("gather", "Gather"),
    collective("scatter", "Scatter"),
    untouched_only(Row("barrier", "Barrier, one host", ("barrier",), (0,))),
    Row(
        "allreduce-tcp",
        "Allreduce over TCP",
        ("allreduce",),
        between=SPARSE,
        machine=TWO_HOSTS,
    ),
    Row(
        "ping-pong-tcp",
        "Ping-pong over TCP",
        ("latency",),
        between=SPARSE,
        machine=TWO_HOSTS,
    ),
    untouched_only(
        Row(
            "ping-pong-busy",
            "Ping-pong, with other programs busy on both cores",
            ("latency",),
            (8, 4 * KIB, 64 * KIB),
            machine=Machine(busy=True),
            round_ms=8,
        )
    ),
    crowded(4),
    crowded(8),
    untouched_only(
        Row(
            "halo",
            "Halo exchange, by the bytes in a face",
            ("halo",),
            (512, 8 * KIB, 32 * KIB, 128 * KIB),
        )
    ),
    Row(
        "bfloat16",
        "bfloat16 beside float32",
        ("allreduce", "--dtype", "bfloat16", "--vs-dtype", "float32"),
        form="dtype",
    ),
    untouched_only(
        Row(
            "link",
            "Allreduce among 4 hosts on 1 Gbit/s links",
            ("allreduce", *SINGLE_CALLS),
            (16 * MIB,),
            machine=Machine(4, networked=True, link_rate=GIGABIT),
            form="link",
        )
    ),
    untouched_only(
        Row(
            "rails",
            "Allreduce between 2 hosts with two cards of 500 Mbit/s each",
            ("allreduce", *WARM_CALLS),
            (16 * MIB,),
            machine=Machine(networked=True, link_rate=GIGABIT // 2, cards=2),
            form="link",
        )
    ),
    untouched_only(
        Row(
            "distance",
            "Allreduce between 2 hosts with a round trip of 4 ms",
            ("allreduce", *WARM_CALLS),
            (16 * MIB,),
            machine=Machine(networked=True, delay_us=2000),
            form="rate",
        )
    ),
    untouched_only(
        Row(
            "overlap",
            "Overlap between 2 hosts on 1 Gbit/s links",
            ("overlap", *SINGLE_CALLS),
            (16 * MIB,),
            machine=Machine(networked=True, link_rate=GIGABIT),
            form="overlap",
        )
    ),
    untouched_only(
        Row(
            "scale",
            "Allreduce of 1.25 GiB",
            ("allreduce", *SINGLE_CALLS),
            (160 * MIB, 1280 * MIB),
            form="scale",
        )
    ),
    untouched_only(
        Row(
            "matching",
            "Matching",
            ("matching",),
            (1, 10, 100, 1000, 10000),
            form="matching",
        )
    ),
)
