"""Tells the allocator which blocks are parameters, gradients and optimizer state.

A block may get its role at any time before it is freed. So this happens only after a new peak.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from manyrank.torch_compat.registry import Patches
from manyrank.torch_compat.state import native

# A search reads all of the process's objects. After so many, optimizers alone say what they have.
MOST_SEARCHES = 3

PATCHES = Patches("the table of memory must know the parameters of a model that has no optimizer")

_searches = 0
# Those of parameters that FSDP has freed, and will allocate again.
_emptied: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def note_step(find_optimizers: Callable[[], list[Optimizer]]) -> None:
    """Call before an update, and after it."""
    if native().has_joined() and native().take_new_peak():
        _search() if _searches < MOST_SEARCHES else _note([], find_optimizers())
        native().send_memory()  # for a job that is interrupted, or that another rank ends


def note_end(is_out_of_memory: bool = False) -> None:
    if native().has_joined() and (native().take_new_peak() or is_out_of_memory):
        _search()


def note_resized(storage: torch.UntypedStorage) -> None:
    if storage in _emptied:
        native().set_role_of_storage(storage, native().MemoryRole.parameter)


def _search() -> None:
    global _searches
    _searches += 1
    _note(native().instances_of(nn.Parameter), native().instances_of(Optimizer))


def _note(parameters: list[Tensor], optimizers: Iterable[Optimizer]) -> None:
    """A storage that has several roles keeps the last."""
    roles = native().MemoryRole
    states: list[object] = []
    for own in map(vars, optimizers):
        parameters += [one for group in own.get("param_groups", ()) for one in group["params"]]
        if isinstance(state := own.get("state"), dict):
            states += state.values()
    with torch._C.DisableTorchFunction():
        native().set_role(_plain(states), roles.optimizer_state)
        # Megatron and DeepSpeed keep a gradient and a shard in attributes of their own.
        gradients = [(one.grad, vars(one).get("main_grad")) for one in parameters if one.is_leaf]
        native().set_role(_plain(gradients), roles.gradient)
        weights = _plain([(one, vars(one).get("ds_tensor")) for one in parameters])
        for emptied in native().set_role(weights, roles.parameter):
            _emptied.add(emptied.untyped_storage())


def _plain(values: Iterable[object]) -> list[Tensor]:
    return list(_each_plain(values))


def _each_plain(values: Iterable[Any]) -> Iterator[Tensor]:
    """Looks into containers, and into subclasses such as DTensor."""
    for value in values:
        if isinstance(value, dict | list | tuple):
            yield from _each_plain(list(value.values()) if isinstance(value, dict) else value)
        elif isinstance(value, Tensor) and hasattr(value, "__tensor_flatten__"):
            with contextlib.suppress(AttributeError):  # it is still being made
                yield from _each_plain(
                    [getattr(value, name) for name in value.__tensor_flatten__()[0]]
                )
        elif isinstance(value, Tensor):
            yield value


def _note_weights(weights: Iterable[object]) -> None:
    if not torch.compiler.is_compiling() and native().has_joined():
        with torch._C.DisableTorchFunction():
            native().set_role(_plain(weights), native().MemoryRole.parameter)


@PATCHES.wrap("torch.nn.Module._apply")
def _convert_module(
    convert: Callable[..., Any], /, module: nn.Module, *args: Any, **options: Any
) -> Any:
    result = convert(module, *args, **options)
    _note_weights([module._parameters, module._buffers])
    return result


@PATCHES.edit("torch.nn.modules.module.register_module_parameter_registration_hook")
def _watch_new_parameters(register: Callable[..., object]) -> None:
    register(lambda module, name, parameter: _note_weights([parameter]))
