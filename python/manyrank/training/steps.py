"""Looks at an optimizer's tensors, state and settings around each of its steps."""

import itertools
import operator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from manyrank.torch_compat.registry import Patches
from manyrank.torch_compat.state import native
from manyrank.training import buffers, copies, hooks, optimizers, owners, subjects
from manyrank.training.ddp import DdpRecord
from manyrank.training.subjects import Kind, Subject, own_part

SETTINGS = {"lr": "learning rate", "momentum": "momentum", "weight_decay": "weight decay"}
# The engine keeps a little for each tensor that it is told of.
MOST_OPTIMIZERS = 2048

PATCHES = Patches("the checks of training must know what sets an optimizer's rate")


class OptimizerRecord(hooks.Record):
    def __init__(
        self, optimizer: Optimizer, tensors: list[Tensor], found: list[owners.Owner | None]
    ) -> None:
        self.tensors = tensors
        self._groups = optimizer.param_groups
        is_adapted = copies.is_inner_loop(optimizer, tensors)
        self._copies = [
            copies.Copies(tensor, found[place], place, is_adapted)
            for place, tensor in enumerate(tensors)
        ]
        self._ddps: list[DdpRecord | None] = list(dict.fromkeys(one.ddp for one in self._copies))
        sizes = [len(group["params"]) for group in self._groups]
        groups = [index for index, size in enumerate(sizes) for _ in range(size)]
        for one, group in zip(self._copies, groups, strict=True):
            one.subject.owner, one.subject.group = self._ddps.index(one.ddp), group
        roots = {id(root): root for one in found if one and (root := one.root()) is not None}
        self._roots = list(roots.values())  # until the first step is over
        self._buffers = [slot for root in self._roots for slot in _prepare(root)]
        self._first, self._first_buffer = subjects.reserve(), subjects.reserve()
        self._look: Any = None
        self._passes = 0  # when its last step ended
        self._scheduled: list[object] = []  # the learning rates that a scheduler has set
        self._scheduled_at = 0
        super().__init__(optimizer)

    def holds(self, tensors: list[Tensor]) -> bool:
        return len(tensors) == len(self.tensors) and all(map(operator.is_, tensors, self.tensors))

    def before_step(self, optimizer: Optimizer) -> None:
        self._groups = optimizer.param_groups  # load_state_dict makes a new list
        self._look = self._begin_look(native().training.Occasion.step)
        state = optimizer.state
        if isinstance(state, dict):
            by_id = dict(zip(map(id, state), state.values(), strict=True))
            self._look.add_states([by_id.get(id(tensor)) for tensor in self.tensors])

    def after_step(self) -> None:
        training, (look, self._look) = native().training, (self._look, None)
        if look is None:
            return
        if self._copies:
            self._introduce(training.placement())
        gradients = [own_part(tensor.grad) if tensor.is_leaf else None for tensor in self.tensors]
        look.add_update(list(map(own_part, self.tensors)), gradients)
        for ddp in self._ddps:
            look.add_observation(*ddp.observation(self._passes) if ddp else ("", 0))
        look.send(0, False)
        self._look_at_buffers(training.Occasion.forward)
        self._passes = training.passes()

    def note_schedule(self, optimizer: Optimizer) -> None:
        self._groups = optimizer.param_groups
        self._scheduled = [group.get("lr") for group in self._groups]
        self._scheduled_at = native().training.site()

    def take_last_look(self) -> None:
        if not self._copies:
            self._begin_look(native().training.Occasion.end).send(0, False)
            self._look_at_buffers(native().training.Occasion.end)

    def _begin_look(self, occasion: Any) -> Any:
        look = native().training.Look(occasion, self._first, list(map(own_part, self.tensors)), 0)
        for index, group in enumerate(self._groups):
            is_scheduled = (
                index < len(self._scheduled) and group.get("lr") is self._scheduled[index]
            )
            for key, name in SETTINGS.items():
                site = self._scheduled_at if key == "lr" and is_scheduled else 0
                look.add_setting(index, name, group.get(key), site)
        return look

    def _look_at_buffers(self, occasion: Any) -> None:
        if self._buffers:
            tensors = [slot.get() for slot in self._buffers]
            native().training.Look(occasion, self._first_buffer, tensors, 0).send(0, False)

    def _introduce(self, placement: Any) -> None:
        for copy, tensor in zip(self._copies, self.tensors, strict=True):
            copy.compare_expert(tensor, placement)
        settled, self._copies = [one.settle(placement) for one in self._copies], []
        subjects.introduce(settled, self._first, "step", placement.team)
        weights = (one for root in self._roots for one in root.parameters())
        copies.compare_hand_split(itertools.chain(self.tensors, weights), settled, placement)
        self._roots = []
        peers = next(iter(placement.peers), 0)
        learnt = [Subject(slot.name, Kind.BUFFER, peers=peers) for slot in self._buffers]
        subjects.introduce(learnt, self._first_buffer, "step", placement.team)


def install() -> None:
    optimizers.watch_updates(_before_step, _after_step)
    PATCHES.apply()


def _prepare(root: nn.Module) -> list[buffers.Slot]:
    if copies.has_own_gathers(root):
        native().training.excuse_gathers()
    return [*buffers.learnt_buffers(root), *buffers.averaged_weights(root)]


def _record_of(optimizer: object) -> OptimizerRecord | None:
    record = getattr(optimizer, "__dict__", {}).get(OptimizerRecord.ATTRIBUTE)
    return record if isinstance(record, OptimizerRecord) else None


@hooks.never_compiled
def _before_step(optimizer: Optimizer, tensors: list[Tensor]) -> None:
    if not hooks.is_watching() or hooks.rank.is_uneven:
        return
    record = _record_of(optimizer)
    if record is None or not record.holds(tensors):
        vars(optimizer).pop(OptimizerRecord.ATTRIBUTE, None)
        hooks.rank.optimizers += 1
        found = owners.owners_of(tensors) if hooks.rank.optimizers <= MOST_OPTIMIZERS else None
        if found is None:
            return
        record = OptimizerRecord(optimizer, tensors, found)
    record.before_step(optimizer)


@hooks.never_compiled
def _after_step(optimizer: Optimizer, tensors: list[Tensor]) -> None:
    if not hooks.is_watching():
        return
    if record := _record_of(optimizer):
        record.after_step()
    hooks.rank.steps += 1
    hooks.rank.last_stepped = id(optimizer)
    native().training.end_step()


def _after_scheduler(scheduler: Any, /, *_: Any, **__: Any) -> None:
    optimizer: Any = getattr(scheduler, "optimizer", None)
    if (record := _record_of(optimizer)) and hooks.is_watching():
        record.note_schedule(optimizer)


@PATCHES.edit("torch.optim.lr_scheduler")
def _watch_schedulers(module: Any) -> None:
    for kind in list(vars(module).values()):
        if module.LRScheduler in getattr(kind, "__mro__", ()) and "step" in vars(kind):
            kind.step = hooks.calling(after=_after_scheduler)(vars(kind)["step"])
