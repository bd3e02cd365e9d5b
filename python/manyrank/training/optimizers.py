"""Calls back around every update of every torch.optim optimizer."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from manyrank.torch_compat.registry import Patches

Callback = Callable[[list[Tensor]], None]

PATCHES = Patches("parity must see each update of an optimizer")


def watch_steps(before: Callback, after: Callback) -> None:
    """`before` sees the gradients that the update uses: after the user's hooks and closure."""
    PATCHES.apply(before, after)


@PATCHES.edit("torch.optim")
def _watch_own_classes(before: Callback, after: Callback, optim: Any) -> None:
    """PyTorch hooks a class when it is first instantiated, which a base class may never be."""
    for kind in vars(optim).values():
        if _is_concrete(kind) and "step" in vars(kind):
            kind.step = _watched(before, after, kind.step)


def _watch_other_classes(before: Callback, after: Callback, add_hooks: Callable[..., Any]) -> Any:
    def watch_and_hook(step: Callable[..., Any]) -> Any:
        return add_hooks(step if hasattr(step, "is_watched") else _watched(before, after, step))

    return staticmethod(watch_and_hook)


PATCHES.derive("torch.optim.Optimizer.profile_hook_step", _watch_other_classes)


def _watched(before: Callback, after: Callback, step: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(step)
    def watched_step(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if _delegates(optimizer, step):
            return step(optimizer, *args, **kwargs)
        tensors = [tensor for group in optimizer.param_groups for tensor in group["params"]]
        closure = args[0] if args else kwargs.get("closure")
        begun = False

        def begin(*given: Any) -> Any:
            nonlocal begun
            loss = closure(*given) if callable(closure) else None
            if not begun:
                begun = True
                before(tensors)
            return loss

        if not callable(closure):
            begin()
        elif args:
            args = (begin, *args[1:])
        else:
            kwargs["closure"] = begin
        result = step(optimizer, *args, **kwargs)
        if begun:
            after(tensors)
        return result

    watched_step.is_watched = True  # type: ignore[attr-defined]
    return watched_step


def _is_concrete(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Optimizer) and kind is not Optimizer


def _delegates(optimizer: Optimizer, step: Callable[..., Any]) -> bool:
    """Whether this step leaves the update to another, perhaps after reducing the gradients."""
    if any(isinstance(value, Optimizer) for value in vars(optimizer).values()):
        return True
    code = getattr(inspect.unwrap(step), "__code__", None)
    has_parent = any(map(_is_concrete, type(optimizer).__mro__[1:]))
    return has_parent and code is not None and "step" in code.co_names
