"""Names a rank's parameters, buffers and optimizer state, and hands them to the recorder."""

import dataclasses
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.utils.weak import WeakIdKeyDictionary

from manyrank.parity.masters import Original, Originals
from manyrank.parity.tape import Log
from manyrank.torch_compat.state import native
from manyrank.training import layouts
from manyrank.training.entries import Entry, Feed, Phase, Role
from manyrank.training.names import Member, Models

BUFFER = "buffer"
NOT_OPTIMIZED = "not in the optimizer"


@dataclass
class Tracked:
    """A tensor that is followed from step to step."""

    members: list[Member]
    role: Role
    model: int = 0
    steps: int = 0
    is_master: bool = False


@dataclass(eq=False)
class _Model:
    """Keeps the tensors, so that they can be compared once the script has let go of the model."""

    root: "weakref.ref[Any]"
    number: int
    optimizers: "list[weakref.ref[Any]]" = dataclasses.field(default_factory=list)
    parameters: dict[int, Tensor] = dataclasses.field(default_factory=dict)  # that were used
    buffers: list[tuple[str, "weakref.ref[nn.Module]", str]] = dataclasses.field(
        default_factory=list
    )

    def is_gone(self) -> bool:
        return bool(self.optimizers) and all(one() is None for one in (self.root, *self.optimizers))


class Tensors:
    def __init__(self, recorder: Any, log: Log | None) -> None:
        self._recorder, self._log = recorder, log
        self.iteration = 0  # that the next entries belong to
        self._tracked: dict[Tensor, Tracked] = WeakIdKeyDictionary()
        self._declared: dict[Tensor, Member] = WeakIdKeyDictionary()
        self._seen_modules: dict[nn.Module, bool] = WeakIdKeyDictionary()
        self._models: list[_Model] = []
        self._names_taken: Counter[str] = Counter()
        self._started: set[tuple[int, str]] = set()
        self._site = (b"", 0)
        self._last_written: dict[tuple[int, str, str], int] = {}

    def is_known(self, tensor: Tensor) -> bool:
        return tensor in self._tracked

    def steps_of(self, tensor: Tensor) -> int:
        return self._tracked[tensor].steps

    def named(self, name: str) -> list[Tensor]:
        """The parameter of that name, and its master copies."""
        return [
            tensor
            for tensor, tracked in self._tracked.items()
            if any(member.name == name for member in tracked.members)
        ]

    def record(self, member: Member, tensor: Tensor) -> None:
        """For manyrank.record."""
        if tensor.is_leaf and tensor.requires_grad:
            self._declared[tensor] = member
            if tensor in self._tracked and not self._tracked[tensor].steps:
                self._tracked[tensor].members = [member]
        self._write(Tracked([member], Role.NAMED), Phase.RECORDED, tensor)

    def start_module(self, module: nn.Module) -> None:
        """Before its first call, which is the last moment to take the ranks' starting values."""
        if module in self._seen_modules:
            return
        self._seen_modules[module] = True
        fresh = [one for one in module.parameters() if one not in self._tracked]
        if fresh:
            models = Models()
            self.start(fresh, models)
            self._start_buffers(module, models, self._model_of(models.root(fresh[0]), []))

    def start(self, parameters: Iterable[Tensor], models: Models) -> None:
        self._finish([model for model in self._models if model.is_gone()], is_early=False)
        for parameter in parameters:
            if parameter not in self._tracked and not nn.parameter.is_lazy(parameter):
                self._track_parameter(parameter, models)
                if parameter in self._tracked:
                    self._write_start(parameter)

    def start_plain(self, optimizer: Any, tensor: Tensor) -> None:
        """For a tensor that no module has."""
        self._track_anonymous(optimizer, tensor)
        self._write_start(tensor)

    def track(self, optimizer: Any, tensors: list[Tensor]) -> None:
        """Names the tensors that an optimizer is about to update."""
        if fresh := [tensor for tensor in tensors if tensor not in self._tracked]:
            self._name(optimizer, fresh)
        numbers = {self._tracked[tensor].model for tensor in tensors}
        for model in self._models:
            if model.number in numbers and all(one() is not optimizer for one in model.optimizers):
                model.optimizers.append(weakref.ref(optimizer))

    def _name(self, optimizer: Any, fresh: list[Tensor]) -> None:
        models = Models()
        for tensor in fresh:
            self._track_parameter(tensor, models)
        if strangers := [tensor for tensor in fresh if tensor not in self._tracked]:
            originals = Originals(self._originals())
            for tensor in strangers:
                parts = originals.within(tensor, confirms=not self._recorder.has_adopted())
                if parts:
                    members = [part.member for part in parts]
                    self._tracked[tensor] = Tracked(members, Role.NAMED, parts[0].model, 0, True)
                else:
                    self._track_anonymous(optimizer, tensor)

    def write_before(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            self._write(self._tracked[tensor], Phase.BEFORE, tensor)
        all_tracked = [self._tracked[tensor] for tensor in tensors]
        # An optimizer over copies or shards says nothing of what the model itself computes with.
        has_copies = any(one.is_master or one.role == Role.ANONYMOUS for one in all_tracked)
        held = set(map(id, tensors))
        others = [
            parameter
            for model in self._models
            for key, parameter in model.parameters.items()
            if key not in held
            and not self._tracked[parameter].steps
            and (has_copies or not parameter.requires_grad)
            and self._tracked[parameter].role == Role.NAMED
        ]
        # A rank may step several optimizers, or one optimizer piece by piece.
        for parameter in others:
            tracked = self._tracked[parameter]
            if self._once_per_iteration(tracked, NOT_OPTIMIZED):
                self._write_held(parameter, Phase.BEFORE, detail=NOT_OPTIMIZED)

    def write_gradient(self, tensor: Tensor, **flags: bool) -> None:
        gradient = gradient_of(tensor)
        values = torch.zeros_like(tensor) if gradient is None else gradient
        tracked = self._tracked[tensor]
        self._write(tracked, Phase.GRADIENT, values, is_missing=gradient is None, **flags)

    def write_after(self, tensor: Tensor, state: dict[Any, Any]) -> None:
        tracked = self._tracked[tensor]
        self._write(tracked, Phase.AFTER, tensor)
        tracked.steps += 1
        bystander = dataclasses.replace(tracked, role=Role.BYSTANDER)
        for name, value in state.items():
            if isinstance(value, Tensor) and value.shape == tensor.shape and name != "step":
                self._write(bystander, Phase.STATE, value, detail=str(name))

    def write_buffers(self) -> None:
        for model in self._models:
            for name, owner, attribute in model.buffers:
                tracked = Tracked([Member(name)], Role.BYSTANDER, model.number)
                buffer = getattr(owner(), attribute, None)
                if _can_record(buffer) and self._once_per_iteration(tracked, BUFFER):
                    self._write(tracked, Phase.STATE, buffer, detail=BUFFER)

    def finish(self, is_early: bool) -> None:
        """Records the parameters as the script leaves them."""
        self._finish(list(self._models), is_early)

    def _finish(self, models: list[_Model], is_early: bool) -> None:
        for model in models:
            self._models.remove(model)
            for parameter in model.parameters.values():
                if parameter.requires_grad or self._tracked[parameter].steps:
                    self._write_held(parameter, Phase.EXIT, is_early=is_early)

    def _once_per_iteration(self, tracked: Tracked, detail: str) -> bool:
        if not tracked.members:
            return False
        key = (tracked.model, tracked.members[0].name, detail)
        is_new = self._last_written.get(key) != self.iteration
        self._last_written[key] = self.iteration
        return is_new

    def _model_of(self, root: Any, names: Iterable[str]) -> _Model:
        """Models whose parameters have the same names are told apart by numbers."""
        for model in self._models:
            if model.root() is root:
                return model
        names = list(names)
        number = max((self._names_taken[name] for name in names), default=0)
        for name in names:
            self._names_taken[name] = number + 1
        self._models.append(_Model(weakref.ref(root), number))
        return self._models[-1]

    def _track_parameter(self, tensor: Tensor, models: Models) -> None:
        root = models.root(tensor)
        if root is None:
            return
        members = [self._declared[tensor]] if tensor in self._declared else models.members(tensor)
        model = self._model_of(root, models.names_in(root))
        self._tracked[tensor] = Tracked(members or [], Role.NAMED, model.number)
        # FSDP2 shows a gathered copy of a parameter from its first use on.
        names = {member.name for member in members or ()}
        if any((model.number, name) in self._started for name in names):
            model.parameters = {
                key: other
                for key, other in model.parameters.items()
                if names.isdisjoint(member.name for member in self._tracked[other].members)
            }
        model.parameters[id(tensor)] = tensor

    def _track_anonymous(self, optimizer: Any, tensor: Tensor) -> None:
        held = [one for group in optimizer.param_groups for one in group["params"]]
        names = [
            self._declared[one].name if one in self._declared else f"optimizer[{index}]"
            for index, one in enumerate(held)
        ]
        index = next(index for index, one in enumerate(held) if one is tensor)
        model = self._model_of(optimizer, names)
        if tensor in self._declared:
            self._tracked[tensor] = Tracked([self._declared[tensor]], Role.NAMED, model.number)
        else:
            self._tracked[tensor] = Tracked([Member(names[index])], Role.ANONYMOUS, model.number)
        if tensor.requires_grad:
            model.parameters[id(tensor)] = tensor

    def _write_start(self, parameter: Tensor) -> None:
        tracked = self._tracked[parameter]
        keys = {(tracked.model, member.name) for member in tracked.members}
        if self._started.isdisjoint(keys):
            self._started |= keys
            self._clear_if_unwritten(parameter)
            self._write_held(parameter, Phase.START)
            if self._recorder.has_adopted():
                layouts.refresh_gathered_copy(parameter)

    def _clear_if_unwritten(self, parameter: Tensor) -> None:
        """Fresh memory holds NaN here, which would hide all else. On a GPU it is mostly zero."""
        tracked, held = self._held(parameter)
        for member, values in _pieces(tracked, held) if _can_record(held) else ():
            if values.numel() and _is_nan(values[(0,) * values.dim()]) and _is_nan(values):
                native().overwrite(values, torch.zeros((), device="cpu"))
                if self._log:
                    self._log.add("unwritten", member.name)

    def _start_buffers(self, module: nn.Module, models: Models, model: _Model) -> None:
        for owner in module.modules():
            # These keep the statistics of the rank's own samples.
            is_local = isinstance(owner, _NormBase) and not isinstance(owner, nn.SyncBatchNorm)
            for attribute, buffer in owner.named_buffers(recurse=False):
                name = models.prefix_of(owner) + attribute
                if not _can_record(buffer) or (model.number, name) in self._started:
                    continue
                self._started.add((model.number, name))
                tracked = Tracked([Member(name)], Role.BYSTANDER, model.number)
                self._write(tracked, Phase.START, buffer, detail=BUFFER)
                if buffer.is_floating_point() and not is_local:
                    model.buffers.append((name, weakref.ref(owner), attribute))
                    if self._log and attribute not in owner._non_persistent_buffers_set:
                        self._log.add("has_buffers")

    def _held(self, parameter: Tensor) -> tuple[Tracked, Tensor]:
        """Where the rank keeps a parameter between its uses."""
        tracked = dataclasses.replace(self._tracked[parameter], role=Role.BYSTANDER)
        if partition := layouts.partition_of(parameter):
            values, layout = partition
            members = [Member(member.name, layout) for member in tracked.members]
            return dataclasses.replace(tracked, members=members), values
        return tracked, parameter

    def _originals(self) -> Iterator[Original]:
        for model in self._models:
            for parameter in model.parameters.values():
                tracked, held = self._held(parameter)
                for member, values in _pieces(tracked, held) if _can_record(held) else ():
                    yield Original(member, values, tracked.model)

    def _write_held(self, parameter: Tensor, phase: Phase, **flags: Any) -> None:
        tracked, held = self._held(parameter)
        if _can_record(held):
            self._write(tracked, phase, held, **flags)

    def _write(self, tracked: Tracked, phase: Phase, tensor: Tensor, **flags: Any) -> None:
        # At exit, the script has no line.
        if phase != Phase.EXIT:
            self._site = native().caller_site()
        file, line = self._site
        for member, values in _pieces(tracked, tensor):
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


def _pieces(tracked: Tracked, tensor: Tensor) -> Iterator[tuple[Member, Tensor]]:
    """Each member, with its layout filled in, and its elements."""
    local = layouts.local_of(tensor)
    for member in tracked.members:
        if layout := member.layout or layouts.layout_of(tensor):
            values = local if member.within is None else local.reshape(-1)[member.within]
            yield Member(member.name, layout), values


def _is_nan(values: Tensor) -> bool:
    return bool(native().host_values(values).isnan().all())


def _can_record(tensor: Any) -> bool:
    """Sharded training leaves gathered parameters with no memory between their uses."""
    if not isinstance(tensor, Tensor) or tensor.is_meta or nn.parameter.is_lazy(tensor):
        return False
    local = layouts.local_of(tensor)
    return local.numel() == 0 or layouts.is_readable(local)
