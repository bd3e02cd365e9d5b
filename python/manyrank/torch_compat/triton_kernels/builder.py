"""The operations of Triton's interpreter, with checked memory, narrow floats and libdevice."""

import dataclasses
import threading
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from manyrank.torch_compat.refusals import NO_GPU, refusal
from manyrank.torch_compat.triton_kernels import libdevice
from manyrank.torch_compat.triton_kernels.floats import is_narrow, narrow, widen
from manyrank.torch_compat.triton_kernels.memory import (
    KernelMemory,
    WriteProbe,
    buffer_of,
    set_buffer,
)


class Builder(threading.local, interpreter.InterpreterBuilder):  # type: ignore[misc]
    """Each thread has its own launch: a load can hold one rank while another runs a kernel."""

    memory: KernelMemory | WriteProbe

    def __init__(self) -> None:
        interpreter.InterpreterBuilder.__init__(self)
        # Triton would compute each integer sum twice, for an assertion that is off.
        self.options: Any = dataclasses.replace(self.options, sanitize_overflow=False)

    # Memory. Plain loads and stores, and those through descriptors, end in the masked ones.

    def create_masked_load(self, pointers: Any, mask: Any, *args: Any, **options: Any) -> Any:
        mask = self.memory.use(pointers, mask, writes=False)
        return super().create_masked_load(pointers, mask, *args, **options)

    def create_masked_store(self, pointers: Any, value: Any, mask: Any, *args: Any) -> Any:
        mask = self.memory.use(pointers, mask, writes=True)
        return super().create_masked_store(pointers, value, mask, *args)

    def create_atomic_cas(self, pointers: Any, expected: Any, *args: Any) -> Any:
        if self.memory.use(pointers, None, writes=True) is not None:  # it has no masked form
            return expected
        return super().create_atomic_cas(pointers, expected, *args)

    def create_atomic_rmw(self, op: Any, pointers: Any, value: Any, mask: Any, *args: Any) -> Any:
        mask = self.memory.use(pointers, mask, writes=True)
        if is_narrow(value.dtype) and op == interpreter._ir.ATOMIC_OP.FADD:
            return _add_lane_by_lane(pointers, value, mask)
        return super().create_atomic_rmw(op, pointers, value, mask, *args)

    # Which argument a pointer derives from.

    def create_bitcast(self, value: Any, dtype: Any) -> Any:
        result = super().create_bitcast(value, dtype)
        if result.dtype.is_ptr():
            set_buffer(result, buffer_of(value))
        return result

    def create_select(self, condition: Any, one: Any, other: Any) -> Any:
        return _mixed(super().create_select(condition, one, other), one, other)

    def create_join(self, one: Any, other: Any) -> Any:
        return _mixed(super().create_join(one, other), one, other)

    def create_cat(self, one: Any, other: Any) -> Any:
        return _mixed(super().create_cat(one, other), one, other)

    # Narrow floats are computed in float32, and rounded once.

    def get_bf16(self, value: float) -> Any:
        return narrow(np.array([value]), tl.bfloat16)

    def cast_impl(self, value: Any, dtype: Any) -> Any:
        if is_narrow(dtype):
            return narrow(widen(value).data, dtype.scalar)
        return super().cast_impl(widen(value), dtype)

    def create_fp_to_fp(self, value: Any, dtype: Any, rounding: Any) -> Any:
        toward_zero = rounding == interpreter._ir.ROUNDING_MODE.RTZ
        if is_narrow(dtype):
            return narrow(widen(value).data, dtype.scalar, toward_zero=toward_zero)
        if is_narrow(value.dtype):
            return self.cast_impl(value, dtype)
        return super().create_fp_to_fp(value, dtype, rounding)

    def unary_op(self, value: Any, op: Any) -> Any:
        return _like(value, super().unary_op(widen(value), op))

    def binary_op(self, one: Any, other: Any, op: Any) -> Any:
        result = super().binary_op(widen(one), widen(other), op)
        # The interpreter gives a comparison the type of its operands.
        is_comparison = result.data.dtype == bool
        return TensorHandle(result.data, tl.int1) if is_comparison else _like(one, result)

    def create_clampf(self, value: Any, low: Any, high: Any, nans: Any) -> Any:
        return _like(value, super().create_clampf(widen(value), widen(low), widen(high), nans))

    def create_fma(self, x: Any, y: Any, z: Any) -> Any:
        return _like(z, super().create_fma(widen(x), widen(y), widen(z)))

    def create_dot(self, a: Any, b: Any, total: Any, *args: Any) -> Any:
        return _like(total, super().create_dot(widen(a), widen(b), widen(total), *args))

    # Code that is not Triton's.

    def create_extern_elementwise(
        self, library: str, path: str, symbol: str, args: list[Any], dtype: Any, is_pure: bool
    ) -> Any:
        values = libdevice.call(symbol, [arg.data for arg in args])
        return TensorHandle(values.astype(interpreter._get_np_dtype(dtype)), dtype.scalar)

    def create_inline_asm(self, *args: Any) -> Any:
        refusal("inline assembly in a Triton kernel", f"{NO_GPU}. Write it with tl's functions")()


def _like(operand: Any, result: Any) -> Any:
    """The result of an op on widened operands, in the operand's type."""
    return narrow(result.data, operand.dtype.scalar) if is_narrow(operand.dtype) else result


def _mixed(result: Any, one: Any, other: Any) -> Any:
    if buffer_of(one) != buffer_of(other):
        set_buffer(result, None)
    return result


def _add_lane_by_lane(pointers: Any, value: Any, mask: Any) -> Any:
    """An atomic add of narrow floats. Several lanes may have one address."""
    memory, dtype, on = interpreter._interpreter, value.dtype.scalar, np.ones(1, bool)
    old, terms = np.zeros_like(value.data), widen(value).data
    for lane in zip(*np.nonzero(mask.data), strict=True):
        address = np.array([pointers.data[lane]])
        bits = memory.load(address, on, np.zeros(1, old.dtype), old.dtype)
        total = widen(TensorHandle(bits, dtype)).data + terms[lane]
        memory.store(address, narrow(total, dtype).data, on)
        old[lane] = bits[0]
    return TensorHandle(old, dtype)


BUILDER = Builder()
SEMANTIC = TritonSemantic(BUILDER)
