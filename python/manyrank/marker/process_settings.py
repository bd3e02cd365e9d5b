"""The settings of a whole process or thread, read in pytest's process and made again in a rank."""

import contextlib
import functools
import importlib
import logging
import operator
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from manyrank.marker.contents import Missing
from manyrank.marker.refusal import Refusal


@dataclass(frozen=True)
class Setting:
    """One setting, with functions that get and put it, given its module.

    It is carried to the ranks only if pytest's process has imported that module.
    """

    module: str
    get: Callable[[Any], Any]
    put: Callable[[Any, Any], object]
    reader: str = ""  # the name by which a program reads it


def _pair(module: str, getter: str, setter: str, *key: str) -> Setting:
    return Setting(
        module,
        lambda owner: getattr(owner, getter)(*key),
        lambda owner, value: getattr(owner, setter)(*key, value),
        getter,
    )


def _attribute(module: str, path: str) -> Setting:
    *parents, name = path.split(".")
    return Setting(
        module,
        operator.attrgetter(path),
        lambda owner, value: setattr(functools.reduce(getattr, parents, owner), name, value),
        name,
    )


def _hooks(module: str, name: str) -> Setting:
    """A dict of global hooks.

    A rank adds them under negative ids, so that they replace none of its own.
    """

    def add(owner: Any, hooks: dict[int, object]) -> None:
        getattr(owner, name).update({-1 - key: hook for key, hook in hooks.items()})

    return Setting(module, operator.attrgetter(name), add)


def _umask(module: Any) -> int:
    mask = os.umask(0o022)
    os.umask(mask)
    return mask


def _flushes_denormals(torch: Any) -> bool:
    return sys.float_info.min / 2 == 0


_BACKEND_FLAGS = (
    "cudnn.enabled cudnn.benchmark cudnn.deterministic mkldnn.enabled mkldnn.deterministic"
    " cuda.matmul.allow_fp16_reduced_precision_reduction cuda.matmul.allow_fp16_accumulation"
    " cuda.matmul.allow_bf16_reduced_precision_reduction"
)
# The order matters: setting one also sets the more specific ones after it.
_PRECISIONS = (
    "generic.all cuda.all cuda.matmul cuda.conv cuda.rnn"
    " mkldnn.all mkldnn.matmul mkldnn.conv mkldnn.rnn"
)
_MODULE_HOOKS = (
    "buffer_registration_hooks module_registration_hooks parameter_registration_hooks"
    " backward_pre_hooks backward_hooks forward_pre_hooks forward_hooks"
    " forward_hooks_always_called forward_hooks_with_kwargs"
)

SETTINGS = [
    _pair("sys", "getrecursionlimit", "setrecursionlimit"),
    _pair("os", "getcwd", "chdir"),
    _pair("decimal", "getcontext", "setcontext"),
    _pair("socket", "getdefaulttimeout", "setdefaulttimeout"),
    Setting("os", _umask, lambda _, mask: os.umask(mask)),
    Setting("locale", lambda m: m.setlocale(m.LC_ALL), lambda m, name: m.setlocale(m.LC_ALL, name)),
    Setting("logging", lambda m: m.root.manager.disable, lambda m, level: m.disable(level)),
    Setting("numpy", lambda m: m.geterr(), lambda m, actions: m.seterr(**actions)),
    _pair("numpy", "geterrcall", "seterrcall"),
    Setting("numpy", lambda m: m.get_printoptions(), lambda m, all: m.set_printoptions(**all)),
    _pair("torch", "get_default_dtype", "set_default_dtype"),
    _pair("torch", "is_grad_enabled", "set_grad_enabled"),
    _pair("torch", "is_warn_always_enabled", "set_warn_always"),
    Setting("torch", _flushes_denormals, lambda m, flushes: m.set_flush_denormal(flushes)),
    Setting(
        "torch",
        lambda m: (m.is_anomaly_enabled(), m.is_anomaly_check_nan_enabled()),
        lambda m, mode: m.set_anomaly_enabled(*mode),
        "is_anomaly_enabled",
    ),
    Setting(
        "torch._C",
        lambda m: (m._get_deterministic_algorithms(), m._get_deterministic_algorithms_warn_only()),
        lambda m, mode: m._set_deterministic_algorithms(mode[0], warn_only=mode[1]),
        "are_deterministic_algorithms_enabled",
    ),
    _attribute("torch.utils.deterministic", "fill_uninitialized_memory"),
    _pair("torch", "get_float32_matmul_precision", "set_float32_matmul_precision"),
    _attribute("torch.backends", "cudnn.allow_tf32"),
    *(
        _pair(
            "torch._C", "_get_fp32_precision_getter", "_set_fp32_precision_setter", *op.split(".")
        )
        for op in _PRECISIONS.split()
    ),
    *(_attribute("torch.backends", flag) for flag in _BACKEND_FLAGS.split()),
    *(
        _pair("torch.backends.cuda", f"{kernel}_sdp_enabled", f"enable_{kernel}_sdp")
        for kernel in ("flash", "mem_efficient", "math", "cudnn")
    ),
    *(
        _pair("torch", getter, setter, device)
        for device in ("cpu", "cuda")
        for getter, setter in (
            ("is_autocast_enabled", "set_autocast_enabled"),
            ("get_autocast_dtype", "set_autocast_dtype"),
        )
    ),
    _pair("torch", "is_autocast_cache_enabled", "set_autocast_cache_enabled"),
    _pair("torch._C", "_check_sparse_tensor_invariants", "_set_check_sparse_tensor_invariants"),
    _pair("torch._C", "_get_graph_executor_optimize", "_set_graph_executor_optimize"),
    _attribute("torch._tensor_str", "PRINT_OPTS"),
    *(
        _pair("torch.__future__", f"get_{name}_on_conversion", f"set_{name}_on_conversion")
        for name in ("overwrite_module_params", "swap_module_params")
    ),
    *(_hooks("torch.nn.modules.module", f"_global_{name}") for name in _MODULE_HOOKS.split()),
    _attribute("torch.nn.modules.module", "_global_is_full_backward_hook"),
    _hooks("torch.optim.optimizer", "_global_optimizer_pre_hooks"),
    _hooks("torch.optim.optimizer", "_global_optimizer_post_hooks"),
]


class ProcessSettings:
    """A snapshot of the process's settings, taken when this object is made."""

    def __init__(self) -> None:
        self._values = {
            index: value
            for index, setting in enumerate(SETTINGS)
            if setting.module in sys.modules
            for value in _read(setting)
        }
        loggers = {"": logging.root, **logging.root.manager.loggerDict}
        self._loggers = {
            name: (logger.level, logger.propagate, logger.disabled)
            for name, logger in loggers.items()
            if isinstance(logger, logging.Logger)
        }
        self._torch = TorchModes() if "torch" in sys.modules else None

    def enter(self, stack: contextlib.ExitStack) -> None:
        if self._torch:
            self._torch.enter(stack)
        for index, value in self._values.items():
            setting = SETTINGS[index]
            module = importlib.import_module(setting.module)
            if _read(setting) != [value]:
                setting.put(module, value)
        for name, state in self._loggers.items():
            logger = logging.getLogger(name)
            if (logger.level, logger.propagate, logger.disabled) != state:
                level, logger.propagate, logger.disabled = state
                logger.setLevel(level)


def settings_read_by(names: tuple[str, ...]) -> dict[str, Any]:
    """What code with these names may read: variables of the environment, and settings by index."""
    found: dict[str, Any] = {
        f"={index}": value  # no variable's name has an equals sign
        for index, setting in enumerate(SETTINGS)
        if setting.reader in names and setting.module in sys.modules
        for value in _read(setting)
    }
    return found | (dict(os.environ) if {"environ", "getenv"} & set(names) else {})


def put_settings(values: dict[str, Any]) -> None:
    """Restores values under the keys that settings_read_by() returns."""
    for key, value in values.items():
        if key.startswith("="):
            setting = SETTINGS[int(key[1:])]
            setting.put(importlib.import_module(setting.module), value)
        elif value is Missing:
            os.environ.pop(key, None)
        else:
            os.environ[key] = value


class TorchModes:
    """torch's settings that are no plain pair of a getter and a setter."""

    def __init__(self) -> None:
        import torch
        from torch.utils._device import DeviceContext
        from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

        self._device = None
        for mode in (
            *torch.overrides._get_current_function_mode_stack(),
            *_get_current_dispatch_mode_stack(),
        ):
            if not isinstance(mode, DeviceContext):
                raise Refusal(
                    f"the active {type(mode).__name__} cannot be sent to the ranks:"
                    " enter it inside the test"
                )
            self._device = mode.device
        if torch.autograd._profiler_enabled():
            raise Refusal("the active profiler cannot see the ranks: start it inside the test")
        self._is_inference = torch.is_inference_mode_enabled()
        self._saved_tensors_hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
        self._configs = list(_changed_configs())
        frames = sys.modules.get("torch._dynamo.eval_frame")
        self._stance = frames._stance.stance if frames else "default"

    def enter(self, stack: contextlib.ExitStack) -> None:
        import torch

        if self._device is not None:
            torch.set_default_device(self._device)
            stack.callback(torch.set_default_device, None)
        if self._is_inference:
            stack.enter_context(torch.inference_mode())
        if self._saved_tensors_hooks:
            hooks = torch.autograd.graph.saved_tensors_hooks(*self._saved_tensors_hooks)
            stack.enter_context(hooks)
        for module, name, value in self._configs:
            setattr(importlib.import_module(module), name, value)
        if self._stance != "default":
            torch.compiler.set_stance(self._stance)


def _read(setting: Setting) -> list[Any]:
    """Empty for one of torch's older precision flags once the newer ones contradict it."""
    try:
        return [setting.get(sys.modules[setting.module])]
    except RuntimeError:
        return []


def _changed_configs() -> Iterator[tuple[str, str, object]]:
    """The numbers, flags and strings that were set in modules like torch._dynamo.config."""
    from torch.utils._config_module import ConfigModule

    for name, module in list(sys.modules.items()):
        if issubclass(type(module), ConfigModule):
            config: Any = module
            for key in config._config:
                if not config._is_default(key):
                    value = getattr(config, key)
                    if isinstance(value, int | float | str | None):
                        yield name, key, value
