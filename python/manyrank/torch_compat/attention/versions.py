"""torch.nn.attention.activate_flash_attention_impl, which programs call when they see an H100.

FlashAttention 3 and 4 compute what the default version does, so the same kernel stands in for them.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn.attention import current_flash_attention_impl

from manyrank.torch_compat.attention import entry_points
from manyrank.torch_compat.refusals import refusal
from manyrank.torch_compat.registry import Patches
from manyrank.torch_compat.state import native

VERSIONS = ("FA3", "FA4")

PATCHES = Patches("the kernels of FlashAttention 3 and 4 need a real GPU")
# Applied at the first activation.
KERNELS = Patches("FlashAttention 3 and 4 take other options than the default version")


class _Activation:
    """What PyTorch keeps while a version is active."""

    def __init__(self, version: str) -> None:
        _apply_kernels_once()
        native().notice(
            f"manyrank's attention ran in place of {version}, whose kernels need a real GPU"
        )

    def remove(self) -> None:
        """The kernels ask PyTorch which version is active, so there is nothing to undo."""


@PATCHES.edit("torch.nn.attention._registry._FLASH_ATTENTION_IMPLS")
def _stand_in(activators: dict[str, Callable[[], object]]) -> None:
    for version in activators.keys() & VERSIONS:
        activators[version] = functools.partial(_Activation, version)


@functools.cache
def _apply_kernels_once() -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that these override other kernels
        KERNELS.apply()


def _declare_kernel(op: str, kernel: Callable[..., Any], dropout_index: int) -> None:
    @KERNELS.kernel(op)
    def without_dropout(*arguments: Any, **rest: Any) -> tuple[Tensor, ...]:
        has_dropout = len(arguments) > dropout_index and arguments[dropout_index] != 0
        if has_dropout and (version := current_flash_attention_impl()) in VERSIONS:
            raise RuntimeError(f"{version} forward unsupported: dropout_p must be 0")
        return tuple(kernel(*arguments, **rest))


_declare_kernel("_flash_attention_forward", entry_points.flash_forward, 7)
_declare_kernel("_scaled_dot_product_flash_attention", entry_points.flash_attention, 3)


@KERNELS.kernel("_flash_attention_backward")
def _backward(*arguments: Any, grad_logsumexp: Tensor | None = None, **rest: Any) -> Any:
    if grad_logsumexp is not None:
        refusal("a gradient through FA4's log-sum-exp", "detach it, or use flex_attention")()
    return entry_points.flash_backward(*arguments, **rest)
