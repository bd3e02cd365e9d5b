"""Calls back around every update of every torch.optim optimizer."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

Callback = Callable[[list[Tensor]], None]


def watch_steps(before: Callback, after: Callback) -> None:
    """`before` sees the gradients that the update uses: after the user's hooks and closure."""
    add_hooks = Optimizer.profile_hook_step

    def watched(step: Callable[..., Any]) -> Callable[..., Any]:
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

    # PyTorch hooks a class when it is first instantiated, which a base class may never be.
    for kind in vars(torch.optim).values():
        if _is_concrete(kind) and "step" in vars(kind):
            kind.step = watched(kind.step)
    Optimizer.profile_hook_step = staticmethod(
        lambda step: add_hooks(step if hasattr(step, "is_watched") else watched(step))
    )


def _is_concrete(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Optimizer) and kind is not Optimizer


def _delegates(optimizer: Optimizer, step: Callable[..., Any]) -> bool:
    """Whether this step leaves the update to another, perhaps after reducing the gradients."""
    if any(isinstance(value, Optimizer) for value in vars(optimizer).values()):
        return True
    code = getattr(inspect.unwrap(step), "__code__", None)
    has_parent = any(map(_is_concrete, type(optimizer).__mro__[1:]))
    return has_parent and code is not None and "step" in code.co_names
