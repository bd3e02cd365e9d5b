"""flash_attn.ops.triton.layer_norm: dropout, a residual sum and a norm in one call."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from manyrank.stand_ins.flash_attn.devices import require_cuda
from manyrank.stand_ins.flash_attn.notice import announce
from manyrank.torch_compat.attention.flash_attn_finder import NOT_PROVIDED
from manyrank.torch_compat.refusals import refusal

__all__ = ["layer_norm_fn", "rms_norm_fn"]


def layer_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    *,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    zero_centered_weight: bool = False,
    is_rms_norm: bool = False,
    out_dtype: torch.dtype | None = None,
    **others: Any,
) -> Any:
    """With `prenorm`, it also returns the sum that it has normalized."""
    for name, value in others.items():
        if value is not None and value is not False:
            refusal(f"flash_attn's layer_norm_fn with {name}", NOT_PROVIDED)()
    require_cuda(x=x, weight=weight, bias=bias, residual=residual)
    announce()
    total = F.dropout(x.float(), dropout_p)
    if residual is not None:
        total = total + residual
    gain = weight.float() + 1 if zero_centered_weight else weight.float()
    y = (F.rms_norm if is_rms_norm else F.layer_norm)(total, x.shape[-1:], gain, eps=eps)
    y = (y if bias is None else y + bias).to(out_dtype or x.dtype)
    if not prenorm:
        return y
    if residual is not None:
        return y, total.to(residual.dtype)
    return y, total if residual_in_fp32 else total.to(x.dtype)


def rms_norm_fn(*args: Any, **options: Any) -> Any:
    return layer_norm_fn(*args, is_rms_norm=True, **options)
