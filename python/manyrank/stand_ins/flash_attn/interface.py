"""flash_attn_func and its packed and variable-length forms.

Tensors are (batch, length, heads, width), or (total length, heads, width) with cu_seqlens.
Libraries read these signatures to learn which options there are.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from manyrank.stand_ins.flash_attn.devices import require_cuda
from manyrank.stand_ins.flash_attn.notice import announce
from manyrank.torch_compat.attention import entry_points, kernel
from manyrank.torch_compat.attention.flash_attn_finder import NOT_PROVIDED
from manyrank.torch_compat.refusals import refusal

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

# Training code imports it along with the others, and never calls it.
flash_attn_with_kvcache = refusal("flash_attn.flash_attn_with_kvcache", NOT_PROVIDED)


class _Attention(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, options: kernel.Options) -> Any:
        out = q.new_empty(q.shape)
        lse = entry_points.run_flash(q, k, v, out, options)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.mark_non_differentiable(lse)
        ctx.options = options
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> Any:
        q, k, v, out, lse = ctx.saved_tensors
        if ctx.options.page_table is not None:
            raise RuntimeError("flash_attn has no backward with a block_table")
        return *entry_points.run_flash_backward(grad, (q, k, v), out, lse, ctx.options), None


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    softcap: float,
    alibi_slopes: Tensor | None,
    return_attn_probs: bool,
    **packing: Any,
) -> Any:
    require_cuda(q=q)
    entry_points.check_flash_inputs(q, k, v)
    if dropout_p and softcap > 0:
        raise RuntimeError("flash_attn does not support softcap together with dropout")
    if dropout_p and return_attn_probs:
        refusal("flash_attn's return_attn_probs with dropout", "the scores are never all kept")()
    announce()
    options = entry_points.flash_options(
        dropout_p,
        kernel.draw_seed(q) if dropout_p else None,
        causal,
        scale=scale,
        window_size_left=window_size[0],
        window_size_right=window_size[1],
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        **packing,
    )
    out, lse = _Attention.apply(q, k, v, options)
    return (out, lse, q.new_empty(0)) if return_attn_probs else out


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    return _attend(q, k, v, *options, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    packing = {
        "query_starts": cu_seqlens_q,
        "key_starts": cu_seqlens_k,
        "longest": int(max_seqlen_q),
        "longest_keys": int(max_seqlen_k),
        "block_table": block_table,
    }
    return _attend(q, k, v, *options, return_attn_probs, **packing)


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **options: Any) -> Any:
    q, k, v = qkv.unbind(2)
    return flash_attn_func(q, k, v, *args, **options)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **options: Any) -> Any:
    k, v = kv.unbind(2)
    return flash_attn_func(q, k, v, *args, **options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **options: Any
) -> Any:
    q, k, v = qkv.unbind(1)
    packing = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    return flash_attn_varlen_func(q, k, v, *packing, *args, **options)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **options: Any) -> Any:
    k, v = kv.unbind(1)
    return flash_attn_varlen_func(q, k, v, *args, **options)
