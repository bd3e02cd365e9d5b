"""Broadcasts of models, optimizers and objects."""

from typing import Any

import cloudpickle
import torch
from torch import Tensor

from manyrank.stand_ins.horovod import collectives
from manyrank.stand_ins.horovod.basics import global_process_set, rank
from manyrank.stand_ins.horovod.optimizer import Distributed


def broadcast_parameters(params: Any, root_rank: int) -> None:
    if not isinstance(params, dict | list):
        raise ValueError(f"params must be a dict or a list, not {type(params).__name__}")
    items = sorted(params.items()) if isinstance(params, dict) else params
    pairs = [item if isinstance(item, tuple) else (None, item) for item in items]
    handles = [collectives.broadcast_async_(tensor, root_rank, name) for name, tensor in pairs]
    collectives.synchronize(tuple(handles))


def broadcast_optimizer_state(optimizer: Any, root_rank: int, model: Any = None) -> None:
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ValueError("the state of LBFGS cannot be broadcast")
    parameters = [one for group in optimizer.param_groups for one in group["params"]]
    if not optimizer.state:
        # Horovod makes the state by a step on zero gradients, which weight decay notices.
        for parameter in parameters:
            if parameter.requires_grad:
                parameter.grad = torch.zeros_like(parameter)
        (optimizer.local_step if isinstance(optimizer, Distributed) else optimizer.step)()
    if not optimizer.state:
        return
    tensors = {
        f"state.{index}.{key}": value
        for index, parameter in enumerate(parameters)
        for key, value in optimizer.state.get(parameter, {}).items()
        if isinstance(value, Tensor)
    }
    broadcast_parameters(tensors, root_rank)
    groups = optimizer.param_groups
    settings = [{key: value for key, value in group.items() if key != "params"} for group in groups]
    for group, theirs in zip(groups, broadcast_object(settings, root_rank), strict=True):
        group.update(theirs)


def broadcast_object(
    obj: Any, root_rank: int = 0, name: str | None = None, process_set: Any = global_process_set
) -> Any:
    """As in Horovod, the default name is that of the object's type, on each rank."""
    name, is_root = name or type(obj).__name__, rank() == root_rank
    data = _bytes_of(obj if is_root else None)
    length = torch.tensor([len(data)], device="cpu")
    collectives.broadcast_(length, root_rank, f"{name}.sz", process_set)
    data = data if is_root else data.new_empty(int(length))
    collectives.broadcast_(data, root_rank, f"{name}.t", process_set)
    return obj if is_root else _object_of(data)


def allgather_object(obj: Any, name: str | None = None) -> list[Any]:
    name, data = name or type(obj).__name__, _bytes_of(obj)
    lengths = collectives.allgather(torch.tensor([len(data)], device="cpu"), f"{name}.sz")
    return list(map(_object_of, collectives.allgather(data, f"{name}.t").split(lengths.tolist())))


def _bytes_of(value: Any) -> Tensor:
    return torch.frombuffer(bytearray(cloudpickle.dumps(value)), dtype=torch.uint8)


def _object_of(data: Tensor) -> Any:
    return cloudpickle.loads(bytes(data.tolist()))
