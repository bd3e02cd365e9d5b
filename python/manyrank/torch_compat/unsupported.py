"""What needs a real GPU fails here, and says why. torch.compile runs, but without Inductor."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from manyrank.torch_compat.refusals import NO_GPU, NO_IPC, refusal
from manyrank.torch_compat.registry import Patches
from manyrank.torch_compat.state import native

COMPILE_NOTICE = "torch.compile ran without Inductor (as aot_eager): its code needs a real GPU"
PROFILER_NOTICE = "the profiler recorded CPU activity only: there is no GPU to trace"

NO_POOLS = "its memory pools hold plain device memory only"
NO_HISTORY = "its allocator keeps device statistics only"
NO_NVML = "NVML does not know its devices"
NO_TUNING = "TunableOp chooses among GPU kernels, and only CPU kernels run on its devices"
ONE_DEVICE_EACH = "use DistributedDataParallel or torch.distributed, with one rank for each device"

PATCHES = Patches("it needs a real GPU")
OVERRIDES = Patches(
    "torch puts Triton and CuTe kernels over some CUDA ops, after plugins have loaded",
    after_import="torch._native",
)


def install() -> None:
    for patches in (PATCHES, OVERRIDES):
        patches.apply()


def _refusing(name: str, why: str, original: Any) -> Any:
    """A class stays itself, for isinstance(), but its constructor and static methods refuse."""
    if not isinstance(original, type):
        return functools.wraps(original)(refusal(name, why))
    for key, member in list(vars(original).items()):
        if isinstance(member, staticmethod | classmethod) and not key.startswith("_"):
            setattr(original, key, staticmethod(refusal(f"{name}.{key}", why)))
    original.__new__ = staticmethod(refusal(name, why))  # type: ignore[method-assign]
    return original


def _refuse(names: str, why: str, home: str = "", **options: Any) -> None:
    """Functions or classes of torch.cuda. `home` is the submodule that it imports them from."""
    for name in names.split():
        target, also = f"torch.cuda.{name}", home and f"torch.cuda.{home}.{name}"
        PATCHES.derive(target, functools.partial(_refusing, target, why), also=also, **options)


def _refuse_native(names: str, what: str, why: str, **options: Any) -> None:
    """Functions of torch._C. `what` names the public functions that lead there."""
    for name in names.split():
        PATCHES.add(f"torch._C.{name}", refusal(what, why), **options)


PATCHES.derive(
    "torch.accelerator.Graph",
    functools.partial(_refusing, "torch.accelerator.Graph", "use torch.cuda.CUDAGraph"),
    since=(2, 14),
)
_refuse("memory.HostMemPool memory.LocalizedAllocator", NO_POOLS, since=(2, 16))
_refuse("CUDAPluggableAllocator caching_allocator_delete", NO_GPU, "memory")
_refuse("ExternalStream GreenContext", NO_GPU)
_refuse("green_contexts.SMPartition", NO_GPU, since=(2, 15))
PATCHES.replace(
    "torch.cuda.green_contexts.get_num_locality_domains", lambda device_id=None: 1, since=(2, 15)
)
PATCHES.replace(
    "torch.cuda.green_contexts.is_localization_supported",
    lambda device_id=None: False,
    since=(2, 15),
)
_refuse("gds.GdsFile gds.gds_register_buffer gds.gds_deregister_buffer", NO_GPU)
PATCHES.replace("torch.cuda.gds.is_available", lambda: False, since=(2, 14))
PATCHES.replace("torch.cuda._get_pynvml_handler", refusal("NVML queries", NO_NVML))
_refuse("nccl.all_reduce nccl.reduce nccl.broadcast nccl.all_gather", ONE_DEVICE_EACH)
_refuse("nccl.reduce_scatter nccl.unique_id nccl.init_rank", ONE_DEVICE_EACH)
PATCHES.replace("torch.cuda.nccl.is_available", lambda tensors: False)
PATCHES.replace("torch.UntypedStorage._share_cuda_", refusal("CUDA IPC", NO_IPC))

_refuse_native(
    "_scatter _scatter_out _gather _gather_out _broadcast _broadcast_out _broadcast_coalesced",
    "nn.DataParallel, or torch.cuda.comm's scatter, gather, broadcast and broadcast_coalesced",
    ONE_DEVICE_EACH,
)
_refuse_native(
    "_cuda_hostMemoryStats",
    "torch.cuda.host_memory_stats or host_memory_stats_as_nested_dict",
    NO_HISTORY,
)
_refuse_native("_cuda_getCurrentBlasHandle", "torch.cuda.current_blas_handle", NO_GPU)
_refuse_native(
    "_cuda_getCurrentSolverHandle", "torch.cuda.current_solver_handle", NO_GPU, since=(2, 13)
)
_refuse_native("_cuda_getStreamFromExternal", "torch.cuda.get_stream_from_external", NO_GPU)
_refuse_native("_cuda_jiterator_compile_and_launch_kernel", "torch.cuda.jiterator", NO_GPU)
_refuse_native("_cuda_cudaCachingAllocator_raw_alloc", "torch.cuda.caching_allocator_alloc", NO_GPU)
_refuse_native("_cuda_changeCurrentAllocator", "torch.cuda.change_current_allocator", NO_GPU)


@PATCHES.edit("torch.cuda.tunable")
def _keep_tuning_off(tunable: Any) -> None:
    """Its switches say that they are off, and can be turned off. All else is refused."""

    def switch(refuse: Callable[[], NoReturn]) -> Callable[..., None]:
        return lambda val=True: refuse() if val else None

    for name in tunable.__all__:
        refuse = refusal(f"torch.cuda.tunable.{name}", NO_TUNING)
        if name.endswith("is_enabled"):
            setattr(tunable, name, lambda: False)
        else:
            setattr(tunable, name, switch(refuse) if name.endswith("enable") else refuse)


@PATCHES.edit("torch.cuda.sparse")
def _refuse_sparse_tensor_types(sparse: Any) -> None:
    for name in [name for name in vars(sparse) if name.endswith("Tensor")]:
        title = f"torch.cuda.sparse.{name}"
        refuse = refusal(title, "its devices hold dense tensors only")
        setattr(sparse, name, type(title, (), {"__new__": refuse}))


def _compile_without_inductor(self: Any, graph: Any, inputs: Any, **options: Any) -> Any:
    if native().has_joined():
        native().notice(COMPILE_NOTICE)
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


PATCHES.replace("torch._TorchCompileInductorWrapper.__call__", _compile_without_inductor)


@PATCHES.wrap("torch.autograd.profiler.profile.__init__")
def _profile_cpu_only(create: Callable[..., None], /, *args: Any, **options: Any) -> None:
    if options.pop("use_cuda", False) or options.get("use_device") == "cuda":
        options.update(use_device=None, use_cpu=True)
        native().notice(PROFILER_NOTICE)
    create(*args, **options)


@OVERRIDES.edit("torch._native.registry.deregister_op_overrides", since=(2, 12))
def _drop_overrides(deregister: Callable[..., None]) -> None:
    deregister(disable_dispatch_keys="CUDA")
