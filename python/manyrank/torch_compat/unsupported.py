"""What needs a real GPU fails here, and says why. torch.compile runs, but without Inductor."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from manyrank.torch_compat import native
from manyrank.torch_compat.import_hook import after_import

NO_GPU = "its devices are host memory, and only CPU kernels run on them"
COMPILE_NOTICE = "torch.compile ran without Inductor (as aot_eager): its code needs a real GPU"
PROFILER_NOTICE = "the profiler recorded CPU activity only: there is no GPU to trace"

# What cannot run and why, and the functions of torch._C that lead there.
NATIVE_REFUSALS = {
    ("nn.DataParallel", "use DistributedDataParallel"): "_scatter _gather _broadcast"
    " _broadcast_coalesced",
    ("this memory query", "its allocator keeps device statistics only"): "_cuda_memorySnapshot"
    " _cuda_record_memory_history _cuda_record_memory_history_legacy _cuda_hostMemoryStats",
    ("the sync debug mode", "its devices do not watch for syncs"): "_cuda_set_sync_debug_mode",
    ("CUDA code", NO_GPU): "_cuda_getCurrentBlasHandle _cuda_getStreamFromExternal"
    " _cuda_jiterator_compile_and_launch_kernel _cuda_cudaCachingAllocator_raw_alloc",
}


def refusal(what: str, why: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"manyrank cannot run {what}: {why}")

    return refuse


def install() -> None:
    torch._TorchCompileInductorWrapper.__call__ = _compile_without_inductor
    _profile_cpu_only()

    for (what, why), names in NATIVE_REFUSALS.items():
        for name in names.split():
            setattr(torch._C, name, refusal(what, why))
    graphs = refusal("CUDA graphs", "its devices run each op at once, so there is none to replay")
    torch.cuda.CUDAGraph.__new__ = staticmethod(graphs)
    torch.cuda.graph_pool_handle = torch.cuda.graphs.graph_pool_handle = graphs
    torch.cuda.MemPool.__new__ = staticmethod(refusal("memory pools or symmetric memory", NO_GPU))
    torch.cuda._get_pynvml_handler = refusal("NVML queries", NO_GPU)
    torch.UntypedStorage._share_cuda_ = refusal(
        "CUDA IPC", "send a CPU tensor to the other process, or use send and recv"
    )

    after_import("triton", _refuse_triton)
    after_import("torch.utils.cpp_extension", _refuse_cuda_extensions)
    after_import("torch._native", _drop_native_overrides)


def _compile_without_inductor(self: Any, graph: Any, inputs: Any, **options: Any) -> Any:
    if native().has_joined():
        native().notice(COMPILE_NOTICE)
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


def _profile_cpu_only() -> None:
    profile = torch.autograd.profiler.profile
    create = profile.__init__

    @functools.wraps(create)
    def create_for_cpu(self: Any, *args: Any, **options: Any) -> None:
        if options.pop("use_cuda", False) or options.get("use_device") == "cuda":
            options.update(use_device=None, use_cpu=True)
            native().notice(PROFILER_NOTICE)
        create(self, *args, **options)

    profile.__init__ = create_for_cpu


def _refuse_triton(module: Any) -> None:
    refuse = refusal("Triton kernels", f"{NO_GPU}. Use the model's plain PyTorch path")
    module.runtime.JITFunction.run = refuse
    # The autotuner asks for the driver before it launches anything.
    module.runtime.Autotuner.run = refuse


def _refuse_cuda_extensions(module: Any) -> None:
    compile_now = module._jit_compile

    def compile_unless_cuda(name: str, sources: Any, *args: Any, **kwargs: Any) -> Any:
        if any(map(module._is_cuda_file, [sources] if isinstance(sources, str) else sources)):
            refusal(f"the CUDA extension {name!r}", NO_GPU)()
        return compile_now(name, sources, *args, **kwargs)

    module._jit_compile = compile_unless_cuda


def _drop_native_overrides(module: Any) -> None:
    """Newer releases put Triton and CuTe kernels over some CUDA ops, after plugins have loaded."""
    if registry := getattr(module, "registry", None):
        registry.deregister_op_overrides(disable_dispatch_keys="CUDA")
