"""Looks at the tensors of each DDP module before its forward passes, and when it ends."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from manyrank.torch_compat.registry import Patches
from manyrank.torch_compat.state import native
from manyrank.training import buffers, hooks, owners, subjects
from manyrank.training.modules import walk
from manyrank.training.subjects import Kind, Subject

DDP = "torch.nn.parallel.DistributedDataParallel"
MOST_MODULES = 256

PATCHES = Patches("the checks of training must know what DDP keeps equal")


class DdpRecord(hooks.Record):
    def __init__(self, ddp: Any) -> None:
        members = dist.get_process_group_ranks(ddp.process_group)
        self._is_alone = len(members) == 1
        self.ranks = 0 if self._is_alone else hooks.digest_of(*members)
        named = {
            id(tensor): prefix + attribute
            for prefix, module, _ in reversed(list(walk(ddp.module)))
            for attribute, tensor in module._parameters.items()
        }
        self._parameters = list(ddp._module_parameters)
        self._managed = set(map(id, self._parameters))
        self._ignored = named.keys() - self._managed
        self._frozen = {id(one) for one in self._parameters if not one.requires_grad}
        broadcast = {id(one) for one in ddp.modules_buffers}
        self._buffers = [
            slot for slot, _ in buffers.shared_buffers(ddp.module) if id(slot.get()) in broadcast
        ]
        self._first_parameter, self._first_buffer = subjects.reserve(), subjects.reserve()
        weights = [
            Subject(named.get(id(one), "?"), replicas=self.ranks) for one in self._parameters
        ]
        subjects.introduce(weights, self._first_parameter, "ddp")
        others = [Subject(one.name, Kind.BROADCAST_BUFFER, self.ranks) for one in self._buffers]
        subjects.introduce(others, self._first_buffer, "ddp")
        self.is_local = False  # a hook of the program's leaves gradients unreduced on purpose
        self._forwards = 0
        self._last_forward = 0  # the context's step at that time
        self._passes_at_look: int | None = None
        self._unsynced_at = 0  # the site of the last forward with gradients, if sync was off
        self._passes_at_forward: int | None = None
        self._send_names(ddp)
        super().__init__(ddp)

    def manages(self, tensor: Tensor) -> bool:
        return id(tensor) in self._managed and not self._is_alone

    def ignores(self, tensor: Tensor) -> bool:
        return id(tensor) in self._ignored

    def remark_on(self, tensor: Tensor) -> str:
        if id(tensor) not in self._managed:
            return "it was added to the model after DDP was built"
        if self._is_alone:
            return "DDP reduces it in a group of one rank"
        return "it was frozen when DDP was built" if id(tensor) in self._frozen else ""

    def observation(self, passes_before: int) -> tuple[str, int]:
        """Why its gradients may be unreduced, since there had been so many passes. With a site."""
        if self._passes_at_forward is None or self._passes_at_forward < passes_before:
            return "the DDP module's forward was not called in this step", 0
        if self._unsynced_at:
            return "the last forward ran with gradient sync off", self._unsynced_at
        return "", 0

    def before_forward(self, ddp: Any) -> None:
        training = native().training
        self._forwards += 1
        self._last_forward = training.now()
        self.is_local = any("local" in _name_of(hook) for hook, _ in ddp._comm_hooks)
        hooks.rank.is_uneven |= ddp._join_config.enable
        if torch.is_grad_enabled():
            self._passes_at_forward = training.passes()
            self._unsynced_at = 0 if ddp.require_backward_grad_sync else training.site()
        if hooks.rank.is_uneven or self.is_local or self._is_alone:
            return
        # Only a forward that leads to a collective is sure to be made by all ranks.
        is_synced = torch.is_grad_enabled() and ddp.require_backward_grad_sync
        if is_synced and self._passes_at_look != self._passes_at_forward:
            self._passes_at_look = self._passes_at_forward
            self._look_at_parameters(training.Occasion.forward)
        if self._buffers and ddp.will_sync_module_buffers() and not hasattr(ddp, "buffer_hook"):
            tensors = [slot.get() for slot in self._buffers]
            look = training.Look(training.Occasion.forward, self._first_buffer, tensors, 0)
            look.send(self._forwards, False)

    def take_last_look(self) -> None:
        if not self.is_local and not self._is_alone:
            self._look_at_parameters(native().training.Occasion.end)

    def _look_at_parameters(self, occasion: Any) -> None:
        first, tensors = self._first_parameter, self._parameters
        look = native().training.Look(occasion, first, tensors, self._last_forward)
        look.send(self._forwards, False)

    def _send_names(self, ddp: Any) -> None:
        tensors = [*ddp.module.named_parameters(), *ddp.module.named_buffers()]
        names = [_encoded(name) for name, _ in tensors if name not in ddp.parameters_to_ignore]
        native().training.send_pairing(hooks.next_key(f"names {self.ranks}"), self.ranks, names)


def install() -> None:
    PATCHES.apply()


def record_of(ddp: nn.Module | None) -> DdpRecord | None:
    return None if ddp is None else vars(ddp).get(DdpRecord.ATTRIBUTE)


def is_in_use() -> bool:
    return any(isinstance(record, DdpRecord) for record in hooks.rank.records)


def _name_of(hook: object) -> str:
    return str(getattr(hook, "__name__", "")).lower()


def _encoded(name: str) -> bytes:
    return name.encode(errors="replace")


def _after_creation(ddp: Any, /, *_: Any, **__: Any) -> None:
    owners.forget()
    hooks.rank.keys["DDP"] += 1
    if hooks.is_watching() and hooks.rank.keys["DDP"] <= MOST_MODULES:
        DdpRecord(ddp)
        if any(isinstance(module, nn.SyncBatchNorm) for module in ddp.modules()):
            native().training.excuse_gathers()


def _before_forward(ddp: Any, /, *_: Any, **__: Any) -> None:
    if (record := record_of(ddp)) and hooks.is_watching():
        record.before_forward(ddp)


PATCHES.derive(f"{DDP}.__init__", hooks.calling(after=_after_creation))
PATCHES.derive(f"{DDP}._pre_forward", hooks.calling(before=_before_forward))
