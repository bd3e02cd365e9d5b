"""Compression of PyTorch's tensors."""

import torch
from torch import Tensor


class Compression:
    class none:
        @staticmethod
        def compress(tensor: Tensor) -> tuple[Tensor, None]:
            return tensor, None

        @staticmethod
        def decompress(tensor: Tensor, ctx: None) -> Tensor:
            return tensor

    class fp16:
        @staticmethod
        def compress(tensor: Tensor) -> tuple[Tensor, torch.dtype]:
            return tensor.half() if tensor.is_floating_point() else tensor, tensor.dtype

        @staticmethod
        def decompress(tensor: Tensor, ctx: torch.dtype) -> Tensor:
            return tensor.to(ctx)
