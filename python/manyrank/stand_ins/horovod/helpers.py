"""Broadcasts of PyTorch's models and optimizers, and of objects."""

from typing import Any

import torch
from torch import Tensor

from manyrank.stand_ins.horovod import handles, objects
from manyrank.stand_ins.horovod.optimizer import Distributed
from manyrank.stand_ins.horovod.process_sets import ProcessSet, global_process_set


def broadcast_parameters(params: Any, root_rank: int) -> None:
    if not isinstance(params, dict | list):
        raise ValueError(f"params must be a dict or a list, not {type(params).__name__}")
    items = sorted(params.items()) if isinstance(params, dict) else params
    pairs = [item if isinstance(item, tuple) else (None, item) for item in items]
    for handle in [handles.broadcast_async_(tensor, root_rank, name) for name, tensor in pairs]:
        handles.synchronize(handle)


def broadcast_optimizer_state(optimizer: Any, root_rank: int, model: Any = None) -> None:
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ValueError("the state of LBFGS cannot be broadcast")
    parameters = [one for group in optimizer.param_groups for one in group["params"]]
    if not optimizer.state:
        _make_state(optimizer, parameters, model)
    if not optimizer.state:
        return
    tables = {f"state.{i}": optimizer.state.get(one, {}) for i, one in enumerate(parameters)}
    tensors = {
        f"{title}.{key}": value
        for title, table in tables.items()
        for key, value in table.items()
        if isinstance(value, Tensor)
    }
    broadcast_parameters(tensors, root_rank)
    tables |= {f"group.{index}": group for index, group in enumerate(optimizer.param_groups)}
    others = {
        (title, key): value
        for title, table in tables.items()
        for key, value in table.items()
        if key != "params" and f"{title}.{key}" not in tensors
    }
    for (title, key), value in broadcast_object(others, root_rank).items():
        tables[title][key] = value


def _make_state(optimizer: Any, parameters: list[Tensor], model: Any) -> None:
    """Horovod makes it by a step on zero gradients, which weight decay notices."""
    modules = model.modules() if model and isinstance(optimizer, torch.optim.SGD) else ()
    sparse = {one.weight for one in modules if isinstance(one, torch.nn.Embedding) and one.sparse}
    for parameter in parameters:
        if parameter.requires_grad:
            is_sparse = isinstance(optimizer, torch.optim.SparseAdam) or parameter in sparse
            zeros = torch.zeros_like(parameter)
            parameter.grad = zeros.to_sparse() if is_sparse else zeros
    (optimizer.local_step if isinstance(optimizer, Distributed) else optimizer.step)()


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """As in Horovod, the default name is that of the object's type, on each rank."""
    return objects.broadcast(obj, root_rank, name or type(obj).__name__, process_set)


def allgather_object(obj: Any, name: str | None = None) -> list[Any]:
    return objects.allgather(obj, name or type(obj).__name__, global_process_set)
