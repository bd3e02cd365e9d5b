"""One launch of a kernel: binds its arguments, and runs the programs of its grid in turn."""

import contextlib
import copy
import dataclasses
import functools
import inspect
import itertools
import operator
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.backends.nvidia.compiler import CUDAOptions
from triton.runtime import interpreter

from manyrank.torch_compat import dry_run
from manyrank.torch_compat.state import native
from manyrank.torch_compat.triton_kernels import language, memory, skipping, source
from manyrank.torch_compat.triton_kernels.builder import BUILDER, SEMANTIC

NOTICE = "Triton kernels ran on Triton's interpreter: their compiled code needs a real GPU"

# Such as num_warps. They choose how a kernel is compiled, and not what it computes.
COMPILER_OPTIONS = frozenset(field.name for field in dataclasses.fields(CUDAOptions))
LARGEST_GRID = (2**31 - 1, 65535, 65535)


def run(kernel: Any, grid: Any, args: tuple[Any, ...], options: dict[str, Any]) -> None:
    for hook in kernel.pre_run_hooks:
        hook(*args, **options)
    kernel = source.as_jit_function(kernel)
    bound = _bind(kernel, args, options)
    sizes = _sizes_of(grid(dict(bound.arguments)) if callable(grid) else grid)
    if dry_run.is_on() and not skipping.prepare_to_run(bound.arguments):
        probe = functools.partial(_probe, kernel, bound.arguments, sizes)
        return skipping.skip(kernel, bound.arguments, sizes, probe)
    native().notice(NOTICE)
    if not torch.cuda.is_current_stream_capturing():
        return _interpret(kernel, bound.arguments, sizes)
    tensors: list[torch.Tensor] = []
    recorded = {name: _recorded(value, tensors) for name, value in bound.arguments.items()}
    replay = functools.partial(_interpret, kernel, recorded, sizes)
    native().capture_kernel(memory.title_of(kernel.__name__), tensors, replay)


def _recorded(value: Any, tensors: list[torch.Tensor]) -> Any:
    """The argument as a CUDA graph keeps it, by address. Adds its GPU tensors to the list."""
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)([_recorded(item, tensors) for item in value])
    if isinstance(value, torch.Tensor) and value.is_cuda:
        tensors.append(value)
        return native().unowned(value)
    if isinstance(getattr(value, "base", None), torch.Tensor):
        value = copy.copy(value)
        value.base = _recorded(value.base, tensors)
    return value


def _interpret(kernel: Any, arguments: dict[str, Any], sizes: tuple[int, ...]) -> None:
    checked = memory.KernelMemory(kernel.__name__, torch.cuda.current_device())
    with _program(kernel, arguments, sizes, checked) as program:
        for z, y, x in itertools.product(*map(range, reversed(sizes))):
            BUILDER.set_grid_idx(x, y, z)
            program()


def _probe(kernel: Any, arguments: dict[str, Any], sizes: tuple[int, ...]) -> memory.WriteProbe:
    """Runs the first program. Its loads give nothing, so it may fail or never end."""
    probe = memory.WriteProbe()
    with _program(kernel, arguments, sizes, probe) as program, contextlib.suppress(Exception):
        BUILDER.set_grid_idx(0, 0, 0)
        program()
    return probe


@contextlib.contextmanager
def _program(
    kernel: Any,
    arguments: dict[str, Any],
    sizes: tuple[int, ...],
    device_memory: memory.KernelMemory | memory.WriteProbe,
) -> Iterator[Callable[[], object]]:
    """Yields what runs the program at the builder's place in the grid."""
    bound = inspect.BoundArguments(kernel.signature, OrderedDict(arguments))
    # A GPU says nothing of an overflow or a division by zero, which masked lanes often have.
    with language.interpreted(), np.errstate(all="ignore"):
        for param in kernel.params:
            if not param.is_constexpr:
                value = bound.arguments[param.name]
                bound.arguments[param.name] = _convert(param.name, param.annotation_type, value)
        BUILDER.memory = device_memory
        BUILDER.set_grid_dim(*sizes)
        yield functools.partial(source.function_of(kernel), *bound.args, **bound.kwargs)


def _bind(kernel: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    for name in options.keys() - kernel.arg_names - COMPILER_OPTIONS:
        raise KeyError(f"Keyword argument {name} was specified but unrecognised")
    named = {name: value for name, value in options.items() if name in kernel.arg_names}
    bound = kernel.signature.bind(*args, **named)
    bound.apply_defaults()
    return bound


def _sizes_of(grid: Any) -> tuple[int, ...]:
    sizes = (*map(operator.index, grid), 1, 1)[:3]
    if any(map(operator.gt, sizes, LARGEST_GRID)):
        raise RuntimeError(
            f"Triton Error [CUDA]: invalid argument: the grid {sizes} exceeds {LARGEST_GRID}"
        )
    return sizes


def _convert(name: str, annotation: str, value: Any) -> Any:
    """The argument as the kernel sees it. `annotation` is a type such as "i64", or empty."""
    if isinstance(value, tuple):
        items = [_convert(f"{name}[{index}]", "", item) for index, item in enumerate(value)]
        return getattr(value, "_make", tuple)(items)
    if isinstance(value, int | float) and annotation and not annotation.startswith("*"):
        return SEMANTIC.scalar_constant(value, tl.str_to_ty(annotation, None))
    if isinstance(value, float):
        return SEMANTIC.scalar_constant(value, tl.float32)
    if isinstance(value, bool):
        return SEMANTIC.scalar_constant(value, tl.int1)
    converted = interpreter._implicit_cvt(value)
    if hasattr(value, "data_ptr"):
        memory.tie(converted.handle, name, value)
    elif isinstance(value, interpreter.TensorDescriptor):
        memory.tie(converted.handle.base, name, value.base)
    return converted
