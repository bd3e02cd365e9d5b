"""mpi4py's ways to describe a buffer, such as `array` or `[array, counts, offsets, MPI.INT]`.

NumPy is imported late, since a program that sends only objects need not have it.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from manyrank.stand_ins.mpi.constants import Datatype, Op, fold, name_of
from manyrank.stand_ins.mpi.errors import MpiError, refuse


def elements(spec: Any) -> Any:
    """A flat array over the buffer's memory."""
    array, sizes = _parse(spec)
    count, offset = (*sizes, None, None)[:2]
    return _part(array, offset or 0, len(array) - (offset or 0) if count is None else count)


def blocks(spec: Any, ranks: int, may_differ: bool = False) -> list[Any]:
    """A flat array for each rank. A count is that of one block."""
    array, sizes = _parse(spec, is_vector=may_differ)
    counts, offsets = (*sizes, None, None)[:2]
    if counts is None:
        share, rest = divmod(len(array), ranks)
        if rest and not may_differ:
            raise ValueError(f"{ranks} ranks cannot have equal shares of {len(array)} elements")
        counts = [share + (rank < rest) for rank in range(ranks)]
    counts = list(counts) if hasattr(counts, "__len__") else [counts] * ranks
    offsets = [0, *itertools.accumulate(counts)][:-1] if offsets is None else list(offsets)
    if not len(counts) == len(offsets) == ranks:
        raise ValueError(
            f"there are {ranks} ranks, {len(counts)} counts and {len(offsets)} offsets"
        )
    return [_part(array, offset, count) for offset, count in zip(offsets, counts, strict=True)]


def describe(array: Any) -> str:
    return f"{len(array)} x {array.dtype}"


def is_same_memory(first: Any, second: Any) -> bool:
    return bool(len(first) and first.ctypes.data == second.ctypes.data)


def fill(target: Any, data: Any, may_be_shorter: bool = False) -> None:
    """MPI does not convert, so data of another type would silently be garbage."""
    fits = data.nbytes <= target.nbytes if may_be_shorter else data.nbytes == target.nbytes
    is_alike = data.dtype == target.dtype or 1 in (data.itemsize, target.itemsize) or not len(data)
    if not fits or not is_alike:
        raise MpiError(f"a message of {describe(data)} arrives in a buffer of {describe(target)}")
    target.view("u1")[: data.nbytes] = data.view("u1")


def combine(op: Any, arrays: Sequence[Any]) -> Any:
    import numpy as np

    if not isinstance(op, Op) or not op.ufunc:
        refuse(f"reduction of buffers with {name_of(op)}")
    return fold(getattr(np, op.ufunc), arrays).astype(arrays[0].dtype)


def _parse(spec: Any, is_vector: bool = False) -> tuple[Any, list[Any]]:
    """The whole buffer, and its counts and offsets as far as they are given."""
    import numpy as np

    memory, *sizes = spec if isinstance(spec, list | tuple) else [spec]
    if isinstance(memory, Tensor):
        memory = refuse("buffers on a GPU") if memory.is_cuda else memory.numpy()
    view = memoryview(memory)
    if not view.contiguous:
        raise ValueError("an MPI buffer must be contiguous")
    array = np.asarray(view).reshape(-1, order="A")
    if sizes and isinstance(sizes[-1], Datatype | str):
        datatype = sizes.pop()
        array = array.view(datatype if isinstance(datatype, str) else datatype.code)
    is_pair = len(sizes) == 1 and isinstance(sizes[0], tuple) and len(sizes[0]) == 2
    # As in mpi4py, a tuple of two is counts and offsets, even if there are two ranks.
    if is_pair and is_vector and not hasattr(sizes[0][0], "__len__"):
        refuse("counts and offsets as a tuple of two numbers: pass lists")
    return array, list(sizes[0]) if is_pair else sizes


def _part(array: Any, offset: int, count: int) -> Any:
    if min(offset, count) < 0 or offset + count > len(array):
        raise ValueError(f"a buffer of {describe(array)} has no {count} elements from {offset} on")
    return array[offset : offset + count]
