"""torch.cuda.utilization and its kin, which training loops log. On a GPU they ask NVML."""

from collections.abc import Callable
from typing import Any

import torch

from manyrank.torch_compat.registry import Patches
from manyrank.torch_compat.state import native

PATCHES = Patches("NVML does not know the virtual devices")


def _device_memory_used(device: Any = None) -> int:
    """In bytes, by all processes that use the device."""
    free, total = torch.cuda.mem_get_info(torch.cuda._get_device_index(device, optional=True))
    return int(total - free)


def _clock_rate(device: Any = None) -> int:
    """In MHz."""
    return int(torch.cuda.get_device_properties(device).clock_rate // 1000)


def _missing_sensor(name: str) -> Callable[..., int]:
    def read(device: Any = None) -> int:
        torch.cuda.get_device_properties(device)  # raises if there is no such device
        native().notice(f"torch.cuda.{name} gave 0: a virtual GPU has no such sensor")
        return 0

    return read


PATCHES.replace("torch.cuda.device_memory_used", _device_memory_used)
PATCHES.replace("torch.cuda.clock_rate", _clock_rate)
for _name in ("utilization", "memory_usage", "temperature", "power_draw"):
    PATCHES.replace(f"torch.cuda.{_name}", _missing_sensor(_name))
