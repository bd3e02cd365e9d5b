"""Says, for every op, how it runs on a virtual device. See Route and OpTraits in pytorch/."""

import functools
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from manyrank.device import native

# These call back into process groups, and take device tensors as they are.
UNTOUCHED = ("c10d::", "_c10d_functional", "_dtensor::")
NATIVE = {"aten::empty.memory_format", "aten::empty_strided"}
OTHER_LAYOUTS = ("SparseCUDA", "SparseCsrCUDA", "NestedTensorCUDA", "QuantizedCUDA")

# A route, then its traits. Other ops with a CPU kernel go to the host with no traits.
SPECIAL = {
    # They must keep the real storage.
    ("direct",): "as_strided view _reshape_alias unfold view_as_real view_as_complex is_set_to"
    " set_.source_Storage set_.source_Storage_storage_offset set_.source_Tensor",
    ("resize",): "resize_",
    ("ignore",): "record_stream",
    # Composites that would pick a backend by device.
    ("host",): "convolution _convolution convolution_backward",
    ("host", "mixes_devices"): "_ctc_loss.Tensor _ctc_loss_backward.Tensor",
    ("host", "mixes_devices", "copies"): "copy_",
    ("host", "indexes"): "index.Tensor index.Tensor_out _index_put_impl_",
    ("host", "syncs"): "_local_scalar_dense equal nonzero nonzero.out masked_select"
    " masked_select.out bincount _unique _unique2 unique_dim unique_consecutive",
    ("host", "floats_only"): "mm mm.out addmm addmm.out addmm_ bmm bmm.out baddbmm baddbmm.out"
    " baddbmm_ addmv addmv.out dot",
}

_has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key


def install() -> None:
    _route(torch._C._dispatch_get_all_op_names())
    load_library = type(torch.ops).load_library

    @functools.wraps(load_library)
    def load_and_route(self: Any, path: str) -> None:
        """An extension's CUDA kernels would win over ours, and run on host memory."""
        before = set(torch._C._dispatch_get_all_op_names())
        load_library(self, path)
        _route(set(torch._C._dispatch_get_all_op_names()) - before)

    type(torch.ops).load_library = load_and_route


def _route(ops: Iterable[str]) -> None:
    special = {f"aten::{op}": how for how, names in SPECIAL.items() for op in names.split()}
    groups = defaultdict(list)
    ops = [op for op in ops if not op.startswith(UNTOUCHED) and op not in NATIVE]
    for op in ops:
        if how := special.get(op) or _plain_route(op):
            groups[how].append(op)
    for (route, *traits), names in groups.items():
        native().route_ops(names, getattr(native().Route, route), **dict.fromkeys(traits, True))
    if torch.version.cuda:
        for key in OTHER_LAYOUTS:
            native().refuse_ops([op for op in ops if _has_kernel(op, key)], key)


def _plain_route(op: str) -> tuple[str, ...] | None:
    if _has_kernel(op, "CPU"):
        return ("host",)
    if not _has_kernel(op, "CUDA"):
        return None
    composites = ("CompositeExplicitAutograd", "CompositeImplicitAutograd")
    return ("direct",) if any(_has_kernel(op, key) for key in composites) else ("refuse",)
