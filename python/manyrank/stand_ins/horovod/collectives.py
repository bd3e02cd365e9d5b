"""Horovod's collectives, with its arguments. The blocking, out-of-place ones have gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from manyrank.stand_ins.horovod.basics import Compression, Missing, global_process_set, rank, size
from manyrank.stand_ins.horovod.requests import Adasum, Average, Kind, Request, Sum
from manyrank.stand_ins.horovod.session import Call, current
from manyrank.torch_compat.state import native

REDUCIBLE = ("int32", "int64", "float16", "float32", "float64")
MOVABLE = (*REDUCIBLE, "uint8", "int8", "int16")

# A grouped call has one for each tensor.
Handle = int | tuple[int, ...]


def _submit(
    kind: Kind,
    tensor: Tensor,
    name: str | None,
    process_set: Any,
    in_place: bool = False,
    **terms: Any,
) -> int:
    session, dtype = current(), str(tensor.dtype).removeprefix("torch.")
    if process_set is not global_process_set:
        raise Missing("process sets")
    if terms.get("op") == Adasum:
        raise Missing("Adasum")
    if terms.get("op", Sum) not in range(6 if kind == "allreduce" else 2):
        raise ValueError(f"{kind} has no op {terms['op']!r}")
    if (
        dtype not in (REDUCIBLE if kind == "allreduce" else MOVABLE)
        or tensor.layout != torch.strided
    ):
        raise ValueError(f"Tensor type {tensor.type()} is not supported.")
    if not tensor.is_contiguous():
        raise ValueError("Tensor is required to be contiguous.")
    if tensor.dim() == 0 and kind not in ("allreduce", "broadcast"):
        raise ValueError(f"{kind} needs a tensor with at least one dimension")
    handle = next(session.handles)
    name = f"noname.{handle}" if name is None else name
    site, shape = native().caller_site(), tuple(tensor.shape)
    request = Request(kind, name, site, dtype, shape, tensor.is_cuda, **terms)
    return session.submit(handle, Call(request, tensor, in_place))


def synchronize(handle: Handle) -> Any:
    if isinstance(handle, tuple):
        return tuple(map(synchronize, handle))
    return current().synchronize(handle)


def poll(handle: Handle) -> bool:
    return all(map(poll, handle)) if isinstance(handle, tuple) else current().poll(handle)


def join(device: int = -1) -> int:
    next(current().handles)
    return current().join(device)


def barrier(process_set: Any = global_process_set) -> None:
    session = current()
    call = Call(Request("barrier", "", native().caller_site()))
    synchronize(session.submit(next(session.handles), call))


class _Differentiable(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any,
        tensor: Tensor,
        forward: Callable[[], Tensor],
        backward: Callable[[Tensor], Tensor],
    ) -> Tensor:
        ctx.backward_function = backward
        return forward()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.backward_function(gradient.contiguous()), None, None


def _result(tensor: Tensor, handle: int, backward: Callable[[Tensor], Tensor]) -> Tensor:
    return _Differentiable.apply(tensor, lambda: synchronize(handle), backward)


def _op_of(op: int | None, average: bool | None) -> int:
    if op is not None and average is not None:
        raise ValueError("The op parameter supersedes average. Please provide only one of them.")
    return op if op is not None else Sum if average is False else Average


def _allreduce(
    in_place: bool,
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: Any = global_process_set,
) -> int:
    terms = {"op": _op_of(op, average), "prescale": prescale_factor, "postscale": postscale_factor}
    return _submit("allreduce", tensor, name, process_set, in_place, **terms)


def allreduce_async(*args: Any, **options: Any) -> int:
    return _allreduce(False, *args, **options)


def allreduce_async_(*args: Any, **options: Any) -> int:
    return _allreduce(True, *args, **options)


def allreduce_(*args: Any, **options: Any) -> Tensor:
    return synchronize(allreduce_async_(*args, **options))


def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: Any = Compression.none,
    *args: Any,
    **options: Any,
) -> Tensor:
    small, context = compression.compress(tensor)
    handle = allreduce_async(small, average, name, *args, **options)

    def backward(gradient: Tensor) -> Tensor:
        return allreduce(gradient, average, None, Compression.none, *args, **options)

    return compression.decompress(_result(small, handle, backward), context)


def allgather_async(
    tensor: Tensor, name: str | None = None, process_set: Any = global_process_set
) -> int:
    return _submit("allgather", tensor, name, process_set)


def allgather(
    tensor: Tensor, name: str | None = None, process_set: Any = global_process_set
) -> Tensor:
    def backward(gradient: Tensor) -> Tensor:
        mean, rows = allreduce(gradient), allgather(torch.tensor([len(tensor)], device="cpu"))
        return mean.split(rows.tolist())[rank()]

    return _result(tensor, allgather_async(tensor, name, process_set), backward)


def _broadcast(
    in_place: bool,
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: Any = global_process_set,
) -> int:
    if not 0 <= root_rank < size():
        raise ValueError(f"the root rank {root_rank} is not one of the {size()} ranks")
    return _submit("broadcast", tensor, name, process_set, in_place, root=root_rank)


def broadcast_async(*args: Any, **options: Any) -> int:
    return _broadcast(False, *args, **options)


def broadcast_async_(*args: Any, **options: Any) -> int:
    return _broadcast(True, *args, **options)


def broadcast_(*args: Any, **options: Any) -> Tensor:
    return synchronize(broadcast_async_(*args, **options))


def broadcast(tensor: Tensor, root_rank: int, *args: Any, **options: Any) -> Tensor:
    handle = broadcast_async(tensor, root_rank, *args, **options)
    return _result(tensor, handle, lambda gradient: allreduce(gradient) * (rank() == root_rank))


def alltoall_async(
    tensor: Tensor,
    splits: Any = None,
    name: str | None = None,
    process_set: Any = global_process_set,
) -> int:
    rows = len(tensor) if tensor.dim() else 0
    sizes = (rows // size(),) * size() if splits is None else tuple(map(int, splits))
    if len(sizes) != size() or sum(sizes) != rows or min(sizes) < 0:
        raise ValueError(
            f"the splits {list(sizes)} do not share out {rows} rows among {size()} ranks"
        )
    return _submit("alltoall", tensor, name, process_set, splits=sizes)


def alltoall(tensor: Tensor, splits: Any = None, *args: Any, **options: Any) -> Any:
    output, received = synchronize(alltoall_async(tensor, splits, *args, **options))
    output = _Differentiable.apply(
        tensor, lambda: output, lambda gradient: alltoall(gradient, received)[0]
    )
    return output if splits is None else (output, received)


def reducescatter_async(
    tensor: Tensor,
    name: str | None = None,
    op: int = Average,
    process_set: Any = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    terms = {"op": op, "prescale": prescale_factor, "postscale": postscale_factor}
    return _submit("reducescatter", tensor, name, process_set, False, **terms)


def reducescatter(
    tensor: Tensor,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int = Average,
    process_set: Any = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    small, context = compression.compress(tensor)
    handle = reducescatter_async(small, name, op, process_set, prescale_factor, postscale_factor)
    factor = prescale_factor * postscale_factor * (size() if op == Sum else 1)
    return compression.decompress(_result(small, handle, lambda g: allgather(g * factor)), context)


def grouped(
    single: Callable[..., Any], name_at: int, collect: Callable[[Any], Any]
) -> Callable[..., Any]:
    """`name_at` is the place of `name` among the arguments after the tensors."""

    def call(tensors: Sequence[Tensor], *args: Any, **options: Any) -> Any:
        def one(index: int, tensor: Tensor) -> Any:
            words, named, ending = list(args), dict(options), f"_{index + 1}of{len(tensors)}"
            if len(words) > name_at and words[name_at]:
                words[name_at] += ending
            if named.get("name"):
                named["name"] += ending
            return single(tensor, *words, **named)

        return collect([one(index, tensor) for index, tensor in enumerate(tensors)])

    return call


grouped_allreduce, grouped_allreduce_ = grouped(allreduce, 1, list), grouped(allreduce_, 1, tuple)
grouped_allreduce_async = grouped(allreduce_async, 1, tuple)
grouped_allreduce_async_ = grouped(allreduce_async_, 1, tuple)
grouped_allgather = grouped(allgather, 0, tuple)
grouped_allgather_async = grouped(allgather_async, 0, tuple)
grouped_reducescatter = grouped(reducescatter, 0, list)
grouped_reducescatter_async = grouped(reducescatter_async, 0, tuple)
