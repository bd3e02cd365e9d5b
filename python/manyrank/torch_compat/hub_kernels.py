"""Keeps a model's PyTorch layers where Hugging Face's `kernels` would download GPU binaries.

Transformers does that by default for every model on a GPU.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from manyrank.torch_compat import import_hook
from manyrank.torch_compat.state import native

NOTICE = "kernels.kernelize left the model's PyTorch layers in place: Hub kernels need a real GPU"


def install() -> None:
    import_hook.after_import("kernels", _patch)


def _patch(module: ModuleType) -> None:
    """Many programs have a module of their own with this name."""
    if {"kernelize", "LayerRepository"} <= vars(module).keys():
        vars(module)["kernelize"] = _except_on_gpus(module.kernelize)


def _except_on_gpus(kernelize: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(kernelize)
    def wrapper(model: Any, **options: Any) -> Any:
        device = options.get("device") or next((one.device for one in model.parameters()), None)
        if getattr(device, "type", device) != "cuda":
            return kernelize(model, **options)
        kernelize(torch.nn.Module(), **options | {"device": "cpu"})  # checks the other arguments
        native().notice(NOTICE)
        return model

    return wrapper
