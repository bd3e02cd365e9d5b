"""Carries out one matched Horovod call: over the fake NCCL, or in Python for CPU tensors."""

import ctypes
import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from manyrank.stand_ins.horovod.reductions import Average, Max, Min, Product
from manyrank.stand_ins.horovod.requests import Request

c10d = torch._C._distributed_c10d


class OnDevice:
    def __init__(self, backend: Any) -> None:
        self._backend = backend

    def reduce(self, tensor: Tensor, op: int) -> None:
        self._backend.allreduce([tensor], self._reducing(c10d.AllreduceOptions(), op)).wait()

    def reduce_scatter(self, parts: list[Tensor], rank: int, op: int) -> Tensor:
        output, options = torch.empty_like(parts[rank]), c10d.ReduceScatterOptions()
        self._backend.reduce_scatter([output], [parts], self._reducing(options, op)).wait()
        return output

    def gather(self, parts: list[Tensor], tensor: Tensor) -> None:
        self._backend.allgather(
            [_movable(parts)], _movable([tensor]), c10d.AllgatherOptions()
        ).wait()

    def broadcast(self, tensor: Tensor, root: int) -> None:
        options = c10d.BroadcastOptions()
        options.rootRank = root
        self._backend.broadcast(_movable([tensor]), options).wait()

    def all_to_all(self, outputs: list[Tensor], inputs: list[Tensor], rank: int) -> None:
        self._backend.alltoall(_movable(outputs), _movable(inputs), c10d.AllToAllOptions()).wait()

    @staticmethod
    def _reducing(options: Any, op: int) -> Any:
        ops = dist.ReduceOp
        options.reduceOp = {Min: ops.MIN, Max: ops.MAX, Product: ops.PRODUCT}.get(op, ops.SUM)
        return options


def _movable(tensors: list[Tensor]) -> list[Tensor]:
    """NCCL has no int16, so Horovod moves it as bytes."""
    return [one.view(-1).view(torch.uint8) if one.dtype == torch.int16 else one for one in tensors]


class OnCpu:
    """Adds in rank order, where MPI and Gloo have orders of their own."""

    def __init__(self, channel: Any, title: str) -> None:
        self._channel, self._title = channel, title

    def reduce(self, tensor: Tensor, op: int) -> None:
        combine = {Min: torch.minimum, Max: torch.maximum, Product: torch.mul}.get(op, torch.add)
        tensor.copy_(functools.reduce(combine, self._exchange(tensor)).view_as(tensor))

    def reduce_scatter(self, parts: list[Tensor], rank: int, op: int) -> Tensor:
        for part in parts:
            self.reduce(part, op)
        return parts[rank].clone()

    def gather(self, parts: list[Tensor], tensor: Tensor) -> None:
        for part, theirs in zip(parts, self._exchange(tensor), strict=True):
            part.copy_(theirs.view_as(part))

    def broadcast(self, tensor: Tensor, root: int) -> None:
        tensor.copy_(self._exchange(tensor)[root].view_as(tensor))

    def all_to_all(self, outputs: list[Tensor], inputs: list[Tensor], rank: int) -> None:
        for receiver, part in enumerate(inputs):
            every = self._exchange(part)
            for output, theirs in zip(outputs, every if receiver == rank else (), strict=False):
                output.copy_(theirs.view_as(output))

    def _exchange(self, tensor: Tensor) -> list[Tensor]:
        own = ctypes.string_at(tensor.data_ptr(), tensor.nbytes)
        return [
            torch.frombuffer(bytearray(data), dtype=tensor.dtype) if data else tensor.new_empty(0)
            for data in self._channel.exchange(own, self._title)
        ]


def carry_out(
    carrier: OnDevice | OnCpu,
    asked: dict[int, Request],
    tensor: Tensor,
    rank: int,
    members: tuple[int, ...],
) -> tuple[Tensor, list[int]]:
    """May overwrite `tensor`. Returns the result, and the rows that came from each member."""
    request, index, size = next(iter(asked.values())), members.index(rank), len(members)
    if request.kind == "broadcast":
        carrier.broadcast(tensor, members.index(request.root))
        return tensor, []
    if request.kind in ("allgather", "alltoall"):
        gathers = request.kind == "allgather"
        rows = [asked[r].shape[0] if gathers else asked[r].splits[index] for r in members]
        whole = tensor.new_empty((sum(rows), *request.shape[1:]))
        if gathers:
            carrier.gather(list(whole.split(rows)), tensor)
        else:
            splits = asked[rank].splits
            sent = tensor[: sum(splits)].split(splits)
            carrier.all_to_all(list(whole.split(rows)), list(sent), index)
        return whole, rows
    _scale(tensor, request.prescale)
    if request.kind == "allreduce":
        carrier.reduce(tensor, request.op)
    else:
        tensor = carrier.reduce_scatter(list(tensor.tensor_split(size)), index, request.op)
    _scale(tensor, request.postscale / (size if request.op == Average else 1))
    return tensor, []


def _scale(tensor: Tensor, factor: float) -> None:
    if factor == 1:
        return
    if tensor.is_cuda and tensor.dtype == torch.float16:  # Horovod's kernel takes a float16 factor
        factor = torch.tensor(factor, dtype=torch.float16, device="cpu").item()
    tensor.copy_(tensor * factor if tensor.is_floating_point() else tensor.double() * factor)
