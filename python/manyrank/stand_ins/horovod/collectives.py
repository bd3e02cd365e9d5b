"""PyTorch's blocking, out-of-place collectives, which have gradients."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from manyrank.stand_ins.horovod import handles
from manyrank.stand_ins.horovod.basics import rank
from manyrank.stand_ins.horovod.compression import Compression
from manyrank.stand_ins.horovod.handles import Tensors, grouped
from manyrank.stand_ins.horovod.process_sets import ProcessSet, global_process_set
from manyrank.stand_ins.horovod.reductions import Average, Sum


class _Differentiable(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any, forward: Callable[[], Any], backward: Callable[..., Any], *tensors: Tensor
    ) -> Any:
        ctx.backward_function = backward
        return forward()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.backward_function([one.contiguous() for one in gradients])


def _differentiable(
    given: Tensors, forward: Callable[[], Any], backward: Callable[[Any], Any]
) -> Any:
    """Both functions deal in one tensor or in a group, as `given` is."""
    if isinstance(given, Tensor):
        return _Differentiable.apply(forward, lambda gradients: [backward(gradients[0])], given)
    return _Differentiable.apply(forward, backward, *given)


def _each(function: Callable[..., Any], given: Tensors, *others: Any) -> Any:
    if isinstance(given, Tensor):
        return function(given, *others)
    return list(map(function, given, *others))


def _compressed(compression: Any, given: Tensors, call: Callable[[Tensors], Any]) -> Any:
    pairs = _each(compression.compress, given)
    small, contexts = pairs if isinstance(given, Tensor) else zip(*pairs, strict=True)
    return _each(compression.decompress, call(small), contexts)


def allreduce(
    tensor: Tensors,
    average: bool | None = None,
    name: str | None = None,
    compression: Any = Compression.none,
    *args: Any,
    **options: Any,
) -> Any:
    def backward(gradient: Tensors) -> Any:
        return allreduce(gradient, average, None, Compression.none, *args, **options)

    def call(small: Tensors) -> Any:
        handle = handles.allreduce_async(small, average, name, *args, **options)
        return _differentiable(small, lambda: handles.synchronize(handle), backward)

    return _compressed(compression, tensor, call)


def allgather(
    tensor: Tensors, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Any:
    def backward(gradient: Tensors) -> Any:
        mean = allreduce(gradient, process_set=process_set)
        rows = allgather(own_rows, process_set=process_set)
        return _each(lambda whole, each: whole.split(each.tolist())[process_set.rank()], mean, rows)

    handle = handles.allgather_async(tensor, name, process_set)
    own_rows = _each(lambda one: torch.tensor([len(one)], device="cpu"), tensor)
    return _differentiable(tensor, lambda: handles.synchronize(handle), backward)


def broadcast(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    def backward(gradient: Tensor) -> Tensor:
        return allreduce(gradient, process_set=process_set) * (rank() == root_rank)

    handle = handles.broadcast_async(tensor, root_rank, name, process_set)
    return _differentiable(tensor, lambda: handles.synchronize(handle), backward)


def alltoall(
    tensor: Tensor,
    splits: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    def backward(gradient: Tensor) -> Tensor:
        return alltoall(gradient, received, process_set=process_set)[0]

    moved, received = handles.synchronize(handles.alltoall_async(tensor, splits, name, process_set))
    output = _differentiable(tensor, lambda: moved, backward)
    return output if splits is None else (output, received)


def reducescatter(
    tensor: Tensors,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Any:
    def backward(gradient: Tensors) -> Any:
        factor = prescale_factor * postscale_factor * (len(process_set.ranks) if op == Sum else 1)
        return allgather(_each(lambda one: one * factor, gradient), process_set=process_set)

    def call(small: Tensors) -> Any:
        handle = handles.reducescatter_async(
            small, name, op, process_set, prescale_factor, postscale_factor
        )
        return _differentiable(small, lambda: handles.synchronize(handle), backward)

    return _compressed(compression, tensor, call)


grouped_allreduce = grouped(allreduce)
grouped_allgather = grouped(allgather)
grouped_reducescatter = grouped(reducescatter)
