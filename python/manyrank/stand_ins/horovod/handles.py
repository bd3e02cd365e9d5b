"""PyTorch's asynchronous and in-place collectives, and their handles."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from manyrank.stand_ins.horovod.coordinator import Call
from manyrank.stand_ins.horovod.errors import HorovodInternalError
from manyrank.stand_ins.horovod.process_sets import ProcessSet, global_process_set
from manyrank.stand_ins.horovod.reductions import Average, op_of
from manyrank.stand_ins.horovod.requests import Kind
from manyrank.stand_ins.horovod.session import current

REDUCIBLE = (torch.int32, torch.int64, torch.float16, torch.float32, torch.float64)
MOVABLE = (*REDUCIBLE, torch.uint8, torch.int8, torch.int16)

# One tensor, or those of a grouped call.
Tensors: TypeAlias = Tensor | Sequence[Tensor]


@dataclass
class Submitted:
    calls: list[Call]
    is_grouped: bool
    splits_device: torch.device | str = "cpu"

    def result(self) -> Any:
        first = self.calls[0]
        if first.request.kind == "alltoall":
            received = torch.tensor(first.received, dtype=torch.int32, device=self.splits_device)
            return first.result, received
        return tuple(call.result for call in self.calls) if self.is_grouped else first.result


def _submit(
    kind: Kind,
    given: Tensors,
    name: str | None,
    process_set: ProcessSet,
    in_place: bool = False,
    **terms: Any,
) -> int:
    session, is_grouped = current(), not isinstance(given, Tensor)
    tensors: list[Tensor] = list(given) if is_grouped else [given]
    if not tensors:
        raise ValueError(f"grouped_{kind} needs at least one tensor")
    for tensor in tensors:
        _check(kind, tensor)
    handle = next(session.handles)
    if len({tensor.device for tensor in tensors}) > 1:
        raise HorovodInternalError(f"the tensors of grouped_{kind} must be on one device")
    name, calls = name or f"noname.{handle}", []
    for number, tensor in enumerate(tensors, 1):
        own = f"{name}_{number}of{len(tensors)}" if is_grouped else name
        calls.append(
            session.submit(kind, own, tensor, process_set.process_set_id, in_place, **terms)
        )
    session.by_handle[handle] = Submitted(calls, is_grouped)
    return handle


def _check(kind: Kind, tensor: Tensor) -> None:
    types = REDUCIBLE if kind in ("allreduce", "reducescatter") else MOVABLE
    if tensor.dtype not in types or tensor.layout != torch.strided:
        raise ValueError(f"Tensor type {tensor.type()} is not supported.")
    if not tensor.is_contiguous():
        raise ValueError("Tensor is required to be contiguous.")


def synchronize(handle: int) -> Any:
    if (submitted := current().by_handle.pop(handle, None)) is None:
        return None
    current().wait(submitted.calls)
    return submitted.result()


def poll(handle: int) -> bool:
    session = current()
    if handle not in session.by_handle:
        raise ValueError(f"the handle {handle} is unknown, or has been synchronized")
    return all(map(session.poll, session.by_handle[handle].calls))


def join(device: int = -1) -> int:
    next(current().handles)
    return current().join(device)


def barrier(process_set: ProcessSet = global_process_set) -> None:
    session = current()
    next(session.handles)
    session.wait([session.submit("barrier", "", None, process_set.process_set_id)])


def _allreduce(
    in_place: bool,
    tensor: Tensors,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    terms = {"op": op_of(op, average), "prescale": prescale_factor, "postscale": postscale_factor}
    return _submit("allreduce", tensor, name, process_set, in_place, **terms)


def allgather_async(
    tensor: Tensors, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    return _submit("allgather", tensor, name, process_set)


def _broadcast(
    in_place: bool,
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    return _submit("broadcast", tensor, name, process_set, in_place, root=root_rank)


def alltoall_async(
    tensor: Tensor,
    splits: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    if not isinstance(splits, Tensor):
        splits = torch.tensor([] if splits is None else splits, dtype=torch.int32, device="cpu")
    if splits.dtype != torch.int32 or splits.dim() != 1:
        raise ValueError(
            f"splits must be a vector of int32, not {splits.dtype} of shape {list(splits.shape)}"
        )
    handle = _submit("alltoall", tensor, name, process_set, splits=splits.tolist())
    current().by_handle[handle].splits_device = splits.device
    return handle


def reducescatter_async(
    tensor: Tensors,
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    terms = {"op": op, "prescale": prescale_factor, "postscale": postscale_factor}
    return _submit("reducescatter", tensor, name, process_set, False, **terms)


def sparse_allreduce_async(
    tensor: Tensor, name: str, op: int, process_set: ProcessSet = global_process_set
) -> Callable[[], Tensor]:
    """Gathers all entries. In place of a handle, it returns the function that waits for them."""
    indices = allgather_async(tensor._indices().t().contiguous(), f"{name}.indices", process_set)
    values = allgather_async(tensor._values().contiguous(), f"{name}.values", process_set)

    def result() -> Tensor:
        entries = synchronize(values)
        entries = entries / process_set.size() if op == Average else entries
        places = synchronize(indices).t()
        return torch.sparse_coo_tensor(places, entries, tensor.shape, check_invariants=False)

    return result


def grouped(single: Callable[..., Any]) -> Callable[..., Any]:
    return lambda tensors, *args, **options: single(list(tensors), *args, **options)


def _waiting(submit: Callable[..., int]) -> Callable[..., Any]:
    return lambda *args, **options: synchronize(submit(*args, **options))


allreduce_async = functools.partial(_allreduce, False)
allreduce_async_ = functools.partial(_allreduce, True)
broadcast_async = functools.partial(_broadcast, False)
broadcast_async_ = functools.partial(_broadcast, True)
allreduce_, broadcast_ = _waiting(allreduce_async_), _waiting(broadcast_async_)
grouped_allreduce_ = grouped(allreduce_)
grouped_allreduce_async = grouped(allreduce_async)
grouped_allreduce_async_ = grouped(allreduce_async_)
grouped_allgather_async = grouped(allgather_async)
grouped_reducescatter_async = grouped(reducescatter_async)
