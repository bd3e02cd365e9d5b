"""Meta kernels that PyTorch lacks, for ops that training runs on large tensors."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from manyrank.torch_compat.registry import Patches
from manyrank.torch_compat.state import native

PATCHES = Patches("a dry run needs the shapes of an op's results")


def _like_first(first: Tensor, *rest: Any) -> Tensor:
    return torch.empty_like(first)


def _contiguous_like_first(first: Tensor, *rest: Any) -> Tensor:
    return first.new_empty(first.shape)


def _contiguous_like_second(first: Tensor, second: Tensor, *rest: Any) -> Tensor:
    return second.new_empty(second.shape)


def _with_mask(first: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(first), torch.empty_like(first, dtype=torch.bool)


def _like_next_three(gradient: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    return tuple(map(torch.empty_like, inputs[:3]))


def _per_channel(
    kernel: Callable[..., Any], x: Tensor, scale: Tensor, zero: Tensor, axis: int, *rest: Any
) -> Any:
    if not scale.shape == zero.shape == (x.size(axis),):
        raise RuntimeError(
            f"scale and zero-point need one value for each of {x.size(axis)} channels"
        )
    return kernel(x)


def _if_large(kernel: Callable[..., Any], *args: Any) -> Any:
    """A smaller op falls back to its CPU kernel, which checks all of its arguments."""
    if native().dry.can_run_on_zeros([one for one in args if isinstance(one, Tensor)]):
        raise NotImplementedError("this op has no Meta kernel")
    return kernel(*args)


_KERNELS: dict[str, Callable[..., Any]] = {
    "_ctc_loss_backward": _contiguous_like_second,
    "_fake_quantize_learnable_per_channel_affine": functools.partial(_per_channel, _like_first),
    "_fake_quantize_learnable_per_channel_affine_backward": _like_next_three,
    "_fake_quantize_learnable_per_tensor_affine": _like_first,
    "_fake_quantize_learnable_per_tensor_affine_backward": _like_next_three,
    "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams": _with_mask,
    "_logcumsumexp": _contiguous_like_first,
    "_masked_softmax": _like_first,
    "_masked_softmax_backward": _like_first,
    "fake_quantize_per_channel_affine_cachemask": functools.partial(_per_channel, _with_mask),
    "fake_quantize_per_tensor_affine_cachemask": _with_mask,
    "multi_margin_loss_backward": _contiguous_like_second,
    "multilabel_margin_loss_backward": _contiguous_like_second,
}
for _name, _kernel in _KERNELS.items():
    if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{_name}", "Meta"):
        PATCHES.kernel(_name, ("Meta",))(functools.partial(_if_large, _kernel))
