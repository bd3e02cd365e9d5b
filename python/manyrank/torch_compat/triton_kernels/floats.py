"""bfloat16 and 8-bit floats. NumPy has no such types, so the interpreter holds only their bits."""

import functools
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

NARROW = ("bf16", "fp8e4nv", "fp8e5")


def is_narrow(dtype: Any) -> bool:
    return dtype.scalar.name in NARROW


def widen(handle: Any) -> Any:
    """A narrow float as the float32 of the same value. Any other handle is returned as it is."""
    if not is_narrow(handle.dtype):
        return handle
    if handle.dtype.scalar.is_bf16():
        return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
    return TensorHandle(_values_of(handle.dtype.scalar.name)[handle.data], tl.float32)


def narrow(values: Any, dtype: Any, *, toward_zero: bool = False) -> Any:
    """Rounds to the nearest value, and ties to even. 8-bit floats saturate, as on a GPU."""
    values = values.astype(np.float32, copy=False)
    if dtype.is_bf16():
        bits = values.view(np.uint32)
        rounded = bits if toward_zero else bits + 0x7FFF + ((bits >> 16) & 1)
        codes = np.where(np.isnan(values), 0x7FFF, rounded >> 16)
        return TensorHandle(codes.astype(np.uint16), dtype)
    positive = _values_of(dtype.name)[:128]
    finite, size = positive[np.isfinite(positive)], np.abs(values)
    if toward_zero:
        codes = np.searchsorted(finite, size, "right") - 1
    else:
        middles = (finite[:-1] + finite[1:]) / 2
        lower, upper = np.searchsorted(middles, size), np.searchsorted(middles, size, "right")
        codes = np.where(lower & 1, upper, lower)
    codes = np.where(np.isnan(values), 0x7F, codes | np.signbit(values) * 0x80)
    return TensorHandle(codes.astype(np.uint8), dtype)


@functools.cache
def _values_of(name: str) -> Any:
    """The value of each of the 256 codes of an 8-bit float."""
    if name == "fp8e5":  # the upper byte of a float16
        return (np.arange(256, dtype=np.uint16) << 8).view(np.float16).astype(np.float32)
    exponent, fraction = np.divmod(np.arange(128), 8)
    positive = np.where(exponent, 8 + fraction, 2 * fraction) * 2.0 ** (exponent - 10)
    positive[-1] = np.nan
    return np.concatenate([positive, -positive]).astype(np.float32)
