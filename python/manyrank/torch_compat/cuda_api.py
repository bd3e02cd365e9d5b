"""torch.cuda, whose native half is missing from a CPU build and talks to a driver in a CUDA one."""

import threading
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

from manyrank import hardware
from manyrank.torch_compat import (
    cuda_build,
    graphs,
    memory_history,
    memory_pools,
    memory_roles,
    memory_watch,
    sensors,
    staging,
    symmetric_memory,
)
from manyrank.torch_compat.cuda_runtime import RUNTIME
from manyrank.torch_compat.cuda_variables import DEFAULT_GENERATORS
from manyrank.torch_compat.registry import Patches
from manyrank.torch_compat.state import native
from manyrank.torch_compat.streams import Event, Stream

C = torch._C
CUDA_DEVICE_TYPE = 1
OLD_TENSOR_TYPES = "Bool Byte Char Short Int Long Half BFloat16 Float Double"

DEVICES = Patches("torch.cuda must reach the virtual devices, and not a driver")
MEMORY = Patches("torch.cuda must reach the virtual devices' allocator")
LIBRARIES = Patches("NVIDIA's libraries and tools need a GPU")
TENSOR_TYPES = Patches("a CPU build has torch.cuda.FloatTensor and its kin, but refuses calls")


@dataclass(frozen=True)
class DeviceProperties:
    """Those of an H100: compute capability 9.0, whose NCCL arithmetic the reductions follow."""

    total_memory: int
    uuid: uuid.UUID
    pci_bus_id: int
    name: str = hardware.NAME
    major: int = hardware.CAPABILITY[0]
    minor: int = hardware.CAPABILITY[1]
    multi_processor_count: int = 132
    max_threads_per_multi_processor: int = 2048
    max_threads_per_block: int = 1024
    regs_per_multiprocessor: int = 65536
    shared_memory_per_block: int = 49152
    shared_memory_per_block_optin: int = 227 << 10
    shared_memory_per_multiprocessor: int = 228 << 10
    clock_rate: int = 1_980_000  # in kHz
    memory_clock_rate: int = 2_619_000
    memory_bus_width: int = 5120
    L2_cache_size: int = 50 << 20
    warp_size: int = 32
    is_integrated: int = 0
    is_multi_gpu_board: int = 0
    pci_device_id: int = 0
    pci_domain_id: int = 0
    gcnArchName: str = ""
    xcc_count: None = None


def install() -> None:
    for patches in (DEVICES, MEMORY, LIBRARIES, TENSOR_TYPES):
        patches.apply()
    for module in (
        graphs,
        memory_history,
        memory_pools,
        memory_roles,
        sensors,
        staging,
        symmetric_memory,
    ):
        module.PATCHES.apply()
    cuda_build.install()


def _initialize() -> None:
    # Until this runs, is_initialized() is false and DeviceMesh picks the rank's device.
    native().initialize()
    devices = range(native().device_count())
    DEFAULT_GENERATORS.set(tuple(map(native().default_generator, devices)))


def _count_and_fix_devices() -> int:
    # In a CUDA build this starts the driver, which reads CUDA_VISIBLE_DEVICES once.
    return len(native().fix_visible_devices())


def _exchange_device(index: int) -> int:
    return -1 if index < 0 else int(C._accelerator_exchangeDevice(index))


def _current_stream(index: int) -> tuple[int, int, int]:
    stream = C._accelerator_getStream(index)
    return stream.stream_id, stream.device_index, stream.device_type


def _set_stream(**ids: int) -> None:
    C._accelerator_setStream(torch.Stream(**ids))


def _synchronize() -> None:
    C._accelerator_synchronizeDevice(C._accelerator_getDeviceIndex())


def _properties(index: int) -> DeviceProperties:
    _, total = C._accelerator_getMemoryInfo(index)
    physical = native().fix_visible_devices()[index]
    return DeviceProperties(total, hardware.uuid_of(physical), physical)


DEVICES.replace("torch._C._has_cuda", True)
DEVICES.add("torch._C._cuda_init", _initialize)
DEVICES.add("torch._C._cuda_getDeviceCount", _count_and_fix_devices)
DEVICES.add("torch._C._cuda_getArchFlags", lambda: "sm_90")
DEVICES.add("torch._C._cuda_getDevice", C._accelerator_getDeviceIndex)
DEVICES.add("torch._C._cuda_setDevice", C._accelerator_setDeviceIndex)
DEVICES.add("torch._C._cuda_exchangeDevice", _exchange_device)
DEVICES.add("torch._C._cuda_maybeExchangeDevice", _exchange_device)
DEVICES.add("torch._C._cuda_getCurrentStream", _current_stream)
DEVICES.add("torch._C._cuda_getCurrentRawStream", lambda index: _current_stream(index)[0])
DEVICES.add("torch._C._cuda_getDefaultStream", lambda index: (0, index, CUDA_DEVICE_TYPE))
DEVICES.add("torch._C._cuda_setStream", _set_stream)
DEVICES.add("torch._C._cuda_synchronize", _synchronize)
DEVICES.add("torch._C._cuda_canDeviceAccessPeer", lambda one, other: one != other)
# A kernel that only takes time has no effect on what is computed or found.
DEVICES.add("torch._C._cuda_sleep", lambda cycles: None)
DEVICES.add("torch._C._cuda_ipc_collect", lambda: None)
DEVICES.add("torch._C._cuda_clearCublasWorkspaces", lambda: None)
DEVICES.add("torch._C._cuda_get_sync_debug_mode", lambda: native().sync_debug_mode())
DEVICES.add("torch._C._cuda_set_sync_debug_mode", lambda mode: native().set_sync_debug_mode(mode))
DEVICES.add("torch._C._cuda_isInBadFork", lambda: native().is_in_bad_fork(), "cuda/__init__.py")
DEVICES.add(
    "torch._C._cuda_hasPrimaryContext",
    lambda index: torch.cuda.is_initialized(),
    "_dynamo/trace_rules.py",
)
DEVICES.add("torch.cuda._get_device_properties", _properties, "cuda/__init__.py")
DEVICES.replace("torch.cuda.Stream", Stream, also="torch.cuda.streams.Stream")
DEVICES.replace("torch.cuda.Event", Event, also="torch.cuda.streams.Event")
DEVICES.replace("torch.cuda._cudart", RUNTIME)
DEVICES.replace("torch.cuda._exchange_device", _exchange_device)
# Dynamo requires this and _exchange_device to be two functions.
DEVICES.replace("torch.cuda._maybe_exchange_device", lambda index: _exchange_device(index))
DEVICES.derive("torch.cuda._is_in_bad_fork", lambda _: native().is_in_bad_fork)
DEVICES.derive("torch.cuda._device_count_nvml", lambda _: native().device_count)


@DEVICES.edit("torch.cuda._queued_calls")
def _skip_driver_checks(calls: list[Any]) -> None:
    """At first use, torch checks the driver and the build's GPU architectures."""
    calls[:] = [entry for entry in calls if not entry[0].__name__.startswith("_check_")]


@DEVICES.wrap("torch._ops._Ops.load_library")
def _route_new_ops(load: Callable[..., None], /, self: Any, path: str) -> None:
    """The ops that a library defines need kernels for the virtual devices too."""
    native().route_new_ops(lambda: load(self, path))


_memory_fractions: dict[int, float] = {}
# The model of the cache is always on, so this is only what the program has asked for.
_allocator = SimpleNamespace(is_caching=True)


def _set_memory_fraction(fraction: float, index: int) -> None:
    native().set_memory_limit(index, int(fraction * _properties(index).total_memory))
    _memory_fractions[index] = fraction


def _memory_stats(index: int) -> Any:
    torch.cuda.init()
    return {"max_split_size": -1} | C._accelerator_getDeviceStats(index)


def _set_caching(is_on: bool) -> None:
    _allocator.is_caching = is_on


def _new_storage(cls: type, *args: Any, **options: Any) -> Any:
    device = options.get("device")
    if device is None or torch.device(device).type != "cuda":
        return C.StorageBase.__new__(cls, *args, **options)
    with C._DisableTorchDispatch(), C.DisableTorchFunction():
        if args and not isinstance(args[0], int):
            return torch.tensor(args[0], dtype=torch.uint8, device=device).untyped_storage()
        return torch.empty(args or 0, dtype=torch.uint8, device=device).untyped_storage()


MEMORY.add("torch._C._cuda_emptyCache", C._accelerator_emptyCache)
MEMORY.add("torch._C._cuda_memoryStats", _memory_stats)
MEMORY.add("torch._C._cuda_resetPeakMemoryStats", C._accelerator_resetPeakStats)
MEMORY.add("torch._C._cuda_resetAccumulatedMemoryStats", C._accelerator_resetAccumulatedStats)
MEMORY.add("torch._C._cuda_setMemoryFraction", _set_memory_fraction)
MEMORY.add("torch._C._cuda_getMemoryFraction", lambda index: _memory_fractions.get(index, 1.0))
MEMORY.add("torch._C._cuda_getAllocatorBackend", lambda: "native")
MEMORY.add("torch._C._cuda_cudaCachingAllocator_enable", _set_caching)
MEMORY.add(
    "torch._C._cuda_cudaCachingAllocator_is_enabled", lambda: _allocator.is_caching, since=(2, 12)
)
# Pinned memory has no statistics to reset.
MEMORY.add("torch._C._cuda_resetPeakHostMemoryStats", lambda: None)
MEMORY.add("torch._C._cuda_resetAccumulatedHostMemoryStats", lambda: None)
MEMORY.replace(
    "torch.cuda.list_gpu_processes",
    lambda device=None: "manyrank's virtual devices keep no list of processes",
    also="torch.cuda.memory.list_gpu_processes",
    reason="it would ask NVML about this machine's real GPUs",
)
MEMORY.replace(
    "torch.UntypedStorage.__new__",
    staticmethod(_new_storage),
    reason="it is bound to CUDA's allocator when PyTorch is compiled",
)


@MEMORY.wrap("torch.UntypedStorage.resize_")
def _resize_storage(resize: Callable[..., Any], /, self: Any, size: int) -> Any:
    """It is bound to CUDA's allocator when PyTorch is compiled."""
    if self.device.type != "cuda":
        return resize(self, size)
    with memory_watch.resizing(self):
        native().resize_storage(self, size)
    memory_roles.note_resized(self)
    return self


@MEMORY.wrap("torch._C._accelerator_setAllocatorSettings")
def _change_allocator_settings(change: Callable[[str], None], /, text: str) -> None:
    change(text)
    native().change_allocator_settings(text)


_NVTX_FUNCTIONS = "rangePushA rangePop rangeStartA rangeEnd markA deviceRangeStart deviceRangeEnd"

LIBRARIES.replace("torch._C._has_cudnn", False)
LIBRARIES.call("torch._C._set_cudnn_enabled", False)
LIBRARIES.replace("torch.backends.cudnn.m._init", lambda: False)
LIBRARIES.replace("torch.backends.cudnn.m.is_acceptable", lambda tensor: False)
LIBRARIES.call(
    "torch.backends.mha.set_fastpath_enabled", False, reason="the fast path needs nested tensors"
)
LIBRARIES.replace(
    "torch.cuda.nvtx._nvtx",
    SimpleNamespace(**dict.fromkeys(_NVTX_FUNCTIONS.split(), lambda *args: 0)),
)


def _declare_workspace_size(library: str, default: int) -> None:
    """No workspace is allocated, so this is only what the program has asked for."""
    sizes = [default]
    name = f"{library}WorkspaceSize"
    LIBRARIES.add(f"torch._C._cuda_get{name}", lambda: sizes[-1], since=(2, 14))
    LIBRARIES.add(f"torch._C._cuda_set{name}", sizes.append, since=(2, 14))


_declare_workspace_size("Cublas", 32 << 20)
_declare_workspace_size("CublasLt", 1 << 20)


class _TensorType(type):
    dtype: torch.dtype
    on_cpu: Any

    def __call__(cls, *args: Any, device: Any = "cuda") -> Any:
        return cls.on_cpu(*args).to(device)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, torch.Tensor) and value.is_cuda and value.dtype == cls.dtype


def _declare_tensor_type(name: str) -> None:
    on_cpu = getattr(torch, name)
    members = {"on_cpu": on_cpu, "dtype": on_cpu.dtype, "is_cuda": True}
    # Tensor.type() reads the class's name.
    TENSOR_TYPES.replace(f"torch.cuda.{name}", _TensorType(f"torch.cuda.{name}", (), members))


_default_type = threading.local()  # as the default device is


def _set_default_tensor_type(set_type: Callable[[Any], None], /, kind: Any) -> None:
    """A CUDA type stands for its dtype and a default device."""
    is_cuda = isinstance(kind, _TensorType)
    set_type(kind.on_cpu if is_cuda else kind)
    if is_cuda or getattr(_default_type, "is_cuda", False):
        torch.set_default_device("cuda" if is_cuda else None)
    _default_type.is_cuda = is_cuda


if not torch.version.cuda:
    for _kind in OLD_TENSOR_TYPES.split():
        _declare_tensor_type(f"{_kind}Tensor")
    TENSOR_TYPES.wrap("torch._C._set_default_tensor_type")(_set_default_tensor_type)
