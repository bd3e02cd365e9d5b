"""flash_attn.layers.rotary: rotary position embeddings."""

import torch
from torch import Tensor

from manyrank.stand_ins.flash_attn.devices import require_cuda
from manyrank.stand_ins.flash_attn.notice import announce

__all__ = ["apply_rotary_emb", "apply_rotary_emb_func"]


def _positions(x: Tensor, offsets: int | Tensor, starts: Tensor | None) -> Tensor:
    """Of each token in its sequence."""
    if starts is None:
        shift = offsets[:, None] if isinstance(offsets, Tensor) else offsets
        return torch.arange(x.shape[1], device=x.device) + shift
    tokens = torch.arange(len(x), device=x.device)
    owners = torch.bucketize(tokens, starts[1:-1], right=True)
    return tokens - starts[owners] + (offsets[owners] if isinstance(offsets, Tensor) else offsets)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """`cos` and `sin` are (positions, pairs). Features beyond those pairs stay as they are."""
    require_cuda(x=x, cos=cos, sin=sin, seqlen_offsets=seqlen_offsets, cu_seqlens=cu_seqlens)
    announce()
    pairs = cos.shape[1]
    if 2 * pairs > x.shape[-1]:
        raise ValueError(f"cannot rotate {pairs} pairs in heads of width {x.shape[-1]}")
    positions = _positions(x, seqlen_offsets, cu_seqlens)
    cos, sin = (table[positions].unsqueeze(-2).float() for table in (cos, sin))
    shape, axis = ((pairs, 2), -1) if interleaved else ((2, pairs), -2)
    first, second = (
        x[..., : 2 * pairs].to(torch.float32, copy=True).unflatten(-1, shape).unbind(axis)
    )
    turned = torch.stack([first * cos - second * sin, first * sin + second * cos], axis)
    result = torch.cat([turned.flatten(-2).to(x.dtype), x[..., 2 * pairs :]], -1)
    return x.copy_(result) if inplace else result


apply_rotary_emb_func = apply_rotary_emb
