"""Python kernels for aten ops, collected at import and registered later."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

# For a kernel that autograd should differentiate through, in place of the op's own formula.
THROUGH_AUTOGRAD = ("AutogradCUDA", "CUDA")


class KernelTable:
    def __init__(self) -> None:
        self._entries: list[tuple[str, Callable[..., Any], str]] = []
        self._library: Any = None

    def add(self, op: str, keys: tuple[str, ...] = ("CUDA",)) -> Callable[[Kernel], Kernel]:
        def collect(kernel: Kernel) -> Kernel:
            self._entries += [(op, kernel, key) for key in keys]
            return kernel

        return collect

    def install(self) -> None:
        """Skips ops that this release of torch does not have."""
        self._library = torch.library.Library("aten", "IMPL")
        for op, kernel, key in self._entries:
            if torch._C._dispatch_has_kernel(f"aten::{op}"):
                self._library.impl(op, kernel, key, allow_override=True)
