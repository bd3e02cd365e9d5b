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


def _unsupported(version: str, has_dropout: bool, options: dict[str, Any]) -> str:
    """What PyTorch's wrapper of that version refuses on an H100, or nothing."""
    if has_dropout:
        return "dropout_p must be 0"
    if options.get("alibi_slopes") is not None:
        return "alibi_slopes not supported"
    if version == "FA4" and options.get("block_table") is not None:
        return "paged KV (block_table) not supported on SM 90"
    if version == "FA4" and (options.get("num_splits") or 0) > 1:
        return "SplitKV (num_splits > 1) not supported on SM 90"
    return ""


def _declare_kernel(op: str, kernel: Callable[..., Any], dropout_index: int, **when: Any) -> None:
    @KERNELS.kernel(op, **when)
    def checked(*arguments: Any, **rest: Any) -> Any:
        has_dropout = len(arguments) > dropout_index and arguments[dropout_index] != 0
        version = current_flash_attention_impl()
        if version in VERSIONS and (why := _unsupported(version, has_dropout, rest)):
            raise RuntimeError(f"{version} forward unsupported: {why}")
        return kernel(*arguments, **rest)


_declare_kernel("_flash_attention_forward", entry_points.flash_forward, 7)
_declare_kernel("_scaled_dot_product_flash_attention", entry_points.flash_attention, 3)
_declare_kernel(
    "_flash_attention_forward_no_dropout_inplace",
    entry_points.flash_forward_in_place,
    8,
    since=(2, 14),
)


@KERNELS.kernel("_flash_attention_backward")
def _backward(*arguments: Any, grad_logsumexp: Tensor | None = None, **rest: Any) -> Any:
    if grad_logsumexp is not None:
        what = "a gradient through flash attention's log-sum-exp"
        refusal(what, "detach it, or use flex_attention")()
    return entry_points.flash_backward(*arguments, **rest)
