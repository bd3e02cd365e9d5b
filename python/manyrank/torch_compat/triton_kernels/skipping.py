"""What a dry run does in place of a kernel on large tensors."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from manyrank.torch_compat import dry_run
from manyrank.torch_compat.state import native
from manyrank.torch_compat.triton_kernels.memory import WriteProbe

NOTICE = "dry run: Triton kernels on large tensors were skipped, so their bounds were not checked"
MOST_KEPT_PROBES = 4096

# The start and the count of some elements that a launch writes, by the argument's name.
Writes = dict[str, tuple[int, int]]
# By the kernel and all that may steer it.
_probed: dict[tuple[object, ...], Writes] = {}


def prepare_to_run(arguments: dict[str, Any]) -> bool:
    """Gives the tensors their bytes. False if the kernel must be skipped."""
    tensors, dry = [one for _, one in _named_tensors(arguments.items())], native().dry
    if not all(map(dry.make_readable, tensors)) or torch.cuda.is_current_stream_capturing():
        return False
    for tensor in tensors:
        dry.note_written(tensor)
    return True


def skip(
    kernel: Any, arguments: dict[str, Any], sizes: tuple[int, ...], probe: Callable[[], WriteProbe]
) -> None:
    """It is taken to write where its first program does, and what nothing else has written."""
    native().notice(NOTICE)
    if 0 in sizes:
        return
    tensors = dict(_named_tensors(arguments.items()))
    inputs = {name: one for name, one in tensors.items() if native().dry.was_written(one)}
    outputs = [one for name, one in tensors.items() if name not in inputs]
    key = (kernel.fn, sizes, *map(_steering_part, tree_leaves(arguments)))
    if (writes := _probed.get(key)) is None:
        if len(_probed) >= MOST_KEPT_PROBES:
            _probed.clear()
        writes = _probed[key] = _in_elements(probe(), tensors)
    for name, (start, count) in writes.items():
        if (one := inputs.get(name)) is not None:
            outputs.append(one.detach().as_strided((count,), (1,), one.storage_offset() + start))
    dry_run.skip_kernel(list(inputs.values()), outputs)


def _in_elements(probe: WriteProbe, tensors: dict[str, Tensor]) -> Writes:
    return {
        name: ((begin - one.data_ptr()) // one.itemsize, max(1, (end - begin) // one.itemsize))
        for name, (begin, end) in probe.written().items()
        if (one := tensors.get(name)) is not None
    }


def _steering_part(value: Any) -> object:
    if isinstance(tensor := getattr(value, "base", value), Tensor):
        return tensor.dtype, tensor.storage_offset(), tensor.untyped_storage().nbytes()
    return repr(value)


def _named_tensors(arguments: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Tensor]]:
    """Those on a GPU, under the names that a launch gives to their pointers."""
    for name, value in arguments:
        if isinstance(value, tuple):
            yield from _named_tensors((f"{name}[{at}]", item) for at, item in enumerate(value))
        elif isinstance(tensor := getattr(value, "base", value), Tensor) and tensor.is_cuda:
            yield name, tensor
