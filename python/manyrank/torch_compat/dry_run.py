"""The part of a dry run that must be Python. pytorch/src/device/dry has the rest."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from manyrank.cluster import running_ranks
from manyrank.torch_compat import absent_ranks, meta_kernels
from manyrank.torch_compat.registry import Patches
from manyrank.torch_compat.state import native

MOST_FLOATS_VARIABLE = "MANYRANK_DRY_RUN_FLOATS"
MOST_FLOATS = 16384
MOST_TRUNCATED_FLOATS = 1 << 20
OBJECT_CALLS = (
    "all_gather_object gather_object broadcast_object_list scatter_object_list send_object_list"
    " recv_object_list"
)

REASON = "a dry run must carry pickled objects of any size"
PATCHES = Patches(REASON)
SHARDED_OPTIMIZER = Patches(REASON, after_import="torch.distributed.optim")

torch.library.define("manyrank::skipped_kernel", "(Tensor[] inputs, Tensor(a!)[] outputs) -> ()")
torch.library.impl("manyrank::skipped_kernel", "cpu", lambda inputs, outputs: None)


def install() -> None:
    """For the rest of the process."""
    native().dry.switch_on(int(os.environ.get(MOST_FLOATS_VARIABLE) or MOST_FLOATS))
    native().dry.leave_cpu_tensors_blank()
    meta_kernels.PATCHES.apply()
    PATCHES.apply()
    SHARDED_OPTIMIZER.apply()
    if not running_ranks.are_all_running():
        absent_ranks.install()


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
SHARDED_OPTIMIZER.wrap("torch.distributed.optim.zero_redundancy_optimizer._broadcast_object")(
    _pass_objects
)


class _AcceptsDraw(TorchFunctionMode):  # type: ignore[misc]
    """Says no when trunc_normal_ asks whether any value must be drawn again."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), options: Any = None
    ) -> Any:
        result = function(*args, **(options or {}))
        return False if function is Tensor.__bool__ else result


@PATCHES.wrap("torch.nn.init._no_grad_trunc_normal_")
def _draw_truncated(
    draw: Callable[..., Tensor], /, tensor: Tensor, *args: Any, **options: Any
) -> Tensor:
    """It draws again until all values are within bounds, so its rounds depend on them."""
    if tensor.is_cpu and native().dry.can_be_blank(tensor):
        with torch.no_grad():  # a test of the bounds would touch RAM
            return tensor.normal_()
    if tensor.numel() > MOST_TRUNCATED_FLOATS:
        with _AcceptsDraw():
            return draw(tensor, *args, **options)
    before = native().dry.allow_floats(MOST_TRUNCATED_FLOATS)
    try:
        return draw(tensor, *args, **options)
    finally:
        native().dry.allow_floats(before)
