"""Meta kernels that PyTorch lacks, for ops that training runs on large tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("aten", "IMPL", "Meta")


def _like_first(first: Tensor, *rest: Any) -> Tensor:
    return torch.empty_like(first)


def _like_second(first: Tensor, second: Tensor, *rest: Any) -> Tensor:
    return torch.empty_like(second, memory_format=torch.contiguous_format)


def _with_mask(first: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(first), torch.empty_like(first, dtype=torch.bool)


def _like_next_three(gradient: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    return tuple(map(torch.empty_like, inputs[:3]))


KERNELS: dict[str, Callable[..., Any]] = {
    "_ctc_loss_backward": _like_second,
    "_fake_quantize_learnable_per_channel_affine": _like_first,
    "_fake_quantize_learnable_per_channel_affine_backward": _like_next_three,
    "_fake_quantize_learnable_per_tensor_affine": _like_first,
    "_fake_quantize_learnable_per_tensor_affine_backward": _like_next_three,
    "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams": _with_mask,
    "_logcumsumexp": _like_first,
    "_masked_softmax": _like_first,
    "_masked_softmax_backward": _like_first,
    "fake_quantize_per_channel_affine_cachemask": _with_mask,
    "fake_quantize_per_tensor_affine_cachemask": _with_mask,
    "multi_margin_loss_backward": _like_second,
    "multilabel_margin_loss_backward": _like_second,
}


def install() -> None:
    for name, kernel in KERNELS.items():
        if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "Meta"):
            _LIBRARY.impl(name, kernel)
