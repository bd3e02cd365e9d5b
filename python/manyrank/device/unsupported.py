"""What needs a real GPU fails here, and says why. torch.compile runs, but without Inductor."""

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

import torch

from manyrank.device import native

NO_GPU = "its devices are host memory, and only CPU kernels run on them"
COMPILE_NOTICE = "torch.compile ran without Inductor (as aot_eager): its code needs a real GPU"


def refusal(what: str, why: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"manyrank cannot run {what}: {why}")

    return refuse


def install() -> None:
    torch._TorchCompileInductorWrapper.__call__ = _compile_without_inductor

    graphs = refusal("CUDA graphs", "its devices run each op at once, so there is none to replay")
    torch.cuda.CUDAGraph.__new__ = staticmethod(graphs)
    torch.cuda.graph_pool_handle = torch.cuda.graphs.graph_pool_handle = graphs
    torch.UntypedStorage._share_cuda_ = refusal(
        "CUDA IPC", "send a CPU tensor to the other process, or use send and recv"
    )
    for name in ("_scatter", "_gather", "_broadcast", "_broadcast_coalesced"):
        setattr(torch._C, name, refusal("nn.DataParallel", "use DistributedDataParallel"))
    for name in ("memorySnapshot", "record_memory_history", "record_memory_history_legacy"):
        history = refusal("memory snapshots", "its allocator keeps statistics, but no history")
        setattr(torch._C, f"_cuda_{name}", history)
    for name in (
        "getCurrentBlasHandle",
        "getStreamFromExternal",
        "jiterator_compile_and_launch_kernel",
    ):
        setattr(torch._C, f"_cuda_{name}", refusal("CUDA code", NO_GPU))

    _after_import("triton", _refuse_triton)
    _after_import("torch.utils.cpp_extension", _refuse_cuda_extensions)
    _after_import("torch._native", _drop_native_overrides)


def _compile_without_inductor(self: Any, graph: Any, inputs: Any, **options: Any) -> Any:
    if native().has_joined():
        native().notice(COMPILE_NOTICE)
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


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


def _after_import(name: str, patch: Callable[[Any], None]) -> None:
    if name in sys.modules:
        patch(sys.modules[name])
    else:
        sys.meta_path.insert(0, _ImportHook(name, patch))


class _ImportHook(importlib.abc.MetaPathFinder):
    """Patches one module as soon as it has run, without importing it ahead of need."""

    def __init__(self, name: str, patch: Callable[[Any], None]) -> None:
        self._name, self._patch, self._searching = name, patch, False

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                self._patch(module)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec
