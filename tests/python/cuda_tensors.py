"""A program that sends GPU tensors through both of DLPack's ways, on the stand-in for the driver.

The stand-in runs a stream only when somebody waits for it. So a tensor whose upload is queued on a
stream arrives right only if Convoy was told of that stream.
"""

import ctypes
from ctypes import (
    POINTER,
    PYFUNCTYPE,
    byref,
    c_int,
    c_int64,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
)

import numpy

import convoy
from support import PATIENCE, found, on_each

cuda = ctypes.CDLL("libcuda.so.1")
make_capsule = PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


def call(name, *arguments):
    assert getattr(cuda, name)(*arguments) == 0, name


class Export(ctypes.Structure):
    """DLManagedTensorVersioned"""

    _fields_ = (
        ("version", c_uint32 * 2),
        ("context_deleter_and_flags", c_uint64 * 3),
        ("data", c_void_p),
        ("device", c_int * 2),
        ("ndim", c_int),
        ("dtype", ctypes.c_uint8 * 4),
        ("shape", POINTER(c_int64)),
        ("strides_and_offset", c_uint64 * 2),
    )


class Vector:
    """float32 elements on a GPU, which are uploaded on the default stream."""

    def __init__(self, values, device):
        self.context, self.data, self.device = c_void_p(), c_void_p(), device
        self.pinned, self.size = c_void_p(), c_size_t(4 * len(values))
        call("cuDevicePrimaryCtxRetain", byref(self.context), device)
        call("cuCtxSetCurrent", self.context)
        call("cuMemAlloc_v2", byref(self.data), self.size)
        call("cuMemHostAlloc", byref(self.pinned), self.size, 3)
        memory = (ctypes.c_float * len(values)).from_address(self.pinned.value)
        self.host = numpy.ctypeslib.as_array(memory)
        self.host[:] = values
        self.stream = self.make_stream()
        call("cuMemcpyAsync", self.data, self.pinned, self.size, self.stream)
        shape = ctypes.pointer(c_int64(len(values)))
        self.export = Export((1, 0), (0, 0, 0), self.data, (2, device), 1, (2, 32, 1, 0), shape)

    def make_stream(self):
        return c_void_p()

    def __dlpack__(self, *, max_version, stream=-1):
        assert stream is None
        return make_capsule(ctypes.addressof(self.export), b"dltensor_versioned", None)

    def download(self):
        call("cuCtxSetCurrent", self.context)
        call("cuMemcpyAsync", self.pinned, self.data, self.size, self.stream)
        call("cuStreamSynchronize", self.stream)
        return self.host


current_streams = {}


@PYFUNCTYPE(c_int, ctypes.py_object, POINTER(c_void_p))
def export(vector, result):
    result[0] = ctypes.addressof(vector.export)
    return 0


@PYFUNCTYPE(c_int, c_int, c_int, POINTER(c_void_p))
def current_stream(device_type, device, result):
    result[0] = current_streams[device]
    return 0


# DLPackExchangeAPI, of version 1
TABLE = (c_void_p * 7)(
    1, 0, 0, ctypes.cast(export, c_void_p), 0, 0, ctypes.cast(current_stream, c_void_p)
)


class StreamedVector(Vector):
    """As PyTorch's tensors, it has a table for exchange, and a current stream for each device."""

    __dlpack_c_exchange_api__ = make_capsule(ctypes.addressof(TABLE), b"dlpack_exchange_api", None)

    def make_stream(self):
        stream = current_streams[self.device] = c_void_p()
        call("cuStreamCreate", byref(stream), 1)  # CU_STREAM_NON_BLOCKING
        return stream


def exchange(member):
    values = numpy.arange(50_000, dtype="float32")
    for kind in (Vector, StreamedVector):
        vector = kind(values + member.id, device=2 + member.id)
        member.world.allreduce(vector)
        assert (vector.download() == 2 * values + 1).all()

        if member.id == 0:
            member.send({"on the GPU": kind(values, device=4), "here": values[:2]}, 1)
        else:
            data = member.recv()
            assert (data["on the GPU"] == values).all() and data["here"].tolist() == [0, 1]
    member.world.barrier()
    member.leave()


def publish_and_fetch():
    values = numpy.arange(500_000, dtype="float32")
    with (
        convoy.create(role="learner", secret="s") as learner,
        convoy.join(learner.address, secret="s") as collector,
    ):
        published, feed = learner.publisher("weights"), collector.subscribe("learner", "weights")
        version = published.publish({"layer": StreamedVector(values, device=1)})
        into = {"layer": StreamedVector(0 * values, device=5)}
        feed.fetch(into=into, timeout=PATIENCE)
        assert feed.version == version and (into["layer"].download() == values).all()


if __name__ == "__main__":
    call("cuInit", 0)
    on_each(found(2), exchange)
    publish_and_fetch()
