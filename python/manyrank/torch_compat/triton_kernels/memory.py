"""Checks each load and store of a kernel, and tells the race checker of it, before it happens."""

import copy
import sys
import traceback
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from manyrank.torch_compat.state import native
from manyrank.torch_compat.triton_kernels import source

ADVICE = "Mask the lanes that lie outside the tensor, and check the grid and the strides."
NO_DEVICE = -1  # of a block in host memory
MOST_PROBED_ACCESSES = 4096


@dataclass(frozen=True)
class Buffer:
    """The storage of a kernel's argument. Pointers that derive from it must stay inside."""

    name: str
    begin: int
    size: int
    is_on_device: bool


def tie(pointer: Any, name: str, argument: Any) -> None:
    """Ties the interpreter's handle of a pointer to the storage of the tensor that it came from."""
    tensor = argument if isinstance(argument, torch.Tensor) else getattr(argument, "base", None)
    if not isinstance(tensor, torch.Tensor):
        return
    if not tensor.data_ptr():
        buffer = Buffer(name, 0, 0, is_on_device=False)
    elif tensor.is_cuda and tensor.device.index != (device := torch.cuda.current_device()):
        raise _wrong_device(f"Pointer argument {name}", tensor.device.index, device)
    elif tensor.is_cuda or tensor.is_pinned():
        storage = tensor.untyped_storage()
        buffer = Buffer(name, storage.data_ptr(), storage.nbytes(), tensor.is_cuda)
    else:
        raise ValueError(f"Pointer argument {name} cannot be accessed from Triton (cpu tensor?)")
    set_buffer(pointer, buffer)


def _wrong_device(what: str, owner: int, device: int) -> ValueError:
    return ValueError(
        f"{what} is on cuda:{owner}, but Triton launches on the current device, cuda:{device}. "
        "Keep a kernel's tensors on one GPU, and call torch.cuda.set_device with it first."
    )


def set_buffer(pointer: Any, buffer: Buffer | None) -> None:
    # The interpreter hands a pointer's type object on to every pointer that it computes from it.
    pointer.dtype = copy.copy(pointer.dtype)
    pointer.dtype.buffer = buffer


def buffer_of(pointer: Any) -> Buffer | None:
    """None for a pointer that the kernel made from an integer, or chose among several."""
    return getattr(pointer.dtype, "buffer", None)


def title_of(kernel: str) -> str:
    return f"the Triton kernel {kernel}"


class KernelMemory:
    """Device memory, as one launch uses it."""

    def __init__(self, kernel: str, device: int) -> None:
        self._title, self._device = title_of(kernel), device

    def use(self, pointers: Any, mask: Any, *, writes: bool) -> Any:
        """Returns `mask` once its lanes, or all if it is None, may be read or written."""
        runs, buffer = _runs_in(pointers, mask), buffer_of(pointers)
        if not runs:
            return mask
        verb = "writes" if writes else "reads"
        if buffer is None:
            self._require_live(runs, verb)
        else:
            self._require_inside(buffer, runs, verb)
        if buffer is None or buffer.is_on_device:
            accesses = [(begin, end - begin, writes) for begin, end in runs]
            native().announce(self._title, self._device, accesses)
        return mask

    def _require_inside(self, buffer: Buffer, runs: list[tuple[int, int]], verb: str) -> None:
        before, after = buffer.begin - runs[0][0], runs[-1][1] - buffer.begin - buffer.size
        storage = f"{buffer.name}, whose storage has {buffer.size} bytes"
        if before > 0:
            self._fail(f"{verb} {before} bytes before the start of {storage}")
        if after > 0:
            self._fail(f"{verb} up to {after} bytes past the end of {storage}")

    def _require_live(self, runs: list[tuple[int, int]], verb: str) -> None:
        for begin, end in runs:
            while begin < end:
                block = native().block_of(begin)
                if block is None or begin >= block[0] + block[1]:
                    self._fail(f"{verb} an address that is in no live GPU tensor")
                if block[2] not in (self._device, NO_DEVICE):
                    what = f"An address that {self._title} {verb}"
                    raise _wrong_device(what, block[2], self._device)
                begin = block[0] + block[1]

    def _fail(self, what: str) -> NoReturn:
        places = [
            (frame.f_code.co_filename, line, source.is_kernel_frame(frame))
            for frame, line in traceback.walk_stack(sys._getframe())
        ]
        file, line = next((file, line) for file, line, is_kernel in places if is_kernel)
        rows = [(-1, file, line, what)]
        users_file, users_line = native().caller_site()
        if users_line and (users_file, users_line) != (file.encode(errors="replace"), line):
            rows.append((-1, users_file, users_line, "leads to that kernel"))
        headline = f"{self._title} goes out of bounds"
        native().flag("invalid-buffer", headline, rows, ADVICE)
        raise RuntimeError(f"invalid-buffer: {headline}: it {what}")


class WriteProbe:
    """Stands in for device memory, and notes where a kernel tries to write."""

    def __init__(self) -> None:
        self._first_runs: dict[str, tuple[int, int]] = {}
        self._locks: set[str] = set()
        self._accesses = 0

    def use(self, pointers: Any, mask: Any, *, writes: bool) -> Any:
        """Returns a mask with no lane, so that nothing is touched."""
        self._accesses += 1
        if self._accesses > MOST_PROBED_ACCESSES:
            raise TimeoutError("the kernel may be waiting for a value")
        if writes and (buffer := buffer_of(pointers)):
            if mask is None:  # a compare-and-swap
                self._locks.add(buffer.name)
            for begin, end in _runs_in(pointers, mask)[:1]:
                if buffer.begin <= begin and end <= buffer.begin + buffer.size:
                    self._first_runs.setdefault(buffer.name, (begin, end))
        return TensorHandle(np.zeros(pointers.data.shape, bool), tl.int1)

    def written(self) -> dict[str, tuple[int, int]]:
        """The first addresses written in each argument. A kernel leaves a lock as it was."""
        return {name: run for name, run in self._first_runs.items() if name not in self._locks}


def _runs_in(pointers: Any, mask: Any) -> list[tuple[int, int]]:
    """The begin and end of each stretch of adjacent elements, in ascending order."""
    lanes = pointers.data
    if mask is not None:
        lanes = lanes[np.broadcast_to(mask.data, lanes.shape).astype(bool, copy=False)]
    width = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
    ordered = np.sort(lanes, axis=None)
    if not ordered.size:
        return []
    gaps = np.flatnonzero(np.diff(ordered) > width)
    firsts = [int(ordered[0]), *ordered[gaps + 1].tolist()]
    lasts = [*ordered[gaps].tolist(), int(ordered[-1])]
    return [(first, last + width) for first, last in zip(firsts, lasts, strict=True)]
