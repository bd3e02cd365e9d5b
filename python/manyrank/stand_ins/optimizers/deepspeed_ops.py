"""The modules that DeepSpeed's op builders would compile. Its optimizer classes stay its own."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from manyrank.stand_ins.optimizers.adam import AdamStep
from manyrank.torch_compat import extensions, import_hook
from manyrank.torch_compat.refusals import MissingMember
from manyrank.torch_compat.state import native


def install() -> None:
    # The second is the module's name in a checkout of DeepSpeed.
    for name in ("deepspeed.ops.op_builder.builder", "op_builder.builder"):
        import_hook.after_import(name, _patch_builders)


def _patch_builders(module: ModuleType) -> None:
    if builder := getattr(module, "OpBuilder", None):
        builder.load = functools.partialmethod(_load, builder.load)


def _load(builder: Any, load: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    if builder.name in OPS:
        return OPS[builder.name]()
    if any(str(source).endswith(".cu") for source in builder.sources()):
        extensions.refuse(f"deepspeed.ops.{builder.name}")
    return load(builder, *args, **options)


class _Op:
    title: str

    def _say_so(self) -> None:
        native().notice(f"a stand-in ran in place of DeepSpeed's {self.title} kernel")

    def __getattr__(self, name: str) -> Any:
        what = f"{name} of DeepSpeed's {self.title}"
        raise MissingMember(what, "its stand-in takes only plain steps")


class FusedAdamOp(_Op):
    title = "FusedAdam"

    def multi_tensor_adam(
        self,
        chunk_size: int,
        overflow: torch.Tensor,
        tensor_lists: list[list[torch.Tensor]],
        rate: float,
        beta1: float,
        beta2: float,
        eps: float,
        number: int,
        mode: int,
        corrects_bias: int,
        weight_decay: float,
    ) -> None:
        self._say_so()
        modes = bool(corrects_bias), bool(mode)
        step = AdamStep(int(number), float(rate), beta1, beta2, eps, weight_decay, *modes)
        for grad, param, mean, square in zip(*tensor_lists, strict=True):
            if not param.is_cuda:
                raise RuntimeError(f"FusedAdam needs CUDA parameters, not one on {param.device}")
            step.apply(param, grad, mean, square)


class CpuAdamOp(_Op):
    """Its source has no GPU code, but takes a compiler and, in most releases, the CUDA toolkit."""

    title = "CPUAdam"

    def __init__(self) -> None:
        self._decouples_decay: dict[int, bool] = {}

    def create_adam(self, optimizer: int, *settings: Any) -> None:
        """Of the settings, each step repeats all but the mode."""
        _rate, _beta1, _beta2, _eps, _weight_decay, mode, *_ = settings
        self._decouples_decay[optimizer] = bool(mode)

    def destroy_adam(self, optimizer: int) -> None:
        self._decouples_decay.pop(optimizer, None)

    def adam_update(self, *args: Any) -> None:
        self.adam_update_scaled(*args, 1.0)

    def adam_update_scaled(self, optimizer: int, number: int, *args: Any) -> None:
        self._say_so()
        *numbers, corrects_bias, param, grad, mean, square, grad_scale = args
        rate, beta1, beta2, eps, decay = map(float, numbers)
        modes = bool(corrects_bias), self._decouples_decay[optimizer]
        step = AdamStep(int(number), rate, beta1, beta2, eps, decay, *modes, float(grad_scale))
        step.apply(param, grad, mean, square)

    def adam_update_scaled_copy(self, *args: Any) -> None:
        *update, copy = args
        self.adam_update_scaled(*update)
        param, _grad, _mean, _square, _grad_scale = update[-5:]
        copy.copy_(param)

    def adam_block_numel(self) -> int:
        return 1

    def adam_copy_supported(self) -> bool:
        return True

    def adam_grad_scale_supported(self) -> bool:
        return True


OPS: dict[str, Callable[[], _Op]] = {"fused_adam": FusedAdamOp, "cpu_adam": CpuAdamOp}
