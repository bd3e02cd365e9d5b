"""One step of Adam, as the fused kernels take it: in float32, and rounded once."""

from dataclasses import dataclass

import torch

# The kernels need no memory of their own. Pieces keep the temporaries here from raising the peak.
PIECE = 1 << 18


@dataclass(frozen=True)
class AdamStep:
    number: int  # from 1
    rate: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    corrects_bias: bool
    decouples_decay: bool  # as AdamW does
    grad_scale: float = 1.0

    def apply(self, *tensors: torch.Tensor) -> None:
        """Takes a parameter, its gradient and its two moments. The gradient is only read."""
        # Like the kernels, .data writes without autograd's knowledge.
        data = [tensor.data for tensor in tensors]
        if not all(tensor.is_contiguous() for tensor in data):
            self._update(*data)
            return
        for pieces in zip(*(tensor.view(-1).split(PIECE) for tensor in data), strict=True):
            self._update(*pieces)

    def _update(self, *stored: torch.Tensor) -> None:
        param, grad, mean, square = (tensor.float() for tensor in stored)
        if self.grad_scale != 1:
            grad = grad * self.grad_scale
        if self.weight_decay and not self.decouples_decay:
            grad = grad.add(param, alpha=self.weight_decay)
        mean.mul_(self.beta1).add_(grad, alpha=1 - self.beta1)
        square.mul_(self.beta2).addcmul_(grad, grad, value=1 - self.beta2)
        divisor = square.div(self._correction(self.beta2)).sqrt_().add_(self.eps)
        if self.weight_decay and self.decouples_decay:
            param.mul_(1 - self.rate * self.weight_decay)
        param.addcdiv_(mean, divisor, value=-self.rate / self._correction(self.beta1))
        for target, value in zip((stored[0], *stored[2:]), (param, mean, square), strict=True):
            if target is not value:
                target.copy_(value)

    def _correction(self, beta: float) -> float:
        return 1 - beta**self.number if self.corrects_bias else 1.0
