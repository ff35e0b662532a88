"""All that differs between releases of PyTorch, and the private names that may come to differ.

From 2.16 Convoy is an ordinary backend behind PyTorch's dispatcher. Before 2.14 Python cannot be
one, and until 2.16 the dispatcher's Work hides most of the backend's: there, ``Adapter`` takes the
place of the process group.
"""

import operator
import re
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any, cast

import torch
import torch.distributed as dist

RELEASE = tuple(int(number) for number in re.findall(r"\d+", torch.__version__)[:2])
_OLDEST, _SUBCLASSABLE, _DISPATCHED = (2, 9), (2, 14), (2, 16)

# The backend's operations, each with the names that PyTorch has had for it.
_OPERATIONS = {
    "all_gather_single": ["_allgather_base"],
    "all_gather_single_coalesced": ["allgather_into_tensor_coalesced"],
    "all_to_all_single": ["alltoall_base"],
    "allgather": [],
    "allgather_coalesced": [],
    "allreduce": [],
    "allreduce_coalesced": [],
    "alltoall": [],
    "broadcast": [],
    "gather": [],
    "gather_single": ["gather_into_tensor"],
    "recv": [],
    "recv_anysource": ["recvAnysource"],
    "reduce": [],
    "reduce_scatter": [],
    "reduce_scatter_single": ["_reduce_scatter_base"],
    "reduce_scatter_single_coalesced": ["reduce_scatter_tensor_coalesced"],
    "scatter": [],
    "send": [],
}

_NEEDED = [
    "_C._current_autograd_node",
    "_C._current_graph_task_id",
    "_C._distributed_c10d.Backend.Options",
    "_C._dynamo.eval_frame._FrameAction.SKIP",
    "_C._dynamo.eval_frame._FrameExecStrategy",
    "_C._dynamo.eval_frame.set_code_exec_strategy",
    "_C._nn.flatten_dense_tensors",
    "_C._nn.unflatten_dense_tensors",
    "_C.fork",
    "_foreach_copy_",
    "autograd._profiler_enabled",
    "autograd._record_function_with_args_enter",
    "ops.profiler._call_end_callbacks_on_jit_fut",
]


def _obstacle() -> str | None:
    """A release that is newer than Convoy is served if it has all that Convoy uses."""
    if RELEASE < _OLDEST:
        return "the oldest that it serves is {}.{}".format(*_OLDEST)
    if not dist.is_available():
        return "it was built without torch.distributed"
    renamed = [f"_C._distributed_c10d.Backend.{name}" for name in _OPERATIONS]
    for name in _NEEDED + (renamed if RELEASE >= _DISPATCHED else []):
        try:
            operator.attrgetter(name)(torch)
        except AttributeError:
            return f"it has no torch.{name}; look for a newer Convoy"
    return None


if obstacle := _obstacle():
    raise ImportError(f"Convoy cannot serve PyTorch {torch.__version__}: {obstacle}")

_autograd: Any = torch.autograd
_c10d: Any = torch._C._distributed_c10d
_nn: Any = torch._C._nn
_python_c10d: Any = dist.distributed_c10d
Future = torch.futures.Future[list[torch.Tensor]]

if TYPE_CHECKING or RELEASE < _SUBCLASSABLE:

    class BackendBase:
        def __init__(self, rank: int, size: int) -> None:
            pass

else:
    BackendBase = _c10d.Backend


# ---- Private names ----


def hide_from_compiler(function: Callable[..., Any]) -> None:
    """torch.compile would trace it, and all that it calls, when C++ calls back into Python.

    torch.compiler.disable does the same, but takes seconds to import and slows every call.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def flatten(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Their elements, in new memory."""
    flat: torch.Tensor = _nn.flatten_dense_tensors(tensors)
    return flat.clone() if len(tensors) == 1 else flat


def unflatten(flat: torch.Tensor, like: list[torch.Tensor]) -> list[torch.Tensor]:
    parts: list[torch.Tensor] = list(_nn.unflatten_dense_tensors(flat, like))
    return parts


is_profiling: Callable[[], bool] = _autograd._profiler_enabled


def record_until(ended: Future, title: str, inputs: list[torch.Tensor]) -> Future:
    """Begins a range in the profiler. The result is complete once the range has been closed."""
    record = _autograd._record_function_with_args_enter(title, *inputs)
    closed: Future = torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(
        record, ended
    )
    return closed


def make_future(devices: list[Any]) -> tuple[Future, Future]:
    """The future to complete, and the one to hand out."""
    promise: Future = torch.futures.Future(devices=devices)
    if hasattr(promise, "_set_exception"):
        return promise, promise
    # C++ sees an exception as an error only if a callback raised it.
    return promise, promise.then(lambda outcome: outcome.value())


def typed_future(tensors: list[torch.Tensor]) -> Future:
    """A complete future whose value C++ sees as a list of tensors, not as a Python object."""
    return cast(Future, torch._C.fork(lambda: tensors))


def factor_of(op: Any) -> Any:
    """Of PREMUL_SUM. Only newer releases have an attribute for it."""
    return op.__getstate__()[1]


def backend_options(timeout: timedelta) -> Any:
    if RELEASE < _SUBCLASSABLE:
        return None
    return _c10d.Backend.Options("convoy", timeout)


def backend_in(process_group: dist.ProcessGroup) -> BackendBase | None:
    if isinstance(process_group, Adapter):
        return cast(BackendBase, process_group.backend)
    for device in process_group._device_types:
        backend = process_group._get_backend(device)
        backend = getattr(backend, "wrapped_pg", backend)  # under TORCH_DISTRIBUTED_DEBUG=DETAIL
        if isinstance(backend, BackendBase) and backend.name() == "convoy":  # type: ignore[attr-defined]
            return backend
    return None


# ---- Before 2.16 ----


def _device_of(argument: Any) -> torch.device | None:
    if isinstance(argument, torch.Tensor):
        return argument.device
    if isinstance(argument, list):
        return next(filter(None, map(_device_of, argument)), None)
    return None


class Adapter(dist.ProcessGroup):
    """Passes calls to the backend, or for devices that are not Convoy's to the group ``others``."""

    def __init__(self, backend: Any, store: Any, devices: list[str], others: Any = None) -> None:
        super().__init__(backend.group.rank, backend.group.size)  # type: ignore[call-arg, unused-ignore]
        self.backend = backend
        self._store = store
        self._devices = devices
        self._others = others
        self._name = self._description = ""
        registered = backend if RELEASE >= _SUBCLASSABLE else None
        for name in devices:
            self._register_backend(torch.device(name), self.BackendType.CUSTOM, registered)
        self._set_default_backend(self.BackendType.CUSTOM)
        for device in others._device_types if others else []:
            other = others._get_backend(device)
            kind = dist.Backend.backend_type_map.get(other.name(), self.BackendType.UNDEFINED)
            self._register_backend(device, kind, other)

    def _is_others(self, device: torch.device | None) -> bool:
        return self._others is not None and device is not None and device.type not in self._devices

    def _server(self, device: torch.device | None) -> Any:
        return self._others if self._is_others(device) else self.backend

    def _get_backend(self, device: torch.device) -> Any:
        return self._others._get_backend(device) if self._is_others(device) else self.backend

    def getBackendName(self) -> str:
        return "convoy"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> Any:
        return self._store

    def barrier(self, opts: Any = None) -> Any:
        return self._server(getattr(opts, "device", None)).barrier(opts)

    def monitored_barrier(self, timeout: timedelta, wait_all_ranks: bool = False) -> None:
        self._server(torch.device("cpu")).monitored_barrier(timeout, wait_all_ranks)

    def _start_coalescing(self, device: torch.device) -> None:
        if self._is_others(device):
            self._others._start_coalescing(device)
        else:
            self.backend.start_coalescing()

    def _end_coalescing(self, device: torch.device) -> Any:
        if self._is_others(device):
            return self._others._end_coalescing(device)
        return self.backend.end_coalescing()

    def set_timeout(self, timeout: timedelta) -> None:
        for server in filter(None, (self._others, self.backend)):
            server.set_timeout(timeout)

    def shutdown(self) -> None:
        for server in filter(None, (self._others, self.backend)):
            server.shutdown()

    def abort(self) -> None:
        for server in filter(None, (self._others, self.backend)):
            server.abort()

    def split_group(
        self,
        ranks: list[int],
        timeout: timedelta | None = None,
        opts: Any = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: list[torch.device] | None = None,
    ) -> Any:
        chosen = device_types or self._device_types
        ours = [device.type for device in chosen if not self._is_others(device)]
        others = None
        if len(ours) < len(chosen):
            others = self._others.split_group(
                ranks, timeout=timeout, opts=opts, group_name=group_name, group_desc=group_desc
            )
        if not ours:
            return others
        backend = self.backend.subgroup(ranks, timeout)
        if backend is None:
            return None
        part = Adapter(backend, _c10d.PrefixStore(f"{group_name}/", self._store), ours, others)
        part.setGroupName(group_name or f"{self._name}:split:{ranks}")
        part.setGroupDesc(group_desc or f"{self._description}:split")
        return part


def _forwarder(operation: str, name: str) -> Callable[..., Any]:
    def forward(self: Adapter, *arguments: Any, **keywords: Any) -> Any:
        if self._others is not None and self._is_others(_device_of(list(arguments))):
            spelling = "recv_anysource" if name == "recvAnysource" else name
            return getattr(self._others, spelling)(*arguments, **keywords)
        return getattr(self.backend, operation)(*arguments, **keywords)

    hide_from_compiler(forward)
    return forward


for _operation, _aliases in _OPERATIONS.items():
    for _name in (_operation, *_aliases):
        setattr(Adapter, _name, _forwarder(_operation, _name))


def _make_others(backends: str, options: Any, caller: dict[str, Any]) -> Any:
    """PyTorch makes only groups that it also lists, so this one is taken off its lists again."""
    name = f"{options.group_id}:beside-convoy"
    others, _ = _python_c10d._new_process_group_helper(
        options.group_size,
        options.group_rank,
        options.global_ranks_in_group,
        dist.Backend(backends),
        options.store,
        name,
        backend_options=caller["backend_options"],
        timeout=options.timeout,
        device_id=caller["device_id"],
    )
    world = _python_c10d._world
    for table in (world.pg_map, world.pg_names, world.pg_backend_config, world.pg_to_tag):
        del table[others]
    for groups in world.tags_to_pg.values():
        groups[:] = [group for group in groups if group is not others]
    _c10d._unregister_process_group(name)
    return others


# ---- From 2.16 ----


class _Named(dist.ProcessGroup):
    """An ordinary process group, which would tell DDP and others that its backend is "custom"."""

    def __init__(self, backend: Any, options: Any) -> None:
        usual = options.process_group
        super().__init__(usual.get_group_store(), options.group_rank, options.group_size)
        self._set_default_backend(self.BackendType.CUSTOM)
        self.bound_device_id = usual.bound_device_id
        for name in dist.Backend.backend_capability["convoy"]:
            self._register_backend(torch.device(name), self.BackendType.CUSTOM, backend)

    def getBackendName(self) -> str:
        return "convoy"


def present(backend: Any, options: Any) -> Any:
    """What the function that is registered with PyTorch, which must be the caller, returns."""
    # Given a process group, PyTorch drops the rest of "cpu:convoy,cuda:nccl" without a word, and it
    # tells a backend nothing of the others. The only place to look is its frame.
    caller = sys._getframe(2).f_locals
    if RELEASE >= _DISPATCHED:
        is_wrapped = _c10d.get_debug_level() == _c10d.DebugLevel.DETAIL  # only a backend can be
        is_alone = caller.get("backend") == "convoy"
        return _Named(backend, options) if is_alone and not is_wrapped else backend
    served = caller["backend_config"].get_device_backend_map()
    ours = [device for device, name in served.items() if name == "convoy"]
    theirs = ",".join(f"{device}:{name}" for device, name in served.items() if name != "convoy")
    others = _make_others(theirs, options, caller) if theirs else None
    return Adapter(backend, caller["prefix_store"], ours, others)
