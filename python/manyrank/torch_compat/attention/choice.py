"""scaled_dot_product_attention, and which of CUDA's ops it calls.

PyTorch's chooser runs CUDA code outside the dispatcher, so it is replaced. The rules are those of
its sdp_utils for compute capability 9.0. Each says why a backend cannot take a call, or nothing.
"""

import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

from manyrank.torch_compat.attention.entry_points import HALVES, WIDEST_HEAD
from manyrank.torch_compat.registry import RELEASE, THROUGH_AUTOGRAD, Patches

PATCHES = Patches("PyTorch asks a GPU which attention kernel to use")
aten = torch.ops.aten

# The values of SDPBackend.
MATH, FLASH, EFFICIENT, CUDNN = range(4)
TITLES = {EFFICIENT: "Memory efficient", FLASH: "Flash attention", CUDNN: "cuDNN attention"}
INITIAL_PRIORITY = [FLASH, EFFICIENT, MATH, CUDNN]
# The head widths of queries and values over 128 for which cuDNN has a backward.
CUDNN_WIDE_HEADS = ((192, 128), (256, 256))


class Call(NamedTuple):
    """It has the fields of SDPAParams."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None
    dropout: float
    is_causal: bool
    enable_gqa: bool


def _common_obstacle(call: Call, backend: int) -> str:
    q, k, v = call.query, call.key, call.value
    dtypes = (*HALVES, torch.float32) if backend == EFFICIENT else HALVES
    if not q.is_cuda:
        return f"the query is on {q.device}"
    if not q.dtype == k.dtype == v.dtype or q.dtype not in dtypes:
        return f"it takes only {', '.join(map(str, dtypes))}, and the query is {q.dtype}"
    if not q.dim() == k.dim() == v.dim() == 4:
        return "query, key and value must have 4 dimensions"
    if q.shape[0] != k.shape[0] or q.shape[0] != v.shape[0] or q.shape[3] != k.shape[3]:
        return "the inputs differ in batch size, or query and key in width"
    if any(x.numel() == 0 or x.stride(3) != 1 for x in (q, k, v)):
        return "an input is empty, or its last dimension does not have stride 1"
    heads, key_heads, value_heads = q.shape[1], k.shape[1], v.shape[1]
    if key_heads != value_heads and not (backend == CUDNN and call.enable_gqa):
        return "key and value differ in their number of heads"
    if heads % key_heads or heads % value_heads:
        return "the heads of key and value must divide those of the query"
    if not call.enable_gqa and key_heads != heads and key_heads != 1:
        return "query and key differ in their number of heads, and enable_gqa is not set"
    return ""


def _flash_obstacle(call: Call) -> str:
    q, k, v = call.query, call.key, call.value
    if call.attn_mask is not None:
        return "it takes no attn_mask"
    if q.shape[3] != v.shape[3] or q.shape[3] > WIDEST_HEAD:
        return f"query, key and value must have one width, of at most {WIDEST_HEAD}"
    if call.is_causal and q.shape[2] != k.shape[2]:
        return "with is_causal, query and key must have one length"
    return ""


def _efficient_obstacle(call: Call) -> str:
    multiple = 16 // call.query.itemsize
    if call.query.shape[3] % multiple or call.value.shape[3] % multiple:
        return f"the widths of query and value must be multiples of {multiple}"
    if call.attn_mask is not None and call.attn_mask.stride(-1) != 1:
        return "the last dimension of attn_mask must have stride 1"
    return ""


def _cudnn_obstacle(call: Call) -> str:
    q, k, v, mask = call.query, call.key, call.value, call.attn_mask
    widths = q.shape[3], v.shape[3]
    if any(width % 8 or width > WIDEST_HEAD for width in widths):
        return f"the widths of query and value must be multiples of 8, and at most {WIDEST_HEAD}"
    is_trained = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
    if is_trained and max(widths) > 128 and widths not in CUDNN_WIDE_HEADS:
        return f"it has no backward for the widths {widths}"
    if k.shape[2] == 1 or (call.dropout and q.shape[2] == 1):
        return "it needs more than one key, and with dropout more than one query"
    if mask is not None and (mask.requires_grad or mask.dim() not in (2, 4)):
        return "attn_mask must have 2 or 4 dimensions, and need no gradient"
    if mask is not None and mask.stride(-1) != 1:
        return "the last dimension of attn_mask must have stride 1"
    is_strict = not torch.is_deterministic_algorithms_warn_only_enabled()
    if torch.are_deterministic_algorithms_enabled() and is_strict:
        return "it is not deterministic"
    return ""


_RULES = {
    FLASH: (torch._C._get_flash_sdp_enabled, _flash_obstacle),
    EFFICIENT: (torch._C._get_mem_efficient_sdp_enabled, _efficient_obstacle),
    CUDNN: (torch._C._get_cudnn_sdp_enabled, _cudnn_obstacle),
}


def _obstacle(call: Call, backend: int, *, own_rules: bool = True) -> str:
    is_enabled, own_obstacle = _RULES[backend]
    if not is_enabled():
        return "it has been disabled"
    return _common_obstacle(call, backend) or (own_obstacle(call) if own_rules else "")


def _can_use(call: Call, backend: int, debug: bool) -> bool:
    obstacle = _obstacle(call, backend)
    if obstacle and debug:
        warnings.warn(f"{TITLES[backend]} kernel not used because {obstacle}", stacklevel=3)
    return not obstacle


def _is_plain(call: Call) -> bool:
    """Whether it has no dropout, grouped queries, values of another width or learned bias."""
    q, k, mask = call.query, call.key, call.attn_mask
    return (
        not call.dropout
        and q.shape[:2] == k.shape[:2]
        and k.shape == call.value.shape
        and (mask is None or (not mask.requires_grad and mask.dtype in (torch.bool, q.dtype)))
    )


def _choose(call: Call) -> int:
    order = torch._C._get_sdp_priority_order()
    if order[:4] == INITIAL_PRIORITY:  # which PyTorch changes at the first call on an H100
        order = [FLASH, EFFICIENT, CUDNN, MATH]
    has_math = torch._C._get_math_sdp_enabled()
    for backend in order:
        if backend == MATH and has_math:
            return MATH
        # Small test models often have widths that a GPU's kernel cannot align. Where the math
        # backend would take a plain call it stays fused: DTensor has rules only for fused ops.
        own_rules = not (backend == EFFICIENT and has_math and _is_plain(call))
        if backend in _RULES and not _obstacle(call, backend, own_rules=own_rules):
            return int(backend)
    reasons = [
        f"{title} kernel not used because {_obstacle(call, one)}." for one, title in TITLES.items()
    ]
    raise RuntimeError(" ".join(["No available kernel. Aborting execution.", *reasons]))


PATCHES.replace("torch._C._is_flash_attention_available", lambda: True)
PATCHES.replace("torch._C._can_use_flash_attention", lambda p, debug: _can_use(p, FLASH, debug))
PATCHES.replace("torch._C._can_use_cudnn_attention", lambda p, debug: _can_use(p, CUDNN, debug))
PATCHES.replace(
    "torch._C._can_use_mem_efficient_attention", lambda p, debug: _can_use(p, EFFICIENT, debug)
)


@PATCHES.kernel("_fused_sdp_choice")
def fused_choice(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> int:
    return _choose(Call(q, k, v, attn_mask, dropout_p, is_causal, enable_gqa))


def _flash(q: Tensor, k: Tensor, v: Tensor, *flags: Any, scale: float | None) -> Tensor:
    width = q.shape[3]
    if width % 8 == 0:
        return aten._scaled_dot_product_flash_attention(q, k, v, *flags, scale=scale)[0]
    q, k, v = (torch.nn.functional.pad(x, (0, -width % 8)) for x in (q, k, v))
    return _flash(q, k, v, *flags, scale=int(width) ** -0.5 if scale is None else scale)[
        ..., :width
    ]


@PATCHES.kernel("scaled_dot_product_attention", THROUGH_AUTOGRAD)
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
    if attn_mask is not None and attn_mask.dtype not in (torch.bool, torch.float32, q.dtype):
        raise RuntimeError(
            "Expected attn_mask dtype to be bool or float or to match query dtype, but got "
            f"attn_mask.dtype: {attn_mask.dtype} and query.dtype: {q.dtype} instead."
        )
    if q.dim() == k.dim() == v.dim() == 3 and (attn_mask is None or attn_mask.dim() <= 3):
        options: dict[str, Any] = {"scale": scale, "enable_gqa": enable_gqa}
        return attention(q[None], k[None], v[None], attn_mask, dropout_p, is_causal, **options)[0]
    backend = _choose(Call(q, k, v, attn_mask, dropout_p, is_causal, enable_gqa))
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=q.dtype).masked_fill(~attn_mask, -torch.inf)
    if backend == MATH:
        return aten._scaled_dot_product_attention_math(
            q, k, v, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )[0]
    if backend == FLASH:
        return _flash(q, k, v, dropout_p, is_causal, scale=scale)
    if attn_mask is not None:
        attn_mask = attn_mask.expand(*q.shape[:3], k.shape[2])
    # An older torch may trace the efficient op's key gradients with the query's heads.
    is_grouped = k.shape[1] != q.shape[1]
    if k.shape[1] != v.shape[1] or (is_grouped and backend == EFFICIENT and RELEASE < (2, 14)):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    if backend == EFFICIENT:
        fused = aten._scaled_dot_product_efficient_attention
    else:
        fused = aten._scaled_dot_product_cudnn_attention
    return fused(q, k, v, attn_mask, True, dropout_p, is_causal, scale=scale)[0]
