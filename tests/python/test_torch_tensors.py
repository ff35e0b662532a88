"""PyTorch's tensors in Convoy's own calls."""

import weakref

import pytest

import convoy

torch = pytest.importorskip("torch", reason="no PyTorch")

DTYPES = "bool int8 uint16 int64 float16 bfloat16 float32 complex64"
if torch.__version__ >= "2.10":  # before that, PyTorch does not export them
    DTYPES += " float8_e4m3fn float8_e5m2"


def test_every_dtype_arrives_as_it_was(member):
    sent = {name: torch.arange(6).view(2, 3).T.to(getattr(torch, name)) for name in DTYPES.split()}
    member.send(sent, member.id)
    arrived = member.recv(library=torch, device="cpu")
    assert list(arrived) == list(sent)
    for name, tensor in sent.items():
        assert (arrived[name].dtype, arrived[name].tolist()) == (tensor.dtype, tensor.tolist())


def test_a_message_that_numpy_cannot_hold_stays_claimed(member):
    member.send(torch.ones(2, dtype=torch.bfloat16), member.id)
    message = member.probe()
    with pytest.raises(convoy.UnsupportedError, match="numpy has no bfloat16"):
        message.recv()
    assert message.recv(library=torch).tolist() == [1, 1]


def test_a_parameter_is_written_in_place(member):
    parameter = torch.nn.Parameter(torch.zeros(2, 2))
    member.send(torch.tensor([1.0, 2.0]), member.id)
    member.recv_into(parameter[:, 1])
    assert parameter.tolist() == [[0, 1], [0, 2]]


def test_memory_lives_as_long_as_its_request(member):
    tensor = torch.arange(1 << 18)
    alive = weakref.ref(tensor.untyped_storage())
    request = member.start.send(tensor, member.id)
    tensor.data = torch.zeros(1, dtype=torch.int64)  # as Module.to() does
    del tensor
    assert alive() is not None
    assert member.recv()[-1] == (1 << 18) - 1
    request.wait()
    assert alive() is None


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.tensor([1j]).conj(),
        lambda: torch.tensor([1j]).conj().imag,
        lambda: torch.eye(2).to_sparse(),
        lambda: torch.zeros(4, device="meta")[1:],
        lambda: torch.Tensor._make_wrapper_subclass(Wrapper, (4,), (1,), storage_offset=8),
    ],
    ids=["conjugated", "negated", "sparse", "meta", "wrapper"],
)
def test_a_tensor_whose_memory_is_not_its_elements_is_refused(member, make):
    tensor = make()
    with pytest.raises((RuntimeError, BufferError, TypeError, ValueError)) as caught:
        member.send(tensor, member.id)
    assert "\n" not in str(caught.value)


class Wrapper(torch.Tensor):
    """Has no memory of its own, as a DTensor has none."""

    @classmethod
    def __torch_dispatch__(cls, *arguments):
        return torch.Tensor._make_wrapper_subclass(Wrapper, (4,), (1,), storage_offset=8)
