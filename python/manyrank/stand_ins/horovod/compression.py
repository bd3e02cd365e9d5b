"""Compression of PyTorch's tensors."""

from typing import Any

import torch
from torch import Tensor


class NoneCompressor:
    """For TensorFlow's tensors too."""

    @staticmethod
    def compress(tensor: Any) -> tuple[Any, None]:
        return tensor, None

    @staticmethod
    def decompress(tensor: Any, ctx: None) -> Any:
        return tensor


class Compression:
    none = NoneCompressor

    class fp16:
        @staticmethod
        def compress(tensor: Tensor) -> tuple[Tensor, torch.dtype]:
            return tensor.half() if tensor.is_floating_point() else tensor, tensor.dtype

        @staticmethod
        def decompress(tensor: Tensor, ctx: torch.dtype) -> Tensor:
            return tensor.to(ctx)
