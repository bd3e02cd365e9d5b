"""Tells a failure about NaNs that they have the bits of poison, where that can be seen.

Poison is 0xFF in every byte. Arithmetic passes those bits on, while an invalid operation such as
0 / 0 makes other ones. A few CPU kernels, such as log1p's, do write 0xFF for their own NaNs, so the
hint gives the evidence and a way to check it.
"""

import contextlib
import ctypes
import dis
import inspect
import math
import re
import struct
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

# There is no bfloat16, because rounding to it turns every NaN into 0xFFFF.
INTEGER_OF = {torch.float16: torch.int16, torch.float32: torch.int32, torch.float64: torch.int64}
# What item() gives for poison of those types.
POISON_AS_FLOAT = {0xFFFF_FC00_0000_0000, 0xFFFF_FFFF_E000_0000, 0xFFFF_FFFF_FFFF_FFFF}
# Reading a huge tensor would make its untouched pages take up RAM.
MOST_ELEMENTS = 1 << 24
MOST_ITEMS = 256

NAN_IN_MESSAGE = re.compile(r"\bnans?\b|\b(non-?|not )finite\b", re.IGNORECASE)
# pytest adds the value of each part of a failed assertion, whatever was asserted about it.
PYTESTS_DETAILS = re.compile(r"^ *\+ +(where|and) .*", re.MULTILINE | re.DOTALL)
VALUE_CHECKS = {"isnan", "isfinite", "allclose", "isclose", "equal", "all"}
LOADS = ("LOAD_FAST", "LOAD_NAME", "LOAD_GLOBAL", "LOAD_DEREF")
ADVICE = (
    "manyrank fills fresh GPU memory with 0xFF bytes (poison), so the likely source is memory that"
    " was read before it was written, as from torch.empty. To check, run with MANYRANK_POISON=0"
    " or --no-poison."
)


@dataclass(frozen=True)
class NanCount:
    poisoned: int = 0
    others: int = 0


def hint_for(error: BaseException, is_users_file: Callable[[str], bool]) -> str:
    """Empty unless the error is about values, and all NaNs that it involves look like poison."""
    checks_values = False
    names_nans = bool(NAN_IN_MESSAGE.search(PYTESTS_DETAILS.sub("", str(error))))
    values: list[tuple[str, Any]] = []
    for frame, names in _failing_statements(error):
        is_users = is_users_file(frame.f_code.co_filename)
        if is_users:
            values.clear()  # what the callers of the user's function have passed may be unrelated
            attributes = {name for is_variable, name in names if not is_variable}
            checks_values = isinstance(error, AssertionError) and bool(attributes & VALUE_CHECKS)
        variables = [name for is_variable, name in names if is_variable]
        # A library's check raises far from where it has looked at its arguments.
        variables += [] if is_users else inspect.getargs(frame.f_code).args
        scope = {**frame.f_globals, **frame.f_locals}
        values += [pair for name in variables for pair in _unpacked(name, scope.get(name))]
    if not (names_nans or checks_values):
        return ""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        counts = [(name, _count_nans(value)) for name, value in values]
        found = [(name, count.poisoned) for name, count in counts if count.poisoned]
        if not found or any(count.others for _, count in counts) or not _is_poison_on():
            return ""
    name, number = found[0]
    nans = "a NaN" if number == 1 else f"{number} NaNs"
    return f"`{name}` has {nans} with the bits of poison. {ADVICE}"


def _failing_statements(error: BaseException) -> Iterator[tuple[FrameType, list[tuple[bool, str]]]]:
    """Each frame, with the variables (True) and attributes (False) named where it has failed."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for frame, place in zip(frames, traceback.extract_tb(error.__traceback__), strict=False):
        lines = range(place.lineno or 0, (place.end_lineno or place.lineno or 0) + 1)
        names = []
        for step in dis.get_instructions(frame.f_code):
            is_variable = step.opname.startswith(LOADS)
            is_named = is_variable or step.opname in ("LOAD_ATTR", "LOAD_METHOD")
            if is_named and step.positions and step.positions.lineno in lines:
                loaded = step.argval if isinstance(step.argval, tuple) else (step.argval,)
                names += [(is_variable, name) for name in loaded]
        yield frame, names


def _unpacked(name: str, value: Any) -> list[tuple[str, Any]]:
    if type(value) in (list, tuple):
        value = dict(enumerate(value[:MOST_ITEMS]))
    if not issubclass(type(value), dict):
        return [(name, value)]
    return [(f"{name}[{key!r}]", item) for key, item in list(value.items())[:MOST_ITEMS]]


def _count_nans(value: Any) -> NanCount:
    if type(value) is float and math.isnan(value):
        is_poison = struct.unpack("Q", struct.pack("d", value))[0] in POISON_AS_FLOAT
        return NanCount(int(is_poison), int(not is_poison))
    if type(value) in (torch.Tensor, torch.nn.Parameter) and value.dtype in INTEGER_OF:
        with contextlib.suppress(RuntimeError):  # it has no bytes, or is not dense
            if (value.is_cuda or value.is_cpu) and 0 < value.numel() <= MOST_ELEMENTS:
                host = _on_host(value)
                poisoned = int((host.view(INTEGER_OF[value.dtype]) == -1).sum())
                return NanCount(poisoned, int(host.isnan().sum()) - poisoned)
    return NanCount()


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    """The same bytes as a CPU tensor. An op on the device could wait, or cause a finding."""
    storage = tensor.untyped_storage()
    if not storage.nbytes() or not storage.data_ptr():
        raise RuntimeError("its storage has been freed")
    memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    flat = torch.frombuffer(memory, dtype=tensor.dtype, count=len(memory) // tensor.itemsize)
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _is_poison_on() -> bool:
    if not torch.cuda.is_initialized():
        return False
    fresh = torch.empty(64, dtype=torch.int64, device="cuda")
    return bool((_on_host(fresh) == -1).all())
