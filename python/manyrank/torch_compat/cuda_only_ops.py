"""Ops that PyTorch reaches only when a tensor says cuda, written in terms of common ones."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from manyrank.torch_compat.registry import THROUGH_AUTOGRAD, Patches

KERNELS = Patches("the op has no CPU kernel that can do the work of its CUDA kernel")
aten = torch.ops.aten


def _add_softmax(forward: str, backward: str, gradient_name: str) -> None:
    """CPU kernels refuse to widen half to float. The out= forms are routed to them as usual."""

    @KERNELS.kernel(forward)
    def softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
        x = x.float() if half_to_float else x
        return getattr(aten, forward).out(x, dim, False, out=x.new_empty(0))

    @KERNELS.kernel(backward)
    def softmax_backward(grad: Tensor, y: Tensor, dim: int, input_dtype: torch.dtype) -> Tensor:
        out = {gradient_name: grad.new_empty(0)}
        return getattr(aten, backward).out(grad, y, dim, grad.dtype, **out).to(input_dtype)


_add_softmax("_softmax", "_softmax_backward_data", "grad_input")
_add_softmax("_log_softmax", "_log_softmax_backward_data", "out")


def _widened(operands: Sequence[Tensor], out_dtype: torch.dtype) -> list[Tensor]:
    """Checks the types as CUDA does. The last two operands are the factors."""
    *addend, left, right = operands
    is_narrow = left.dtype in (torch.float16, torch.bfloat16)
    if left.dtype != right.dtype:
        raise RuntimeError(
            f"mat1 and mat2 must have the same dtype, but got {left.dtype} and {right.dtype}"
        )
    if out_dtype != left.dtype and not (is_narrow and out_dtype == torch.float32):
        raise RuntimeError("out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs")
    if addend and addend[0].dtype not in (out_dtype, left.dtype):
        raise RuntimeError("self dtype must match either out_dtype or mat1 dtype")
    return [operand.float() if is_narrow else operand for operand in operands]


def _add_widening_product(name: str, operands: int) -> None:
    """The forms with out_dtype. Narrow operands are summed in float32, and rounded once."""

    @KERNELS.kernel(f"{name}.dtype")
    def product(*args: Any, **scales: Any) -> Tensor:
        out_dtype = args[operands]
        return getattr(aten, name)(*_widened(args[:operands], out_dtype), **scales).to(out_dtype)

    @KERNELS.kernel(f"{name}.dtype_out")
    def product_into(*args: Any, out: Tensor, **scales: Any) -> Tensor:
        if out.dtype != args[operands]:
            raise RuntimeError("out_dtype must be the same as the dtype of the provided out tensor")
        wide = _widened(args[:operands], out.dtype)
        if wide[-1].dtype == out.dtype:
            return getattr(aten, name).out(*wide, **scales, out=out)
        result = getattr(aten, name)(*wide, **scales)
        return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)


for _name, _operands in (("mm", 2), ("bmm", 2), ("addmm", 3), ("baddbmm", 3)):
    _add_widening_product(_name, _operands)


@KERNELS.kernel("nansum")
def nansum(
    x: Tensor,
    dim: Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """CUDA also sums complex numbers. The out= form has the CPU's kernel."""
    if x.is_complex():
        return x.masked_fill(x.real.isnan() | x.imag.isnan(), 0).sum(dim, keepdim, dtype=dtype)
    dtype = dtype or (x.dtype if x.is_floating_point() else torch.int64)
    return aten.nansum.out(x, dim, keepdim, dtype=dtype, out=x.new_empty(0, dtype=dtype))


def _plus(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


@KERNELS.kernel("_thnn_fused_lstm_cell", THROUGH_AUTOGRAD)
def lstm_cell(
    x: Tensor, h: Tensor, cell: Tensor, x_bias: Tensor | None = None, h_bias: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    let_in, forget, candidate, let_out = (_plus(x, x_bias) + _plus(h, h_bias)).chunk(4, 1)
    cell = forget.sigmoid() * cell + let_in.sigmoid() * candidate.tanh()
    return let_out.sigmoid() * cell.tanh(), cell, x.new_empty(0)


@KERNELS.kernel("_thnn_fused_gru_cell", THROUGH_AUTOGRAD)
def gru_cell(
    x: Tensor, h: Tensor, state: Tensor, x_bias: Tensor | None = None, h_bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    x_reset, x_update, x_new = _plus(x, x_bias).chunk(3, 1)
    h_reset, h_update, h_new = _plus(h, h_bias).chunk(3, 1)
    new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return (state - new) * (x_update + h_update).sigmoid() + new, x.new_empty(0)


@KERNELS.kernel("_efficientzerotensor")
def zero_tensor(size: Sequence[int], **options: Any) -> Tensor:
    """The CPU kernel's result has no storage, which a device tensor needs."""
    return torch.zeros(size, dtype=options.get("dtype"), device=options.get("device"))


@KERNELS.kernel("_use_cudnn_ctc_loss")
@KERNELS.kernel("_use_cudnn_ctc_loss.Tensor")
@KERNELS.kernel("_use_miopen_ctc_loss")
@KERNELS.kernel("_use_miopen_ctc_loss.Tensor")
def use_vendor_ctc_loss(*args: Any) -> bool:
    return False
