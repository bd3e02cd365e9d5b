"""Chooses the buffers that should be equal on data-parallel ranks."""

import re
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from manyrank.training import owners
from manyrank.training.modules import walk
from manyrank.training.subjects import own_part

LOCAL_STATISTICS = re.compile(r"BatchNorm|InstanceNorm|Renorm|BN|Observer|FakeQuant")
# Where nothing declares buffers to be copies, many are a rank's own. These hold what is learnt.
LEARNT = re.compile(r"embed|code|cluster|cent(er|re|roid)|proto|bias|weight|(^|_)ema|teacher")
# Such as last_loss. Nothing is learnt from these, so nothing is lost if DDP overwrites them.
LOGGED = re.compile(r"(^|_)(loss|acc|accuracy|metric|perplexity)(e?s)?(_sum|_total|_avg|_mean)?$")


@dataclass(frozen=True)
class Slot:
    """Where a module keeps a tensor. A program may put a new one there at any time."""

    name: str
    module: "weakref.ref[nn.Module]"  # an optimizer may outlive a copy of its model
    table: str  # "_buffers" or "_parameters"
    attribute: str

    def get(self) -> Any:
        return own_part(self.get_whole())

    def get_whole(self) -> Any:
        tensors = getattr(self.module(), "__dict__", {}).get(self.table, {})
        # TorchScript's dictionaries have no get().
        return tensors[self.attribute] if self.attribute in tensors else None  # noqa: SIM401


def shared_buffers(root: nn.Module) -> Iterator[tuple[Slot, Any]]:
    """Each with the DDP module around it, if any. Leaves out caches, logs and local statistics."""
    for prefix, module, ddp in walk(root):
        buffers = vars(module).get("_buffers", {})
        if "num_batches_tracked" in buffers or LOCAL_STATISTICS.search(type(module).__name__):
            continue
        for attribute, _ in buffers.items():
            is_cache = attribute in vars(module).get("_non_persistent_buffers_set", ())
            is_log = LOGGED.search(attribute.lower()) and not LEARNT.search(attribute.lower())
            if not is_cache and not is_log and "amax" not in attribute:
                name = f"the buffer {prefix}{attribute}"
                yield Slot(name, weakref.ref(module), "_buffers", attribute), ddp


def learnt_buffers(root: nn.Module) -> Iterator[Slot]:
    """Those that DDP does not broadcast, and whose names say that they are part of the model."""
    for slot, ddp in shared_buffers(root):
        is_left = ddp is None or (not ddp.broadcast_buffers and not ddp.parameters_to_ignore)
        is_plain = slot.get() is not None and slot.get() is slot.get_whole()
        if is_left and is_plain and LEARNT.search(slot.attribute.lower()):
            yield slot


def averaged_weights(root: nn.Module) -> Iterator[Slot]:
    """Those of models like this one that get no gradients, such as its moving average."""
    for other in owners.lookalikes_of(root):
        if all(one.grad is None for one in other.parameters()):
            for prefix, module, _ in walk(other):
                for attribute, tensor in module._parameters.items():
                    if type(tensor) is nn.Parameter:
                        name = f"{prefix}{attribute} of the model's untrained copy"
                        yield Slot(name, weakref.ref(module), "_parameters", attribute)
