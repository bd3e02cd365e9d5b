"""Scaled dot-product attention.

PyTorch's chooser runs CUDA code outside the dispatcher, so it is replaced. The fused path surfaces
as CUDA's memory-efficient op, for which DTensor has rules, and runs the CPU's flash kernel.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from manyrank.torch_compat.registry import THROUGH_AUTOGRAD, Patches

KERNELS = Patches("PyTorch's attention kernels for CUDA need a GPU")
aten = torch.ops.aten

# CUDA pads each row of the log-sum-exp to a multiple of this.
LOG_SUM_EXP_ALIGNMENT = 32


def _can_fuse(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout_p: float) -> bool:
    backends = torch.backends.cuda
    return bool(
        (backends.mem_efficient_sdp_enabled() or backends.flash_sdp_enabled())
        and dropout_p == 0
        and q.dtype != torch.float64
        and q.dim() == k.dim() == v.dim() == 4
        and q.shape[:2] == k.shape[:2]
        and k.shape == v.shape
        and q.shape[3] == k.shape[3]
        and all(t.numel() > 0 and t.stride(-1) == 1 for t in (q, k, v))
        and (mask is None or (not mask.requires_grad and mask.dtype == q.dtype))
    )


@KERNELS.kernel("scaled_dot_product_attention", THROUGH_AUTOGRAD)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if not q.dtype == k.dtype == v.dtype:
        raise RuntimeError(
            "Expected query, key, and value to have the same dtype, but got query.dtype: "
            f"{q.dtype} key.dtype: {k.dtype} and value.dtype: {v.dtype} instead."
        )
    if q.dim() == k.dim() == v.dim() == 3 and (attn_mask is None or attn_mask.dim() <= 3):
        options: dict[str, Any] = {"scale": scale, "enable_gqa": enable_gqa}
        return attention(q[None], k[None], v[None], attn_mask, dropout_p, is_causal, **options)[0]
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=q.dtype).masked_fill(~attn_mask, -torch.inf)
    if not _can_fuse(q, k, v, attn_mask, dropout_p):
        return aten._scaled_dot_product_attention_math(
            q, k, v, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )[0]
    if attn_mask is not None:
        attn_mask = attn_mask.expand(*q.shape[:3], k.shape[2])
    return aten._scaled_dot_product_efficient_attention(
        q, k, v, attn_mask, True, 0.0, is_causal, scale=scale
    )[0]


def _heads_inside(x: Tensor) -> Tensor:
    """CUDA's layout: (batch, heads, length, width) over (batch, length, heads, width) memory."""
    return x.transpose(1, 2).contiguous().transpose(1, 2)


@KERNELS.kernel("_scaled_dot_product_efficient_attention")
def efficient_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    compute_log_sumexp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    out, log_sum_exp = aten._scaled_dot_product_flash_attention_for_cpu(
        q, k, v, dropout_p, is_causal, attn_mask=bias, scale=scale
    )
    padding = -q.shape[2] % LOG_SUM_EXP_ALIGNMENT
    log_sum_exp = torch.nn.functional.pad(log_sum_exp, (0, padding)).contiguous()
    seed, offset = (torch.zeros((), dtype=torch.int64, device="cpu") for _ in range(2))
    return _heads_inside(out), log_sum_exp[..., : None if compute_log_sumexp else 0], seed, offset


@KERNELS.kernel("_scaled_dot_product_efficient_attention_backward")
def efficient_attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    out: Tensor,
    log_sum_exp: Tensor,
    seed: Tensor,
    offset: Tensor,
    dropout_p: float,
    wanted: Sequence[bool],
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    if wanted[3]:
        raise NotImplementedError("manyrank's fused attention has no gradient for its bias")
    log_sum_exp = log_sum_exp[..., : q.shape[2]]
    grads = aten._scaled_dot_product_flash_attention_for_cpu_backward(
        grad, q, k, v, out, log_sum_exp, dropout_p, is_causal, attn_mask=bias, scale=scale
    )
    return (*map(_heads_inside, grads), None)
