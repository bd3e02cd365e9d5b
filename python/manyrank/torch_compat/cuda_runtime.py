"""torch.cuda.cudart(): the few functions of the CUDA runtime that PyTorch offers to Python."""

import bisect
import functools
from types import SimpleNamespace
from typing import Any

import torch

from manyrank.torch_compat.refusals import NO_GPU, refusal
from manyrank.torch_compat.registry import Patches
from manyrank.torch_compat.state import native

# Portable, mapped, I/O memory and read-only. None of them matters to host memory.
REGISTER_FLAGS = 0b1111

# Applied at the first registration, so that other programs keep the faster kernel in C++.
PINNING = Patches("memory that cudaHostRegister has been given is pinned")


class ErrorCode(int):
    """cudaError."""

    success = 0

    @property
    def value(self) -> int:
        return int(self)


SUCCESS, INVALID_VALUE, ALREADY_REGISTERED, NOT_REGISTERED = map(ErrorCode, (0, 1, 712, 713))
ERROR_TEXTS: dict[int, str] = {
    SUCCESS: "no error",
    INVALID_VALUE: "invalid argument",
    ALREADY_REGISTERED: "part or all of the requested memory range is already mapped",
    NOT_REGISTERED: "pointer does not correspond to a registered memory region",
}


class RegisteredMemory:
    """Disjoint ranges of host memory.

    It has no lock, because PyTorch unregisters memory in finalizers, which can interrupt a method.
    """

    def __init__(self) -> None:
        self._ranges: list[tuple[int, int]] = []  # sorted pairs of a start and an end

    def overlaps(self, start: int, size: int) -> bool:
        last = self._last_before(start + size)
        return last is not None and last[1] > start

    def register(self, start: int, size: int, flags: int, /) -> ErrorCode:
        if start <= 0 or size <= 0 or flags & ~REGISTER_FLAGS:
            return INVALID_VALUE
        if self.overlaps(start, size):
            return ALREADY_REGISTERED
        _let_is_pinned_know()
        bisect.insort(self._ranges, (start, start + size))
        return SUCCESS

    def unregister(self, start: int, /) -> ErrorCode:
        last = self._last_before(start + 1)
        if last is None or last[0] != start:
            return NOT_REGISTERED
        self._ranges.remove(last)
        return SUCCESS

    def _last_before(self, address: int) -> tuple[int, int] | None:
        ranges = self._ranges.copy()
        count = bisect.bisect_left(ranges, (address, 0))
        return ranges[count - 1] if count else None


_registered = RegisteredMemory()


@functools.cache
def _let_is_pinned_know() -> None:
    PINNING.apply()


@PINNING.kernel("is_pinned", ("CPU",))
def _is_pinned(tensor: torch.Tensor, device: Any = None) -> bool:
    generic = torch._C.DispatchKey.CompositeExplicitAutograd
    if torch.ops.aten.is_pinned.default._op_dk(generic, tensor, device):
        return True
    address = tensor.untyped_storage().data_ptr()
    return not native().is_in_bad_fork() and _registered.overlaps(address, 1)


RUNTIME = SimpleNamespace(
    cudaError=ErrorCode,
    cudaGetErrorString=lambda code: ERROR_TEXTS.get(code, "CUDA error"),
    cudaHostRegister=_registered.register,
    cudaHostUnregister=_registered.unregister,
    cudaMemGetInfo=torch._C._accelerator_getMemoryInfo,
    cudaProfilerStart=lambda: SUCCESS,
    cudaProfilerStop=lambda: SUCCESS,
    cudaStreamCreate=refusal("torch.cuda.cudart().cudaStreamCreate", NO_GPU),
    cudaStreamDestroy=refusal("torch.cuda.cudart().cudaStreamDestroy", NO_GPU),
)
