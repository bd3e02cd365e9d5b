"""Collectives of Python objects, for all frameworks."""

from typing import Any

import cloudpickle
import torch
from torch import Tensor

from manyrank.stand_ins.horovod.process_sets import ProcessSet
from manyrank.stand_ins.horovod.requests import Kind
from manyrank.stand_ins.horovod.session import current


def broadcast(value: Any, root: int, name: str, process_set: ProcessSet) -> Any:
    is_root = current().rank == root
    data = _bytes_of(value if is_root else None)
    length = _call("broadcast", f"{name}.sz", _length_of(data), process_set, root=root)
    data = data if is_root else data.new_empty(int(length))
    data = _call("broadcast", f"{name}.t", data, process_set, root=root)
    return value if is_root else _object_of(data)


def allgather(value: Any, name: str, process_set: ProcessSet) -> list[Any]:
    data = _bytes_of(value)
    lengths = _call("allgather", f"{name}.sz", _length_of(data), process_set)
    parts = _call("allgather", f"{name}.t", data, process_set).split(lengths.tolist())
    return list(map(_object_of, parts))


def _call(kind: Kind, name: str, tensor: Tensor, process_set: ProcessSet, **terms: Any) -> Tensor:
    session = current()
    next(session.handles)  # as every call does, it moves the numbers of later ones on
    call = session.submit(kind, name, tensor, process_set.process_set_id, **terms)
    session.wait([call])
    return call.result


def _length_of(data: Tensor) -> Tensor:
    return torch.tensor([len(data)], device="cpu")


def _bytes_of(value: Any) -> Tensor:
    return torch.frombuffer(bytearray(cloudpickle.dumps(value)), dtype=torch.uint8)


def _object_of(data: Tensor) -> Any:
    return cloudpickle.loads(bytes(data.tolist()))
