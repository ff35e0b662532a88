"""A value arrives as it was sent, or is refused by name."""

import enum
import json
import math
import os
import pickle
import re
import struct
import sys
import time
import types
from collections import Counter, OrderedDict, UserDict, defaultdict, namedtuple
from dataclasses import dataclass, field, make_dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy
import pytest
from numpy.testing import assert_array_equal

import convoy
from support import SOURCE, on_each

T = TypeVar("T")
MAX_META = int(re.search(r"MAX_META (\d+)", (SOURCE / "include/convoy.h").read_text())[1])
Point = namedtuple("Point", "x y")


class Step(NamedTuple):
    reward: float
    done: bool = False


@dataclass
class Batch:
    inputs: object
    notes: list = field(default_factory=list)


class Index:
    @dataclass(frozen=True, slots=True, order=True)
    class Key:
        shard: int


@dataclass
class Box(Generic[T]):
    content: T


class Color(enum.Enum):
    RED = (255, 0, 0)

    def brightness(self):
        return sum(self.value)


Level = enum.IntEnum("Level", "LOW HIGH")
Mode = enum.StrEnum("Mode", "TRAIN")
Access = enum.Flag("Access", "READ WRITE RUN")
Bits = enum.IntFlag("Bits", "ONE")
CONTENTS = {dict: {1: 2}, OrderedDict: {1: 2}, Counter: "aab", list: [1], tuple: [1], int: 2**70}
CONTENTS |= {str: "text", bytes: b"\n\0", float: -0.0}
SUBCLASSES = {base: type(f"Own{base.__name__}", (base,), {}) for base in CONTENTS}
globals().update({cls.__name__: cls for cls in SUBCLASSES.values()})


def carried(member, data, **options):
    request = member.start.send(data, member.id)
    arrived = member.recv(**options)
    request.wait()
    return arrived


def labelled(data):
    data.label = ("any", 1)
    return data


def reordered():
    ordered = OrderedDict(a=1, b=2)
    ordered.move_to_end("a")
    return ordered


def from_bits(bits):
    return struct.unpack("<d", struct.pack("<Q", bits))[0]


VALUES = {
    "floats": [-0.0, 1.0, 5e-324, 0.1, math.inf, -math.inf],
    "NaNs": [math.nan, -math.nan, from_bits(0x7FF8_0000_DEAD_BEEF)],
    "integers": [0, True, -(2**64), 2**64 - 1, 7**20_000, -(7**20_000)],
    "surrogates": ["\ud83d\ude00", "\U0001f600", "\udc80", '\n\0"\\\u2028'],
    "bytes": [b"", b"\n", bytes(range(256)), b" "],
    "keys": {1: 0, "1": 0, 1.5: 0, None: 0, b"1": 0, (1, (2,)): 0, math.nan: 0, Index.Key(1): 0},
    "ordered": labelled(reordered()),
    "default": [defaultdict(list, a=[1]), defaultdict(None), defaultdict(Counter)],
    "counter": Counter(a=-1, b=0),
    "named": [Point(1, 2), Step(0.5)],
    "dataclass": labelled(Batch(Index.Key(3), [Point(1, 2)])),
    "enums": [Color.RED, Level.HIGH, Mode.TRAIN, Access.READ | Access.RUN, Access(0), Bits(7)],
    "NumPy numbers": [numpy.dtype(code).type(1) for code in "?bBhHiIlLqQefdFD"],
    "NumPy times": [numpy.datetime64("2001-02-03", "ns"), numpy.timedelta64(3, "25s")],
    "NumPy text": [numpy.str_("é"), numpy.bytes_(b"a")],
    "NumPy alone": numpy.float32(0.1),
    "of C": os.terminal_size((80, 24)),
    **{cls.__name__: labelled(cls(CONTENTS[base])) for base, cls in SUBCLASSES.items()},
}


def everything_about(data):
    """Pickle records each type, attribute and bit. Its memo would add which strings are one."""
    recorded = []
    pickler = pickle.Pickler(types.SimpleNamespace(write=recorded.append))
    pickler.fast = True
    pickler.dump(data)
    return b"".join(recorded)


@pytest.mark.parametrize("name", VALUES)
def test_a_value_arrives_as_it_was(member, name):
    assert everything_about(carried(member, VALUES[name])) == everything_about(VALUES[name])


def test_a_generic_dataclass_arrives(member):
    assert carried(member, Box[int](1)) == Box(1)


def test_what_was_shared_is_shared(member):
    inner = [numpy.arange(3)]
    first, second, equal, batch = carried(member, [inner, inner, [*inner], Batch(inner)])
    assert first is second is batch.inputs
    assert equal is not first
    assert equal[0] is first[0]
    for _ in range(100):  # 2**100 lists, were they copied
        inner = [inner, inner]
    left, right = carried(member, inner)
    assert left is right


@pytest.mark.filterwarnings("ignore:the matrix subclass")
def test_a_matrix_stays_one(member):
    matrix = numpy.matrix([[1, 2], [3, 4]])
    for arrived in carried(member, matrix), carried(member, [matrix])[0]:
        assert (arrived * arrived).tolist() == [[7, 10], [15, 22]]


def test_a_mapped_file_is_an_array(member, tmp_path):
    mapped = numpy.memmap(tmp_path / "file", "i", "w+", shape=2)
    mapped[:] = 5
    assert carried(member, [mapped])[0].tolist() == [5, 5]
    member.send(mapped, member.id)
    member.recv_into(mapped[::-1])


class Metres(numpy.ndarray):
    def __array_finalize__(self, original):
        self.unit = "m"


class Tagged(numpy.ndarray):
    pass


class Attributes(dict):
    def __init__(self):
        self.__dict__ = self


@dataclass
class Failure(Exception):
    code: int


def cyclic():
    batch = Batch(None)
    batch.notes.append(batch)
    return batch


def deep():
    data = []
    for _ in range(100_000):
        data = [data]
    return data


REFUSED = {
    "'object'": object,
    "'set'": set,
    "'complex'": complex,
    "'builtin_function_or_method'": lambda: print,
    "'type'": lambda: Batch,
    "UserDict": UserDict,
    "mappingproxy": lambda: types.MappingProxyType({}),
    "struct_time": time.gmtime,
    "Failure": lambda: Failure(1),
    "defaultdict.*factory": lambda: defaultdict(lambda: 1),
    "Attributes.*own __dict__": Attributes,
    "Batch.*contains itself": cyclic,
    "list.*too deeply": deep,
    "longdouble": lambda: numpy.longdouble(1),
    "void": lambda: numpy.zeros(1, "i,f")[0],
    "MaskedArray.*mask": lambda: numpy.ma.array([1.0, 2.0], mask=[0, 1]),
    "MaskedConstant": lambda: numpy.ma.masked,
    "Metres": lambda: numpy.zeros(2).view(Metres),
    "Tagged": lambda: numpy.zeros(2).view(Tagged),
    "byte order": lambda: numpy.arange(3, dtype=">i4"),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_would_change_is_refused_by_name(member, reason):
    for data in REFUSED[reason](), [REFUSED[reason]()]:
        with pytest.raises((TypeError, BufferError), match=reason):
            member.send(data, member.id)
    assert carried(member, "the next") == "the next"


CALLS = {
    "allreduce": lambda world, odd, plain: world.allreduce(odd),
    "into": lambda world, odd, plain: world.allreduce(plain, odd),
    "list": lambda world, odd, plain: world.allreduce_list([plain, odd]),
    "broadcast": lambda world, odd, plain: world.broadcast(odd, root=0),
    "allgather": lambda world, odd, plain: world.start.allgather(odd, plain),
    "sync_state": lambda world, odd, plain: world.sync_state([odd]),
    "group send": lambda world, odd, plain: world.send(odd, 0),
    "plan": lambda world, odd, plain: world.plan([convoy.Edge(odd, 0)], []),
    "send_message": lambda world, odd, plain: world.member.send_message([odd], 0),
    "recv_into": lambda world, odd, plain: world.member.start.recv_into(odd),
}


@pytest.mark.parametrize("call", CALLS)
def test_no_call_drops_a_mask_or_a_unit(member, call):
    for odd in numpy.ma.array([1.0, 2.0], mask=[0, 1]), numpy.zeros(2).view(Metres):
        with pytest.raises(TypeError, match=type(odd).__name__):
            CALLS[call](member.world, odd, numpy.zeros(2))


@pytest.mark.filterwarnings("ignore:the matrix subclass")
def test_collectives_take_subclasses_that_are_only_their_elements(worlds):
    arrays = [numpy.ones((1, 2)).view(cls) for cls in (numpy.matrix, Tagged, numpy.memmap)]
    on_each(worlds, lambda world: world.allreduce(arrays[world.rank]))
    assert [array.tolist() for array in arrays] == [[[3, 3]]] * 3


# ---- Size ----


def test_bytes_of_every_size_around_the_limit_arrive(member):
    member.send(b"", member.id)
    with member.probe() as message:
        fitting = MAX_META - len(message.meta) - len(str(MAX_META)) + 1
    for size, tensors in (fitting, 0), (fitting + 1, 1), (5 * MAX_META, 1):
        sent = numpy.random.default_rng(size).bytes(size)
        request = member.start.send(sent, member.id)
        message = member.probe()
        assert len(message.layouts) == tensors
        arrived = message.recv()
        assert type(arrived) is bytes
        assert arrived == sent
        request.wait()


def test_a_large_nest_arrives_in_the_background(pair):
    sender, receiver = pair
    sent = Batch(numpy.arange(5), ["é" * MAX_META, b"\1" * MAX_META])
    sending = sender.start.send(sent, receiver.id)
    receiving = receiver.probe().start.recv()
    assert receiving.wait() is receiving.wait()
    assert receiving.wait().notes == sent.notes
    assert_array_equal(receiving.wait().inputs, sent.inputs, strict=True)
    sending.wait()


# ---- Classes ----


def forge(member, description, tensors=()):
    text = description if isinstance(description, bytes) else json.dumps(description).encode()
    member.start.send_message(tensors, member.id, meta=b"convoy.data.1:" + text)


def test_a_class_with_code_needs_registering_and_none_of_it_runs(member, monkeypatch):
    calls = []

    @dataclass
    class Guarded:
        value: int

        def __new__(cls, *arguments):
            calls.append("new")
            return super().__new__(cls)

        def __post_init__(self):
            calls.append("init")

        def __setattr__(self, name, value):
            calls.append("set")
            super().__setattr__(name, value + 1)

    Guarded.__qualname__ = "Guarded"
    monkeypatch.setitem(globals(), "Guarded", Guarded)
    member.send(Guarded(1), member.id)
    calls.clear()
    message = member.probe()
    with pytest.raises(convoy.UnsupportedError, match=r"Guarded.*code of its own.*register"):
        message.recv()
    assert convoy.register(Guarded) is Guarded
    arrived = message.recv()
    assert (type(arrived), arrived.value, calls) == (Guarded, 2, [])


@pytest.mark.parametrize(
    "code", [lambda self: 0, property(id), staticmethod(id), classmethod(id), print]
)
def test_inherited_code_of_any_kind_counts(member, monkeypatch, code):
    child = type("Child", (type("Parent", (dict,), {"__missing__": code}),), {})
    monkeypatch.setitem(globals(), "Child", child)
    with pytest.raises(convoy.UnsupportedError, match="code of its own"):
        carried(member, child())


def test_a_local_class_arrives_once_it_is_registered(member):
    @dataclass
    class Local:
        value: int

    with pytest.raises(convoy.UnsupportedError, match=r"Local.*not loaded"):
        carried(member, Local(1))
    convoy.register(Local)
    assert carried(member, Local(1)) == Local(1)
    with pytest.raises(TypeError, match="UserDict"):
        convoy.register(UserDict)


def test_a_named_tuple_that_the_receiver_lacks_arrives_unless_it_has_code(member):
    unknown = namedtuple("Unknown", ["state", "def"], rename=True)
    arrived = carried(member, unknown(1, 2))
    assert (arrived, repr(arrived)) == ((1, 2), "Unknown(state=1, _1=2)")

    class Counting(unknown):
        def __len__(self):
            return 0

    with pytest.raises(convoy.UnsupportedError, match="Counting"):
        carried(member, Counting(1, 2))


@pytest.mark.parametrize(
    ("sent", "other", "reason"),
    [
        (Point(1, 2), namedtuple("Point", "y x"), "fields"),
        (Batch(1), make_dataclass("Batch", ["inputs"]), "fields"),
        (Batch(1), Point, "another kind"),
        (Level.HIGH, enum.IntEnum("Level", "LOW"), "no member 'HIGH'"),
        (Access.READ | Access.RUN, enum.Flag("Access", "READ"), "no member 5"),
    ],
)
def test_a_class_that_differs_at_the_receiver_is_refused(member, monkeypatch, sent, other, reason):
    member.send(sent, member.id)
    monkeypatch.setitem(globals(), type(sent).__name__, other)
    with pytest.raises(convoy.UnsupportedError, match=f"{type(sent).__name__}.*{reason}"):
        member.recv()


def test_a_name_imports_nothing(member, monkeypatch, tmp_path):
    (tmp_path / "unloaded.py").write_text("class Thing(dict): pass")
    monkeypatch.syspath_prepend(tmp_path)
    lazy = types.ModuleType("lazy")
    lazy.__getattr__ = lambda name: __import__("unloaded").Thing
    monkeypatch.setitem(sys.modules, "lazy", lazy)
    for name in "unloaded:Thing", "lazy:Thing", "os:system", "subprocess:Popen", "\x1b[2J":
        for description in ["instance", name, "dict", None, [], []], ["enum", name, "A"]:
            forge(member, description)
            with pytest.raises(convoy.UnsupportedError) as caught:
                member.recv()
            assert str(caught.value).isprintable()
    assert "unloaded" not in sys.modules


MALFORMED = [b"", b"\xff", b"{}", b"[" * 100_000, b'["bytes",3]\nab', ["bytes", -1], ["eval", "1"]]
MALFORMED += [["tensor", 1], ["tensor", -1], ["matrix", 0], ["torch", 0], ["attached"]]
MALFORMED += [["dict", 1], ["dict", ["list"], 1], ["dict", 1, 1, 1, 2], ["list", ["same", 0]]]
MALFORMED += [["int", "z"], ["float", "00"], ["scalar", "O", "00" * 8], ["scalar", "b", "0000"]]
MALFORMED += [
    ["instance", "collections:defaultdict", "defaultdict", None, ["exec"], []],
    ["instance", "collections:defaultdict", "defaultdict", None, [], []],
    ["instance", "builtins:bytes", "bytes", None, [2**40], []],
    ["instance", "builtins:set", "set", None, [], []],
    ["instance", "absent:Point", "named", ["x"], [1, 2], []],
    ["instance", "absent:exit()", "named", ["x"], [1], []],
    ["instance", f"{__name__}:Point", "tuple", ["x", "y"], [1], []],
    ["instance", f"{__name__}:Point", "named", ["x", "y"], [1, 2], ["z", 3]],
]


@pytest.mark.parametrize("description", MALFORMED, ids=range(len(MALFORMED)))
def test_a_malformed_description_is_an_error(member, description):
    forge(member, description, [numpy.zeros(1)])
    with pytest.raises(convoy.MismatchError, match="malformed"):
        member.recv()


# ---- PyTorch ----


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="no PyTorch")


def test_the_states_of_training_arrive(member, torch):
    def make():
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
        optimizer = torch.optim.Adam(model.parameters())
        return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [3])

    model, optimizer, _ = originals = make()
    model(torch.randn(3, 2)).sum().backward()
    optimizer.step()
    states = [each.state_dict() for each in originals]
    arrived = carried(member, states, library=torch)
    assert type(arrived[0]) is OrderedDict
    assert arrived[0]._metadata == states[0]._metadata
    for copy, state, original in zip(make(), arrived, states, strict=True):
        copy.load_state_dict(state)
        assert repr(copy.state_dict()) == repr(original)


def test_a_nest_keeps_what_autograd_knows_of_its_tensors(member, torch):
    weight = labelled(torch.nn.Parameter(torch.ones(2)))
    sent = [weight, torch.nn.Parameter(torch.arange(2), False), weight * 2, weight.detach(), weight]
    arrived = carried(member, sent, library=torch)
    for theirs, ours in zip(arrived, sent, strict=True):
        assert (type(theirs), theirs.requires_grad) == (type(ours), ours.requires_grad)
        assert (vars(theirs), theirs.tolist()) == (vars(ours), ours.tolist())
    assert arrived[0] is arrived[-1]
    assert_array_equal(carried(member, sent)[0], numpy.ones(2, "f"), strict=True)


def test_a_lone_parameter_fills_a_tensor(member, torch):
    member.send(torch.nn.Parameter(torch.ones(2)), member.id)
    member.recv_into(target := torch.zeros(2))
    assert target.tolist() == [1, 1]


def test_pytorchs_tuples_arrive(member, torch):
    sent = [torch.eye(2).shape, torch.eye(2).max(0)]
    arrived = carried(member, sent, library=torch)
    assert [*map(type, arrived)] == [*map(type, sent)]
    assert repr(arrived) == repr(sent)


@pytest.mark.filterwarnings("ignore")
def test_what_the_receivers_library_cannot_be_is_refused(member, torch):
    with pytest.raises(convoy.UnsupportedError, match="matrix"):
        carried(member, numpy.matrix([[1]]), library=torch)
    with pytest.raises(convoy.UnsupportedError, match="key"):
        carried(member, {torch.ones(1): 1})


TENSORS = {
    "Image": lambda torch: torch.ones(2).as_subclass(type("Image", (torch.Tensor,), {})),
    "Uninitialized": lambda torch: torch.nn.UninitializedParameter(),
    "conj": lambda torch: torch.tensor([1j]).conj(),
    "neg": lambda torch: torch.tensor([1j]).conj().imag,
    "layout|[sS]parse": lambda torch: torch.eye(2).to_sparse(),
    "layout|[cC]sr": lambda torch: torch.eye(2).to_sparse_csr(),
    "[qQ]U?[iI]nt": lambda torch: torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8),
    "is nested": lambda torch: torch.nested.nested_tensor([torch.ones(2), torch.ones(2)]),
    "nested_tensor": lambda torch: torch.nested.nested_tensor([torch.ones(2)], layout=torch.jagged),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("reason", TENSORS)
def test_a_tensor_that_would_change_is_refused_by_name(member, torch, reason):
    tensor = TENSORS[reason](torch)
    for data in tensor, [tensor]:
        with pytest.raises((TypeError, ValueError, BufferError, RuntimeError), match=reason):
            member.send(data, member.id)
