"""Refuses CUDA extensions by name, whether they are compiled now or were built before."""

import functools
import os
import struct
from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from types import BuiltinFunctionType, ModuleType
from typing import Any, BinaryIO

import torch

from manyrank.torch_compat.refusals import NO_GPU, refusal
from manyrank.torch_compat.registry import Patches
from manyrank.torch_compat.state import native

WHY = f"{NO_GPU}. Use the library's plain PyTorch or Triton path, or run with --on gpu"

SOURCES = Patches("CUDA extensions need a real GPU", after_import="torch.utils.cpp_extension")
BINARIES = Patches("a CUDA extension would launch its kernels on host memory")

# In a 64-bit ELF file: where the section headers are, their size and number, and which of them is
# that of their names; and in each header, the section's name, offset and size.
FILE_HEADER = struct.Struct("<40xQ10xHHH")
SECTION_HEADER = struct.Struct("<I20xQQ")


def install() -> None:
    SOURCES.apply()
    BINARIES.apply()


def refuse(name: str) -> None:
    refusal(f"the CUDA extension {name!r}", WHY)()


@SOURCES.wrap("torch.utils.cpp_extension._jit_compile")
def _compile_unless_cuda(
    compile_now: Callable[..., Any], /, name: str, sources: Any, *args: Any, **kwargs: Any
) -> Any:
    files = [sources] if isinstance(sources, str) else sources
    if any(map(torch.utils.cpp_extension._is_cuda_file, files)):
        refuse(name)
    return compile_now(name, sources, *args, **kwargs)


@BINARIES.wrap("importlib.machinery.ExtensionFileLoader.create_module")
def _load(
    create: Callable[..., ModuleType], /, loader: ExtensionFileLoader, spec: ModuleSpec
) -> ModuleType:
    """The ops that it defines must run their CPU kernels, or be refused."""
    if not _is_cuda_extension(loader.path):
        return create(loader, spec)
    created: list[ModuleType] = []
    try:
        native().route_new_ops(lambda: created.append(create(loader, spec)))
    except ImportError as error:  # a CPU build of torch lacks the libraries that it links
        error.msg = f"{error.msg}\nmanyrank cannot run the CUDA extension {spec.name!r}: {WHY}"
        error.args = (error.msg,)
        raise
    return created[0]


@BINARIES.wrap("importlib.machinery.ExtensionFileLoader.exec_module")
def _guard_functions(
    execute: Callable[..., None], /, loader: ExtensionFileLoader, module: ModuleType
) -> None:
    """The import succeeds, since many an extension is imported but unused, or has CPU code too."""
    execute(loader, module)
    if _is_cuda_extension(loader.path):
        for name, member in list(vars(module).items()):
            if isinstance(member, BuiltinFunctionType):
                setattr(module, name, _for_cpu_only(f"{loader.name}.{name}", member))


def _for_cpu_only(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def guarded(*args: Any, **options: Any) -> Any:
        if _has_gpu_tensor([args, list(options.values())]):
            refuse(name)
        return function(*args, **options)

    return guarded


def _has_gpu_tensor(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_has_gpu_tensor, value))
    return isinstance(value, torch.Tensor) and value.is_cuda


def _is_cuda_extension(path: str) -> bool:
    """Whether the library has GPU code in it, and links PyTorch."""
    try:
        with open(path, "rb") as file:
            sections = _sections_of(file)
            if b".nv_fatbin" not in sections:
                return False
            names = _read(file, *sections[b".dynstr"])
    except (OSError, OverflowError, LookupError, struct.error):
        return False
    return b"libc10" in names or b"libtorch" in names


def _sections_of(file: BinaryIO) -> dict[bytes, tuple[int, int]]:
    """The offset and size of each section, by name."""
    start = file.read(FILE_HEADER.size)
    if not start.startswith(b"\x7fELF\x02\x01"):
        return {}
    offset, size, count, names_index = FILE_HEADER.unpack(start)
    table = _read(file, offset, size * count)
    headers = [SECTION_HEADER.unpack_from(table, index * size) for index in range(count)]
    names = _read(file, *headers[names_index][1:])
    return {names[name : names.find(0, name)]: (begin, size) for name, begin, size in headers}


def _read(file: BinaryIO, offset: int, size: int) -> bytes:
    return os.pread(file.fileno(), min(size, os.fstat(file.fileno()).st_size), offset)
