"""apex.optimizers.FusedAdam, with its arguments and the layout of its state."""

from collections.abc import Callable
from typing import Any

import torch

from manyrank.stand_ins.optimizers.adam import AdamStep
from manyrank.torch_compat.refusals import refusal
from manyrank.torch_compat.state import native

NOTICE = "a stand-in ran in place of Apex's FusedAdam"


class FusedAdam(torch.optim.Optimizer):  # type: ignore[misc]
    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
    ) -> None:
        if amsgrad:
            raise RuntimeError("FusedAdam has no AMSGrad variant")
        if capturable or master_weights:
            what = "Apex's FusedAdam with capturable or master_weights"
            refusal(what, "use torch.optim.AdamW(fused=True, capturable=True)")()
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, settings | {"bias_correction": bias_correction})
        self.adam_w_mode, self.set_grad_none = int(adam_w_mode), set_grad_none

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        native().notice(NOTICE)
        for group in self.param_groups:
            # Apex counts steps for each group, and not for each parameter.
            group["step"] = group.get("step", 0) + 1
            beta1, beta2 = group["betas"]
            numbers = float(group["lr"]), beta1, beta2, group["eps"], group["weight_decay"]
            modes = bool(group["bias_correction"]), bool(self.adam_w_mode)
            step = AdamStep(int(group["step"]), *numbers, *modes)
            for param in group["params"]:
                if param.grad is not None:
                    step.apply(param, param.grad, *self._moments_of(param))
        return loss

    def _moments_of(self, param: torch.Tensor) -> list[torch.Tensor]:
        if not param.is_cuda or param.dtype == torch.float64:
            raise RuntimeError(
                "FusedAdam needs CUDA parameters of 16 or 32 bits,"
                f" not {param.dtype} on {param.device}"
            )
        state, names = self.state[param], ("exp_avg", "exp_avg_sq")
        if not state:
            state.update({name: torch.zeros_like(param, dtype=torch.float32) for name in names})
        return [state[name] for name in names]
