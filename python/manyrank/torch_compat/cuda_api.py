"""torch.cuda, whose native half is missing from a CPU build and talks to a driver in a CUDA one."""

import uuid
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

from manyrank.torch_compat import native
from manyrank.torch_compat.streams import Event, Stream

C = torch._C
CUDA_DEVICE_TYPE = 1
OLD_TENSOR_TYPES = "Bool Byte Char Short Int Long Half BFloat16 Float Double"


@dataclass(frozen=True)
class DeviceProperties:
    """Compute capability 9.0, whose NCCL arithmetic the reductions follow."""

    total_memory: int
    uuid: uuid.UUID
    pci_bus_id: int
    name: str = "manyrank virtual GPU"
    major: int = 9
    minor: int = 0
    multi_processor_count: int = 132
    max_threads_per_multi_processor: int = 2048
    max_threads_per_block: int = 1024
    regs_per_multiprocessor: int = 65536
    shared_memory_per_block: int = 49152
    L2_cache_size: int = 50 << 20
    warp_size: int = 32
    is_integrated: int = 0
    is_multi_gpu_board: int = 0
    pci_device_id: int = 0
    pci_domain_id: int = 0
    gcnArchName: str = ""


def install() -> None:
    cuda = torch.cuda
    for name, function in (_device_functions() | _memory_functions()).items():
        setattr(C, f"_cuda_{name}", function)
    C._has_cuda = True
    C._has_cudnn = False
    C._set_cudnn_enabled(False)
    torch.backends.cudnn.m._init = lambda: False
    torch.backends.cudnn.m.is_acceptable = lambda tensor: False
    # Its fast path needs nested tensors.
    torch.backends.mha.set_fastpath_enabled(False)

    cuda.Stream = cuda.streams.Stream = Stream
    cuda.Event = cuda.streams.Event = Event
    cuda._exchange_device = _exchange_device
    # Dynamo wants these to be two functions.
    cuda._maybe_exchange_device = lambda index: _exchange_device(index)
    cuda._is_in_bad_fork = native().is_in_bad_fork
    cuda._get_device_properties = _properties
    cuda._device_count_nvml = native().device_count
    cuda._cudart = _runtime()
    cuda.graphs._cuda_isCurrentStreamCapturing = C._cuda_isCurrentStreamCapturing
    # Checks of the driver and of the build's GPU architectures.
    cuda._queued_calls[:] = [
        entry for entry in cuda._queued_calls if not entry[0].__name__.startswith("_check_")
    ]
    cuda.nvtx._nvtx = SimpleNamespace(
        **dict.fromkeys(
            ("rangePushA", "rangePop", "rangeStartA", "rangeEnd", "markA"), lambda *args: 0
        )
    )
    _patch_storage()
    if not torch.version.cuda:
        _replace_tensor_types()


def _device_functions() -> dict[str, Any]:
    def initialize() -> None:
        # Until this runs, is_initialized() is false and DeviceMesh picks the rank's device.
        native().initialize()
        devices = range(native().device_count())
        torch.cuda.default_generators = tuple(map(native().default_generator, devices))

    def count_and_fix() -> int:
        # It starts a real driver, which reads CUDA_VISIBLE_DEVICES once.
        return len(native().fix_visible_devices())

    def current_stream(index: int) -> tuple[int, int, int]:
        stream = C._accelerator_getStream(index)
        return stream.stream_id, stream.device_index, stream.device_type

    def set_stream(**ids: int) -> None:
        C._accelerator_setStream(torch.Stream(**ids))

    return {
        "init": initialize,
        "isInBadFork": native().is_in_bad_fork,
        "getDeviceCount": count_and_fix,
        "getArchFlags": lambda: "sm_90",
        "getDevice": C._accelerator_getDeviceIndex,
        "setDevice": C._accelerator_setDeviceIndex,
        "exchangeDevice": _exchange_device,
        "maybeExchangeDevice": _exchange_device,
        "getCurrentStream": current_stream,
        "getCurrentRawStream": lambda index: current_stream(index)[0],
        "getDefaultStream": lambda index: (0, index, CUDA_DEVICE_TYPE),
        "setStream": set_stream,
        "synchronize": lambda: C._accelerator_synchronizeDevice(C._accelerator_getDeviceIndex()),
        "isCurrentStreamCapturing": lambda: False,
        "hasPrimaryContext": lambda index: torch.cuda.is_initialized(),
        "canDeviceAccessPeer": lambda one, other: one != other,
        # A kernel that only takes time has no effect on what is computed or found.
        "sleep": lambda cycles: None,
        "ipc_collect": lambda: None,
        "clearCublasWorkspaces": lambda: None,
        "get_sync_debug_mode": lambda: 0,
    }


def _memory_functions() -> dict[str, Any]:
    fractions: dict[int, float] = {}

    def set_fraction(fraction: float, index: int) -> None:
        native().set_memory_limit(index, int(fraction * _properties(index).total_memory))
        fractions[index] = fraction

    def stats(index: int) -> Any:
        torch.cuda.init()
        return {"max_split_size": -1} | C._accelerator_getDeviceStats(index)

    return {
        "emptyCache": C._accelerator_emptyCache,
        "memoryStats": stats,
        "resetPeakMemoryStats": C._accelerator_resetPeakStats,
        "resetAccumulatedMemoryStats": C._accelerator_resetAccumulatedStats,
        "setMemoryFraction": set_fraction,
        "getMemoryFraction": lambda index: fractions.get(index, 1.0),
        "getAllocatorBackend": lambda: "native",
    }


def _runtime() -> SimpleNamespace:
    """What torch.cuda.cudart() returns."""
    return SimpleNamespace(
        cudaError=SimpleNamespace(success=0),
        cudaMemGetInfo=C._accelerator_getMemoryInfo,
        cudaProfilerStart=lambda: 0,
        cudaProfilerStop=lambda: 0,
    )


def _exchange_device(index: int) -> int:
    return -1 if index < 0 else int(C._accelerator_exchangeDevice(index))


def _properties(index: int) -> DeviceProperties:
    _, total = C._accelerator_getMemoryInfo(index)
    physical = native().fix_visible_devices()[index]
    return DeviceProperties(total, uuid.UUID(int=physical + 1), physical)


class _TensorType(type):
    dtype: torch.dtype
    on_cpu: Any

    def __call__(cls, *args: Any, device: Any = "cuda") -> Any:
        return cls.on_cpu(*args).to(device)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, torch.Tensor) and value.is_cuda and value.dtype == cls.dtype


def _replace_tensor_types() -> None:
    """A CPU build has torch.cuda.FloatTensor and its kin, but refuses to call them."""
    for kind in OLD_TENSOR_TYPES.split():
        name = f"{kind}Tensor"
        on_cpu = getattr(torch, name)
        members = {"on_cpu": on_cpu, "dtype": on_cpu.dtype, "is_cuda": True}
        # Tensor.type() reads the class's name.
        setattr(torch.cuda, name, _TensorType(f"torch.cuda.{name}", (), members))


def _patch_storage() -> None:
    """Two methods of storages are bound to CUDA's allocator when PyTorch is compiled."""
    base = C.StorageBase

    def new(cls: type, *args: Any, **options: Any) -> Any:
        device = options.get("device")
        if device is None or torch.device(device).type != "cuda":
            return base.__new__(cls, *args, **options)
        with C._DisableTorchDispatch(), C.DisableTorchFunction():
            if args and not isinstance(args[0], int):
                return torch.tensor(args[0], dtype=torch.uint8, device=device).untyped_storage()
            return torch.empty(args or 0, dtype=torch.uint8, device=device).untyped_storage()

    def resize_(self: Any, size: int) -> Any:
        if self.device.type != "cuda":
            return base.resize_(self, size)
        native().resize_storage(self, size)
        return self

    torch.UntypedStorage.__new__ = staticmethod(new)
    torch.UntypedStorage.resize_ = resize_
