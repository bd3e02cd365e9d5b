"""Hands a rank's parameters, gradients, buffers and optimizer state to the recorder."""

import dataclasses
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.utils.weak import WeakIdKeyDictionary

from manyrank.parity.catalog import Catalog, Model, Tracked, can_record
from manyrank.parity.tape import Log
from manyrank.torch_compat.state import native
from manyrank.training import layouts
from manyrank.training.entries import Entry, Feed, Phase, Role
from manyrank.training.names import Member, Models

BUFFER = "buffer"
NOT_OPTIMIZED = "not in the optimizer"


class Tensors:
    def __init__(self, catalog: Catalog, recorder: Any, log: Log | None) -> None:
        self._catalog, self._recorder, self._log = catalog, recorder, log
        self.iteration = 0  # that the next entries belong to
        self._seen_modules: dict[nn.Module, bool] = WeakIdKeyDictionary()
        self._site = (b"", 0)
        self._last_written: dict[tuple[int, str, str], int] = {}

    def record(self, member: Member, tensor: Tensor) -> None:
        """For manyrank.record."""
        if tensor.is_leaf and tensor.requires_grad:
            self._catalog.declare(tensor, member)
        self._write(Tracked([member], Role.NAMED), Phase.RECORDED, tensor)

    def start_module(self, module: nn.Module) -> None:
        """Before its first call, which is the last moment to take the ranks' starting values."""
        if module in self._seen_modules:
            return
        self._seen_modules[module] = True
        fresh = [one for one in module.parameters() if one not in self._catalog]
        if fresh:
            models = Models()
            self.start(fresh, models)
            self._start_buffers(module, models, self._catalog.model_of(models.root(fresh[0])))

    def start(self, parameters: Iterable[Tensor], models: Models) -> None:
        self._finish([model for model in self._catalog.models if model.is_gone()], is_early=False)
        for parameter in parameters:
            if parameter not in self._catalog and not nn.parameter.is_lazy(parameter):
                self._catalog.add_parameter(parameter, models)
                if parameter in self._catalog:
                    self._write_start(parameter)

    def start_plain(self, optimizer: Any, tensor: Tensor) -> None:
        """For a tensor that no module has."""
        self._catalog.add_anonymous(optimizer, tensor)
        self._write_start(tensor)

    def write_before(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            self._write(self._catalog[tensor], Phase.BEFORE, tensor)
        all_tracked = [self._catalog[tensor] for tensor in tensors]
        # An optimizer over copies or shards says nothing of what the model itself computes with.
        has_copies = any(one.is_master or one.role == Role.ANONYMOUS for one in all_tracked)
        held = set(map(id, tensors))
        others = [
            parameter
            for model in self._catalog.models
            for key, parameter in model.parameters.items()
            if key not in held
            and not self._catalog[parameter].steps
            and (has_copies or not parameter.requires_grad)
            and self._catalog[parameter].role == Role.NAMED
        ]
        # A rank may step several optimizers, or one optimizer piece by piece.
        for parameter in others:
            tracked = self._catalog[parameter]
            if self._once_per_iteration(tracked, NOT_OPTIMIZED):
                self._write_held(parameter, Phase.BEFORE, detail=NOT_OPTIMIZED)

    def write_gradient(self, tensor: Tensor, **flags: bool) -> None:
        gradient = gradient_of(tensor)
        values = torch.zeros_like(tensor) if gradient is None else gradient
        tracked = self._catalog[tensor]
        self._write(tracked, Phase.GRADIENT, values, is_missing=gradient is None, **flags)

    def write_after(self, tensor: Tensor, state: dict[Any, Any]) -> None:
        tracked = self._catalog[tensor]
        self._write(tracked, Phase.AFTER, tensor)
        tracked.steps += 1
        bystander = dataclasses.replace(tracked, role=Role.BYSTANDER)
        for name, value in state.items():
            if isinstance(value, Tensor) and value.shape == tensor.shape and name != "step":
                self._write(bystander, Phase.STATE, value, detail=str(name))

    def write_buffers(self) -> None:
        for model in self._catalog.models:
            for name, owner, attribute in model.buffers:
                tracked = Tracked([Member(name)], Role.BYSTANDER, model.number)
                buffer = getattr(owner(), attribute, None)
                if can_record(buffer) and self._once_per_iteration(tracked, BUFFER):
                    self._write(tracked, Phase.STATE, buffer, detail=BUFFER)

    def finish(self, is_early: bool) -> None:
        """Records the parameters as the script leaves them."""
        self._finish(list(self._catalog.models), is_early)

    def _finish(self, models: list[Model], is_early: bool) -> None:
        for model in models:
            self._catalog.models.remove(model)
            for parameter in model.parameters.values():
                if parameter.requires_grad or self._catalog[parameter].steps:
                    self._write_held(parameter, Phase.EXIT, is_early=is_early)

    def _once_per_iteration(self, tracked: Tracked, detail: str) -> bool:
        if not tracked.members:
            return False
        key = (tracked.model, tracked.members[0].name, detail)
        is_new = self._last_written.get(key) != self.iteration
        self._last_written[key] = self.iteration
        return is_new

    def _write_start(self, parameter: Tensor) -> None:
        if self._catalog.start(self._catalog[parameter]):
            self._clear_if_unwritten(parameter)
            self._write_held(parameter, Phase.START)
            if self._recorder.has_adopted():
                layouts.refresh_gathered_copy(parameter)

    def _clear_if_unwritten(self, parameter: Tensor) -> None:
        """Fresh memory holds NaN here, which would hide all else. On a GPU it is mostly zero."""
        for member, values in self._catalog.held_pieces(parameter):
            if values.numel() and _is_nan(values[(0,) * values.dim()]) and _is_nan(values):
                native().overwrite(values, torch.zeros((), device="cpu"))
                if self._log:
                    self._log.add("unwritten", member.name)

    def _start_buffers(self, module: nn.Module, models: Models, model: Model) -> None:
        for owner in module.modules():
            # These keep the statistics of the rank's own samples.
            is_local = isinstance(owner, _NormBase) and not isinstance(owner, nn.SyncBatchNorm)
            for attribute, buffer in owner.named_buffers(recurse=False):
                name = models.prefix_of(owner) + attribute
                tracked = Tracked([Member(name)], Role.BYSTANDER, model.number)
                if not can_record(buffer) or not self._catalog.start(tracked):
                    continue
                self._write(tracked, Phase.START, buffer, detail=BUFFER)
                if buffer.is_floating_point() and not is_local:
                    model.buffers.append((name, weakref.ref(owner), attribute))
                    if self._log and attribute not in owner._non_persistent_buffers_set:
                        self._log.add("has_buffers")

    def _write_held(self, parameter: Tensor, phase: Phase, **flags: Any) -> None:
        tracked, held = self._catalog.held(parameter)
        if can_record(held):
            self._write(tracked, phase, held, **flags)

    def _write(self, tracked: Tracked, phase: Phase, tensor: Tensor, **flags: Any) -> None:
        # At exit, the script has no line.
        if phase != Phase.EXIT:
            self._site = native().caller_site()
        file, line = self._site
        for member, values in tracked.pieces(tensor):
            assert member.layout is not None
            name = member.name.encode(errors="replace")
            entry = Entry(
                *(name, tracked.model, phase, tracked.role, member.layout, file, line),
                feed=Feed(),
                iteration=self.iteration,
                is_drawn=phase == Phase.START and native().Origins.is_drawn(values),
                **flags,
            )
            self._recorder.record(entry, values)


def gradient_of(tensor: Tensor) -> Tensor | None:
    """Some optimizers keep gradients of a wider type than the parameter's beside `grad`."""
    candidates = (getattr(tensor, name, None) for name in ("decoupled_grad", "grad", "main_grad"))
    return next((one for one in candidates if one is not None), None)


def _is_nan(values: Tensor) -> bool:
    return bool(native().host_values(values).isnan().all())
