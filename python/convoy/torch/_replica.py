"""This member's copy of the model and the rest during a step: to compare, to align and to undo."""

import copy
import zlib
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

import convoy
from convoy.torch._state import Stateful
from convoy.torch._update import parameters_of
from convoy.torch._versions import flatten, unflatten

CHECKSUM_PERIOD = 8  # steps, in which the checksums cover every weight

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

_writing_buffers = torch.inference_mode  # an evaluation may have made one in that mode


def _distinct(tensors: Iterable[Tensor | None]) -> list[Tensor]:
    return list({id(tensor): tensor for tensor in tensors if tensor is not None}.values())


def _modules_of(model: nn.Module) -> list[nn.Module]:
    """As ``model.modules()``, which takes five times as long since it spells out their names."""
    found: dict[int, nn.Module] = {}
    waiting: list[nn.Module | None] = [model]
    while waiting:
        if (module := waiting.pop()) is not None and id(module) not in found:
            found[id(module)] = module
            waiting += reversed(module._modules.values())
    return list(found.values())


def _is_writable(buffer: Tensor) -> bool:
    """An expanded one is not, so it is constant."""
    return buffer.layout == torch.strided and 0 not in buffer.stride()


def _copy_of(entry: dict[str, object]) -> dict[str, object]:
    return {key: v.clone() if isinstance(v, Tensor) else v for key, v in entry.items()}


def unsaved_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Those that its ``state_dict`` omits."""
    return {
        f"{path}.{name}": buffer.detach()
        for path, module in model.named_modules()
        for name, buffer in module._buffers.items()
        if name in module._non_persistent_buffers_set
        and buffer is not None
        and _is_writable(buffer)
    }


def load_unsaved_buffers(model: nn.Module, values: dict[str, Tensor]) -> None:
    for key, buffer in unsaved_buffers(model).items():
        if (value := values.get(key)) is None:
            continue
        if value.shape == buffer.shape:
            with _writing_buffers():
                buffer.copy_(value)
        else:  # a cache that has grown
            path, _, name = key.rpartition(".")
            model.get_submodule(path)._buffers[name] = value.to(buffer, copy=True)


class Replica:
    """Made as a step begins. It copies weights only if the loop steps an optimizer itself, or
    after a loss."""

    def __init__(
        self, model: nn.Module, optimizers: Sequence[Optimizer], others: Sequence[Stateful]
    ) -> None:
        self.modules = _modules_of(model)
        self.parameters = _distinct([p for m in self.modules for p in m._parameters.values()])
        self._before = [(p._version, p.requires_grad) for p in self.parameters]
        self._slots = [(m, dict(m._buffers)) for m in self.modules if m._buffers]
        with torch.no_grad():
            self._buffers = [
                (alike, [buffer.shape for buffer in alike], flatten(alike))
                for alike in self._find_buffers()
            ]
        self._settings = [(o, [_copy_of(entry) for entry in o.param_groups]) for o in optimizers]
        self._others = [(part, copy.deepcopy(part.state_dict())) for part in others]
        self._weights: dict[int, Tensor] = {}
        self._changed: Tensor | None = None
        self._rows: list[tuple[Tensor, Tensor, Tensor]] = []  # a table, rows, their values
        self._moments: dict[Optimizer, dict[Tensor, object]] = {}

    def _find_buffers(self) -> Iterable[list[Tensor]]:
        """By dtype and device."""
        kinds: dict[object, list[Tensor]] = {}
        for buffer in _distinct([b for module in self.modules for b in module._buffers.values()]):
            if _is_writable(buffer):
                kinds.setdefault((buffer.dtype, buffer.get_device()), []).append(buffer)
        return kinds.values()

    def keep(self, optimizer: Optimizer) -> None:
        """Before it steps."""
        if optimizer not in self._moments:
            self._moments[optimizer] = {p: copy.deepcopy(s) for p, s in optimizer.state.items()}
            self.keep_weights(optimizer)

    def keep_weights(self, optimizer: Optimizer) -> None:
        if new := [p for p in parameters_of(optimizer) if id(p) not in self._weights]:
            self._changed = self.find_changed_weight()  # which a copy from now would hide
            self._weights.update((id(p), p.detach().clone()) for p in new)

    def keep_rows(self, table: Tensor, rows: Tensor) -> None:
        if id(table) not in self._weights:
            self._rows.append((table, rows, table.detach()[rows]))

    def find_changed_weight(self) -> Tensor | None:
        """One that was written to in this step, and that cannot be restored."""
        known = {*self._weights, *(id(table) for table, _, _ in self._rows)}
        for parameter, (version, _) in zip(self.parameters, self._before, strict=True):
            if parameter._version != version and id(parameter) not in known:
                return parameter
        return self._changed

    def prepare_to_undo_again(self) -> None:
        """After an undoing. The copies are in host memory, as a device may have no room."""
        self._weights = {id(p): p.detach().to("cpu", copy=True) for p in self.parameters}
        self._rows, self._moments = [], {}

    def undo(self) -> None:
        self._undo_weights()
        self._undo_the_rest()

    @torch.no_grad()
    def _undo_weights(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None
            if id(parameter) in self._weights:
                parameter.copy_(self._weights[id(parameter)])
        for table, rows, values in reversed(self._rows):
            table[rows] = values
        for optimizer, moments in self._moments.items():
            optimizer.state.clear()
            optimizer.state.update(moments)

    @torch.no_grad()
    def _undo_the_rest(self) -> None:
        for parameter, (_, required) in zip(self.parameters, self._before, strict=True):
            parameter.requires_grad_(required)
        for module, buffers in self._slots:
            for name, before in buffers.items():  # a scripted module's have no `update`
                module._buffers[name] = before
        for alike, shapes, packed in self._buffers:
            values = packed.split([shape.numel() for shape in shapes])
            for buffer, shape, value in zip(alike, shapes, values, strict=True):
                if buffer.shape != shape:  # as a quantiser's observer makes it
                    buffer.resize_(shape)
                with _writing_buffers():
                    buffer.copy_(value.view(shape))
        for part, state in self._others:
            part.load_state_dict(copy.deepcopy(state))
            if isinstance(part, GradScaler) and part.is_enabled():
                part._per_optimizer_states.clear()
        for optimizer, entries in self._settings:
            for added in optimizer.param_groups[len(entries) :]:
                for parameter in added["params"]:
                    optimizer.state.pop(parameter, None)
            del optimizer.param_groups[len(entries) :]
            for entry, settings in zip(optimizer.param_groups, entries, strict=False):
                entry.update(_copy_of(settings))

    def gather_buffers(self) -> int:
        """For ``align_buffers``. Returns a digest of their sizes."""
        kinds = ([buffer for buffer in found if buffer.numel()] for found in self._find_buffers())
        with torch.no_grad():
            self._gathered = [(alike, flatten(alike)) for alike in kinds if alike]
        return zlib.crc32(repr([packed.nbytes for _, packed in self._gathered]).encode())

    def align_buffers(self, group: convoy.Group, root: int) -> None:
        """Collective. Takes the root's value of each, such as a batch norm's running mean."""
        for alike, packed in self._gathered:
            group.broadcast(packed, root=root)
            if group.rank != root:
                with _writing_buffers():
                    torch._foreach_copy_(alike, unflatten(packed, alike))

    def sum_bits(self, step: int) -> list[Tensor]:
        """Sums of this step's part of the weights, as integers. No device is waited for."""
        counts = [parameter.numel() for parameter in self.parameters]
        total = sum(counts)
        turn = step % CHECKSUM_PERIOD
        start, stop = (total * edge // CHECKSUM_PERIOD for edge in (turn, turn + 1))
        sums = []
        for parameter, count in zip(self.parameters, counts, strict=True):
            if count and start < count and stop > 0:
                part = parameter.detach().reshape(-1)[max(start, 0) : stop]
                part = torch.view_as_real(part) if part.is_complex() else part
                integers = _INTEGERS[part.element_size()]
                sums.append(part.view(integers).sum(dtype=integers))
            start, stop = start - count, stop - count
        return sums


def checksum(sums: Sequence[Tensor]) -> int:
    if sums and sums[0].is_cuda:  # one wait, not one for each
        sums = [torch.stack([part.to(sums[0].device, torch.int64) for part in sums]).cpu()]
    return zlib.crc32(repr([n for part in sums for n in part.view(-1).tolist()]).encode())
