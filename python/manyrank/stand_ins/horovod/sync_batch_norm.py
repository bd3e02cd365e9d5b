"""PyTorch's batch normalization over the batches of all ranks."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from manyrank.stand_ins.horovod import handles
from manyrank.stand_ins.horovod.basics import size
from manyrank.stand_ins.horovod.reductions import Sum


class SyncBatchNorm(_BatchNorm):  # type: ignore[misc]
    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"SyncBatchNorm needs at least 2 dimensions, not {input.dim()}")

    def forward(self, input: Tensor) -> Tensor:
        if not input.is_cuda:
            raise ValueError("SyncBatchNorm needs its input on a GPU")
        if size() == 1 or (self.track_running_stats and not self.training):
            return super().forward(input)
        self._check_input_dim(input)
        if self.track_running_stats:
            self.num_batches_tracked.add_(1)
        return _Normalize.apply(input.contiguous(), self.weight, self.bias, self)


class _Normalize(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor | None, bias: Tensor | None, layer: SyncBatchNorm
    ) -> Tensor:
        count = torch.tensor(input.numel() // input.size(1), device="cpu")
        own = (count, *torch.batch_norm_stats(input, layer.eps))
        gathers = [
            handles.allgather_async(part[None], f"sync_batch_norm.{name}")
            for name, part in zip(("count", "mean", "invstd"), own, strict=True)
        ]
        counts, means, invstds = map(handles.synchronize, gathers)
        counts, running = counts.to(input.device), (layer.running_mean, layer.running_var)
        mean, invstd = torch.batch_norm_gather_stats_with_counts(
            input, means, invstds, *running, layer.momentum, layer.eps, counts.float()
        )
        ctx.save_for_backward(input, mean, invstd, weight, counts.int())
        return torch.batch_norm_elemt(input, weight, bias, mean, invstd, layer.eps)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        *saved, counts = ctx.saved_tensors
        gradient, needs = gradient.contiguous(), ctx.needs_input_grad[:3]
        *sums, of_weight, of_bias = torch.batch_norm_backward_reduce(gradient, *saved, *needs)
        of_input = None
        if needs[0]:
            reductions = [
                handles.allreduce_async(part, name=f"sync_batch_norm.{name}", op=Sum)
                for name, part in zip(("sum_dy", "sum_dy_xmu"), sums, strict=True)
            ]
            totals = map(handles.synchronize, reductions)
            of_input = torch.batch_norm_backward_elemt(gradient, *saved, *totals, counts)
        return of_input, of_weight if needs[1] else None, of_bias if needs[2] else None, None
