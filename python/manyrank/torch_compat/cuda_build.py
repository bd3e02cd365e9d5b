"""What makes a CPU build of torch answer as a CUDA build does, where libraries ask."""

import logging

import torch

from manyrank.hardware import CUDA_VERSION
from manyrank.torch_compat.registry import Patches

PATCHES = Patches("libraries take a torch that has CUDA devices for a CUDA build")
EXTENSIONS = Patches(
    "a CPU build cannot link CUDA extensions, even if this machine has a CUDA toolkit",
    after_import="torch.utils.cpp_extension",
)


def install() -> None:
    if torch.version.cuda is None:
        PATCHES.apply()
        EXTENSIONS.apply()
        logging.getLogger("torch.utils.flop_counter").addFilter(_is_not_about_missing_triton)


def _is_not_about_missing_triton(record: logging.LogRecord) -> bool:
    """A CUDA build comes with Triton, so torch would warn in every job that it is missing."""
    return not str(record.msg).startswith("triton not found")


_major, _minor = CUDA_VERSION
PATCHES.replace("torch.version.cuda", f"{_major}.{_minor}")
PATCHES.add("torch._C._cuda_getCompiledVersion", lambda: _major * 1000 + _minor * 10)
EXTENSIONS.replace("torch.utils.cpp_extension.CUDA_HOME", None)

# torch.compiler.reset() imports Inductor's module for CUDA graphs, which imports these two.
PATCHES.add("torch._C._cuda_CUDAAllocator_AllocatorState", type("AllocatorState", (), {}))
PATCHES.add("torch._C._set_cached_tensors_enabled", lambda enabled: None)
