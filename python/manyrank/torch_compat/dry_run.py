"""The part of a dry run that must be Python. pytorch/src/device/dry has the rest."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from manyrank.cluster import running_ranks
from manyrank.torch_compat import absent_ranks
from manyrank.torch_compat.registry import Patches
from manyrank.torch_compat.state import native

MOST_FLOATS_VARIABLE = "MANYRANK_DRY_RUN_FLOATS"
MOST_FLOATS = 16384
OBJECT_CALLS = (
    "all_gather_object gather_object broadcast_object_list scatter_object_list send_object_list"
    " recv_object_list"
)

PATCHES = Patches("a dry run must carry pickled objects of any size")

torch.library.define("manyrank::skipped_kernel", "(Tensor[] inputs, Tensor(a!)[] outputs) -> ()")
torch.library.impl("manyrank::skipped_kernel", "cpu", lambda inputs, outputs: None)


@functools.cache
def install() -> None:
    """For the rest of the process."""
    native().dry.switch_on(int(os.environ.get(MOST_FLOATS_VARIABLE) or MOST_FLOATS))
    PATCHES.apply()
    if not running_ranks.are_all_running():
        absent_ranks.PATCHES.apply()


def is_on() -> bool:
    return bool(native().dry.is_on())


def skip_kernel(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    """Queues an op that uses these tensors and computes nothing."""
    with torch.no_grad():
        torch.ops.manyrank.skipped_kernel.default(inputs, outputs)


def _pass_objects(call: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    before = native().dry.set_passes_objects(True)
    try:
        return call(*args, **options)
    finally:
        native().dry.set_passes_objects(before)


for _name in OBJECT_CALLS.split():
    PATCHES.wrap(f"torch.distributed.distributed_c10d.{_name}", also=f"torch.distributed.{_name}")(
        _pass_objects
    )


@PATCHES.wrap("torch.nn.init._no_grad_trunc_normal_")
def _draw_truncated(
    draw: Callable[..., Tensor], /, tensor: Tensor, *args: Any, **options: Any
) -> Tensor:
    """Its test of the bounds would touch as much RAM as a large tensor on the CPU saves."""
    if not tensor.is_cpu or not native().dry.can_be_blank(tensor):
        return draw(tensor, *args, **options)
    with torch.no_grad():
        return tensor.normal_()
