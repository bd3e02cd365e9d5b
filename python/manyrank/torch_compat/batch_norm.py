"""The pieces of SyncBatchNorm, which PyTorch has for CUDA only. Channels are dimension 1."""

import torch
from torch import Tensor

from manyrank.torch_compat.registry import Patches

KERNELS = Patches("SyncBatchNorm's ops have no CPU kernels")


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _other_dims(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def _across(per_channel: Tensor, x: Tensor) -> Tensor:
    return per_channel.reshape(-1, *[1] * (x.dim() - 2))


@KERNELS.kernel("batch_norm_stats")
def stats(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_wide(x), _other_dims(x), correction=0)
    return mean, (variance + eps).rsqrt()


@KERNELS.kernel("batch_norm_gather_stats_with_counts")
def gather_stats(
    x: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    """Pools the ranks' statistics, which are the rows of `means` and `invstds`."""
    counts = counts.to(means.dtype).reshape(-1, 1)
    total = counts.sum()
    mean = (means * counts).sum(0) / total
    squares = ((invstds.pow(-2) - eps + (means - mean).square()) * counts).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean.to(running_mean.dtype), momentum)
    if running_var is not None:
        running_var.lerp_((squares / (total - 1)).to(running_var.dtype), momentum)
    return mean, (squares / total + eps).rsqrt()


@KERNELS.kernel("batch_norm_gather_stats")
def gather_stats_of_equal_counts(
    x: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    count: int,
) -> tuple[Tensor, Tensor]:
    counts = means.new_full((len(means),), count)
    return gather_stats(x, means, invstds, running_mean, running_var, momentum, eps, counts)


@KERNELS.kernel("batch_norm_elemt")
def normalize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor, eps: float
) -> Tensor:
    y = (_wide(x) - _across(mean, x)) * _across(invstd if weight is None else invstd * weight, x)
    return (y if bias is None else y + _across(bias, x)).to(x.dtype)


@KERNELS.kernel("batch_norm_backward_reduce")
def backward_sums(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    for_input: bool,
    for_weight: bool,
    for_bias: bool,
) -> tuple[Tensor | None, ...]:
    plain = _wide(grad).sum(_other_dims(x))
    centered = (_wide(grad) * (_wide(x) - _across(mean, x))).sum(_other_dims(x))
    dtype = x.dtype if weight is None else weight.dtype
    return (
        plain if for_input else None,
        centered if for_input else None,
        (centered * invstd).to(dtype) if for_weight else None,
        plain.to(dtype, copy=True) if for_bias else None,
    )


@KERNELS.kernel("batch_norm_backward_elemt")
def backward_input(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    plain: Tensor,
    centered: Tensor,
    counts: Tensor,
) -> Tensor:
    total = counts.sum()
    along_x = (_wide(x) - _across(mean, x)) * _across(invstd.square() * centered / total, x)
    scale = _across(invstd if weight is None else invstd * weight, x)
    return ((_wide(grad) - _across(plain / total, x) - along_x) * scale).to(x.dtype)
