"""flash_attn's kernels take only GPU tensors."""

from torch import Tensor


def require_cuda(**arguments: object) -> None:
    for name, value in arguments.items():
        if isinstance(value, Tensor) and not value.is_cuda:
            raise RuntimeError(f"flash_attn needs CUDA tensors, but {name} is on {value.device}")
