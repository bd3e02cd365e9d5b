"""CUDA's flash, memory-efficient and cuDNN attention ops, with their results' shapes and layouts.

Each allocates its results and calls the one kernel. They differ in where the heads are, in how
they align a causal mask, and in how they keep the log-sum-exp and dropout's seed.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from manyrank.torch_compat.attention import kernel
from manyrank.torch_compat.attention.kernel import Options
from manyrank.torch_compat.refusals import refusal
from manyrank.torch_compat.registry import Patches

KERNELS = Patches("PyTorch's attention kernels for CUDA need a GPU")

HALVES = (torch.float16, torch.bfloat16)
WIDEST_HEAD = 256  # for flash and cuDNN
# The memory-efficient ops pad each row of the log-sum-exp, and of the bias's gradient.
LOG_SUM_EXP_ALIGNMENT = 32
BIAS_ALIGNMENT = 16
# Their values of custom_mask_type.
NO_MASK, CAUSAL_FROM_BOTTOM_RIGHT = 0, 2

refuse_debug_mask = refusal(
    "fused attention that returns its scores (return_debug_mask)", "they are never all kept"
)


def _heads_first(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Views for the kernel, of (batch, length, heads, width) or packed (length, heads, width)."""
    return tuple((x[None] if x.dim() == 3 else x).transpose(1, 2) for x in tensors)


def empty_in_layout(like: Tensor, width: int) -> Tensor:
    """Like `like`, with its order of dimensions in memory, but with dense rows of this width."""
    last = like.dim() - 1
    order = sorted(range(last), key=lambda dim: -like.stride(dim) or -torch.inf)
    shape = (*like.shape[:last], width)
    return torch.empty_permuted(shape, [*order, last], dtype=like.dtype, device=like.device)


def _empty_grads(*inputs: Tensor) -> tuple[Tensor, ...]:
    return tuple(map(torch.empty_like, inputs))


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def _seed_and_offset(q: Tensor, dropout_p: float) -> tuple[Tensor, Tensor]:
    unused = torch.zeros((), dtype=torch.int64, device="cpu")
    return kernel.draw_seed(q) if dropout_p else unused.clone(), unused


def _options(dropout_p: float, seed: Tensor | None, is_causal: bool, **rest: Any) -> Options:
    if is_causal:
        rest["right"] = 0
    return Options(dropout_p, seed=seed if dropout_p else None, **rest)


def _packing(
    query_starts: Tensor | None, key_starts: Tensor | None, max_q: int, max_k: int
) -> dict[str, Any]:
    starts = {"query_starts": query_starts, "key_starts": key_starts}
    return {**starts, "longest": max_q, "longest_keys": max_k}


# Flash attention.


def check_flash_inputs(q: Tensor, k: Tensor, v: Tensor) -> None:
    if q.dtype not in HALVES:
        raise RuntimeError(f"FlashAttention only support fp16 and bf16 data type, not {q.dtype}")
    if q.shape[-1] > WIDEST_HEAD or k.shape != v.shape:
        raise RuntimeError(
            f"FlashAttention needs keys and values of one shape, with a head dimension of at most "
            f"{WIDEST_HEAD}, but got key {list(k.shape)} and value {list(v.shape)}"
        )


def flash_options(
    dropout_p: float,
    seed: Tensor | None,
    is_causal: bool,
    *,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
    **rest: Any,
) -> Options:
    return _options(
        dropout_p,
        seed,
        is_causal,
        left=-1 if window_size_left is None else window_size_left,
        right=-1 if window_size_right is None else window_size_right,
        aligns_ends=True,
        empty_lse=torch.inf,
        slopes=alibi_slopes,
        key_counts=seqused_k,
        page_table=block_table,
        **rest,
    )


def run_flash(q: Tensor, k: Tensor, v: Tensor, out: Tensor, options: Options) -> Tensor:
    """Returns the log-sum-exp, which is (batch, heads, length), or (heads, length) if packed."""
    is_packed = options.query_starts is not None
    if q.dim() != (3 if is_packed else 4):
        shape = "(total length, heads, width)" if is_packed else "(batch, length, heads, width)"
        raise RuntimeError(f"the query must have the shape {shape}, not {list(q.shape)}")
    lse = q.new_empty((*q.shape[:-3], q.shape[-2], q.shape[-3]), dtype=torch.float32)
    q, k, v, out = _heads_first(q, k, v, out)
    kernel.forward(q, k, v, out, lse[None] if is_packed else lse, options)
    return lse


def run_flash_backward(
    grad: Tensor, inputs: tuple[Tensor, ...], out: Tensor, lse: Tensor, options: Options
) -> tuple[Tensor, ...]:
    grads = _empty_grads(*inputs)
    grad, out = _heads_first(grad, out)
    lse = lse[None] if lse.dim() == 2 else lse
    kernel.backward(grad, _heads_first(*inputs), out, lse, _heads_first(*grads), options)
    return grads


def _flash_into(
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_starts: Tensor | None,
    key_starts: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    **rest: Any,
) -> tuple[Tensor, Tensor]:
    """Returns the log-sum-exp and the random state."""
    check_flash_inputs(q, k, v)
    if q.shape[-1] % 8:
        raise RuntimeError(f"FlashAttention needs a head_size that is a multiple of 8: {q.shape}")
    if return_debug_mask:
        refuse_debug_mask()
    state = kernel.draw_seed(q, (2,)) if dropout_p else q.new_zeros(2, dtype=torch.int64)
    rest |= _packing(query_starts, key_starts, max_q, max_k)
    lse = run_flash(q, k, v, out, flash_options(dropout_p, state, is_causal, **rest))
    return lse, state.view(torch.uint64)


@KERNELS.kernel("_flash_attention_forward")
def flash_forward(q: Tensor, *arguments: Any, **rest: Any) -> tuple[Tensor, ...]:
    out = torch.empty_like(q)
    lse, state = _flash_into(out, q, *arguments, **rest)
    return out, lse, state, state.new_empty(()), q.new_empty(0)


@KERNELS.kernel("_flash_attention_forward_no_dropout_inplace", since=(2, 14))
def flash_forward_in_place(*arguments: Any, **rest: Any) -> Tensor:
    return _flash_into(*arguments, **rest)[0]


@KERNELS.kernel("_flash_attention_backward")
def flash_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    query_starts: Tensor | None,
    key_starts: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    state: Tensor,
    unused: Tensor,
    **rest: Any,
) -> tuple[Tensor, ...]:
    rest |= _packing(query_starts, key_starts, max_q, max_k)
    options = flash_options(dropout_p, state, is_causal, **rest)
    return run_flash_backward(grad, (q, k, v), out, lse, options)


@KERNELS.kernel("_scaled_dot_product_flash_attention")
def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    lengths = q.shape[2], k.shape[2]
    flags = dropout_p, is_causal, return_debug_mask
    out, lse, *rest = flash_forward(*_swapped(q, k, v), None, None, *lengths, *flags, scale=scale)
    return out.transpose(1, 2), lse, None, None, *lengths, *rest


@KERNELS.kernel("_scaled_dot_product_flash_attention_backward")
def flash_attention_backward(*arguments: Any, **rest: Any) -> tuple[Tensor, ...]:
    return _swapped(*flash_backward(*_swapped(*arguments[:5]), *arguments[5:], **rest))


def _swapped(*tensors: Tensor) -> tuple[Any, ...]:
    return tuple(x.transpose(1, 2) for x in tensors)


# Memory-efficient attention.


def _empty_heads_inside(like: Tensor, width: int) -> Tensor:
    """(batch, heads, length, width) over (batch, length, heads, width) memory."""
    batch, heads, length, _ = like.shape
    strides = length * heads * width, width, heads * width, 1
    return like.new_empty_strided((batch, heads, length, width), strides)


def _run_efficient(
    q: Tensor, k: Tensor, v: Tensor, options: Options, compute_log_sumexp: bool
) -> tuple[Tensor, Tensor]:
    """The tensors have the heads first."""
    if q.dtype not in (*HALVES, torch.float32):
        raise RuntimeError(f"memory-efficient attention has no kernel for {q.dtype}")
    batch, heads, length, _ = q.shape
    if options.query_starts is not None:
        batch, length = len(options.query_starts) - 1, options.longest
    out = _empty_heads_inside(q, v.shape[3])
    shape = batch, heads, _round_up(length, LOG_SUM_EXP_ALIGNMENT)
    lse = q.new_empty(shape, dtype=torch.float32)
    if shape[2] != length or options.query_starts is not None:
        lse.zero_()
    kernel.forward(q, k, v, out, lse, options)
    return out, lse if compute_log_sumexp else lse.new_empty((batch, heads, 0))


def _empty_bias_grad(bias: Tensor | None, is_wanted: bool) -> Tensor | None:
    if bias is None or not is_wanted:
        return None
    keys = bias.shape[-1]
    return bias.new_empty((*bias.shape[:-1], _round_up(keys, BIAS_ALIGNMENT)))[..., :keys]


def _efficient_options(
    dropout_p: float, seed: Tensor, mask_type: int, window_size: int | None, **rest: Any
) -> Options:
    if rest["bias"] is not None and rest["query_starts"] is not None:
        refusal("attention with both a bias and cu_seqlens", "it takes only one of them")()
    rest |= {"left": (window_size or 0) - 1, "aligns_ends": mask_type == CAUSAL_FROM_BOTTOM_RIGHT}
    return _options(dropout_p, seed, mask_type != NO_MASK, **rest)


@KERNELS.kernel("_efficient_attention_forward")
def efficient_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    query_starts: Tensor | None,
    key_starts: Tensor | None,
    max_q: int | None,
    max_k: int | None,
    dropout_p: float,
    mask_type: int,
    compute_log_sumexp: bool = False,
    *,
    scale: float | None = None,
    seqlen_k: Tensor | None = None,
    window_size: int | None = None,
) -> tuple[Any, ...]:
    if query_starts is None:
        max_q, max_k = q.shape[1], k.shape[1]
    elif max_q is None:
        raise RuntimeError("max_seqlen_q must be given with cu_seqlens_q")
    seed, offset = _seed_and_offset(q, dropout_p)
    rest = {"query_starts": query_starts, "key_starts": key_starts, "key_counts": seqlen_k}
    options = _efficient_options(
        dropout_p, seed, mask_type, window_size, scale=scale, bias=bias, longest=max_q, **rest
    )
    max_k = max_k or k.shape[1]
    q, k, v = _heads_first(q, k, v)
    out, lse = _run_efficient(q, k, v, options, compute_log_sumexp)
    return out.transpose(1, 2), lse, seed, offset, max_q, max_k


@KERNELS.kernel("_efficient_attention_backward")
def efficient_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    out: Tensor,
    query_starts: Tensor | None,
    key_starts: Tensor | None,
    max_q: int,
    max_k: int,
    lse: Tensor,
    dropout_p: float,
    seed: Tensor,
    offset: Tensor,
    mask_type: int,
    bias_requires_grad: bool,
    *,
    scale: float | None = None,
    num_splits_key: int | None = None,
    window_size: int | None = None,
    shared_storage_dqdkdv: bool = False,
) -> tuple[Any, ...]:
    if shared_storage_dqdkdv:
        grads = q.new_empty((*q.shape[:2], 3, *q.shape[2:])).unbind(2)
    else:
        grads = tuple(x.new_empty(x.shape) for x in (q, k, v))
    grad_bias = _empty_bias_grad(bias, bias_requires_grad)
    packing = _packing(query_starts, key_starts, max_q, max_k)
    options = _efficient_options(
        dropout_p, seed, mask_type, window_size, scale=scale, bias=bias, **packing
    )
    grad, out = _heads_first(grad, out)
    kernel.backward(grad, _heads_first(q, k, v), out, lse, _heads_first(*grads), options, grad_bias)
    return *grads, grad_bias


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
) -> tuple[Tensor, ...]:
    seed, offset = _seed_and_offset(q, dropout_p)
    options = _options(dropout_p, seed, is_causal, scale=scale, bias=bias)
    return *_run_efficient(q, k, v, options, compute_log_sumexp), seed, offset


@KERNELS.kernel("_scaled_dot_product_efficient_attention_backward")
def efficient_attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    out: Tensor,
    lse: Tensor,
    seed: Tensor,
    offset: Tensor,
    dropout_p: float,
    wanted: Sequence[bool],
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    grads = tuple(_empty_heads_inside(x, x.shape[3]) for x in (q, k, v))
    grad_bias = _empty_bias_grad(bias, wanted[3])
    options = _options(dropout_p, seed, is_causal, scale=scale, bias=bias)
    kernel.backward(grad, (q, k, v), out, lse, grads, options, grad_bias)
    return *grads, grad_bias


# cuDNN's attention. Its tensors have the heads first, unless they are packed.


@KERNELS.kernel("_cudnn_attention_forward")
def cudnn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    query_starts: Tensor | None,
    key_starts: Tensor | None,
    max_q: int,
    max_k: int,
    compute_log_sumexp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
) -> tuple[Any, ...]:
    if q.dtype not in HALVES:
        raise RuntimeError(f"cuDNN attention only supports float16 and bfloat16, not {q.dtype}")
    if return_debug_mask:
        refuse_debug_mask()
    out = empty_in_layout(q, v.shape[-1])
    seed, offset = _seed_and_offset(q, dropout_p)
    options = _options(dropout_p, seed, is_causal, scale=scale, bias=bias)
    if query_starts is None:
        lse = q.new_empty((*q.shape[:3], 1), dtype=torch.float32)
        kernel.forward(q, k, v, out, lse[..., 0], options)
    else:
        options = options._replace(**_packing(query_starts, key_starts, max_q, max_k))
        options = options._replace(key_counts=seqused_k, page_table=block_table)
        lse = run_flash(q, k, v, out, options)
    return out, lse, query_starts, key_starts, max_q, max_k, seed, offset, None


@KERNELS.kernel("_scaled_dot_product_cudnn_attention")
def cudnn_attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, *flags: Any, **rest: Any
) -> tuple[Any, ...]:
    return cudnn_forward(q, k, v, bias, None, None, q.shape[2], k.shape[2], *flags, **rest)


@KERNELS.kernel("_cudnn_attention_backward")
@KERNELS.kernel("_scaled_dot_product_cudnn_attention_backward")
def cudnn_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    seed: Tensor,
    offset: Tensor,
    bias: Tensor | None,
    query_starts: Tensor | None,
    key_starts: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    *,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    options = _options(dropout_p, seed, is_causal, scale=scale, bias=bias)
    if query_starts is not None:
        options = options._replace(**_packing(query_starts, key_starts, max_q, max_k))
        return run_flash_backward(grad, (q, k, v), out, lse, options)
    grads = _empty_grads(q, k, v)
    kernel.backward(grad, (q, k, v), out, lse.flatten(2), grads, options)
    return grads
