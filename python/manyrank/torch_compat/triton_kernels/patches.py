"""The places at which Triton would reach for a GPU."""

from collections.abc import Callable
from typing import Any

import torch

from manyrank.torch_compat import import_hook
from manyrank.torch_compat.refusals import NO_GPU, MissingMember
from manyrank.torch_compat.registry import Patches

PATCHES = Patches("Triton's compiled kernels need a real GPU", after_import="triton")


def install() -> None:
    PATCHES.apply()
    # For TRITON_INTERPRET=1. The doctor would import a patch's module, and this one needs NumPy.
    import_hook.after_import(
        "triton.runtime.interpreter",
        lambda module: setattr(module.InterpretedFunction, "run", _run),
    )


def _run(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **options: Any) -> object:
    from manyrank.torch_compat.triton_kernels import launch

    if not warmup:
        launch.run(kernel, grid, args, options)
    return _Uncompiled()


class _Uncompiled:
    """What a launch returns in place of the compiled kernel."""

    def __getattr__(self, name: str) -> Any:
        raise MissingMember(f"a compiled Triton kernel's {name!r}", "it only interprets kernels")


class _DriverCalls:
    """Takes the place of the module that Triton compiles against NVIDIA's driver."""

    def get_device_properties(self, device: int) -> dict[str, int]:
        properties = torch.cuda.get_device_properties(device)
        return {
            "max_shared_mem": properties.shared_memory_per_block_optin,
            "max_num_regs": properties.regs_per_multiprocessor,
            "multiprocessor_count": properties.multi_processor_count,
            "warpSize": properties.warp_size,
            "sm_clock_rate": properties.clock_rate,
            "mem_clock_rate": properties.memory_clock_rate,
            "mem_bus_width": properties.memory_bus_width,
        }

    def __getattr__(self, name: str) -> Any:
        raise MissingMember(f"the Triton driver's {name!r}", NO_GPU)


def _tune_without_cache(tuner: Any, key: Any, configs: Any, tune: Callable[[], None]) -> bool:
    tune()
    return False


PATCHES.replace("triton.runtime.JITFunction.run", _run)
PATCHES.replace("triton.backends.nvidia.driver.CudaUtils", _DriverCalls)
PATCHES.replace("triton.backends.nvidia.driver.CudaDriver.is_active", staticmethod(lambda: True))
PATCHES.replace(
    "triton.runtime.Autotuner._bench",
    lambda tuner, /, *args, **options: [0.0, 0.0, 0.0],
    reason="all configurations tie without a run, so every rank takes the first",
)
PATCHES.replace(
    "triton.runtime.Autotuner.check_disk_cache",
    _tune_without_cache,
    reason="a run on a real GPU must not find a choice that was never timed",
)
