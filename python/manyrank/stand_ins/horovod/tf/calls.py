"""Takes TensorFlow's tensors through the session, at once or when their graph runs."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf
import torch
from tensorflow.python.framework import ops
from tensorflow.python.ops import control_flow_util

from manyrank.stand_ins.horovod.basics import is_initialized
from manyrank.stand_ins.horovod.coordinator import Call
from manyrank.stand_ins.horovod.errors import HorovodInternalError, Missing
from manyrank.stand_ins.horovod.requests import Kind
from manyrank.stand_ins.horovod.session import current
from manyrank.stand_ins.horovod.tf import functions, sessions, sites
from manyrank.stand_ins.horovod.tf.stages import Step
from manyrank.torch_compat.state import native

_SCATTERED = (tf.int32, tf.int64, tf.float16, tf.float32, tf.float64)
_REDUCED = (*_SCATTERED, tf.uint8, tf.int8)
_MOVED = (*_REDUCED, tf.uint16, tf.int16, tf.bool)


def name_of(tensor: Any) -> str:
    """What Horovod puts into the name of a call that has none, in a graph."""
    has_name = tf.is_symbolic_tensor(tensor) or hasattr(tensor, "assign")
    return re.sub(r"\W", "_", tensor.name, flags=re.ASCII) if has_name else "tensor"


def unique_name(name: str, ignore_name_scope: bool = False) -> str:
    """The name that an op would get in the graph that is being traced."""
    unique: str = tf.compat.v1.get_default_graph().unique_name(name)
    return unique.rpartition("/")[2] if ignore_name_scope else unique


@contextlib.contextmanager
def scope_of(names: Sequence[str]) -> Iterator[None]:
    """For the ops of a call. Their names must not depend on which other calls a rank has traced."""
    if tf.executing_eagerly():
        yield
        return
    scope = "Horovod/" + re.sub(r"[^\w/]", "_", names[0], flags=re.ASCII)
    with tf.compat.v1.get_default_graph().name_scope(f"{scope}/"):
        yield


@dataclass
class Batch:
    """Calls of one kind that are submitted together, one for each name."""

    kind: Kind
    names: Sequence[str]
    process_set: int | None
    terms: dict[str, Any] = field(default_factory=dict)

    def run(self, tensors: Sequence[tf.Tensor], splits: tf.Tensor | None = None) -> list[tf.Tensor]:
        """An alltoall has `splits`, and as a second result the rows that came from each rank."""
        current().members_of(self.process_set)  # an unknown set is a ValueError, even in eager code
        types = {"allreduce": _REDUCED, "reducescatter": _SCATTERED}.get(self.kind, _MOVED)
        with _as_tensorflows_errors():
            for tensor in tensors:
                if tensor.dtype not in types:
                    raise TypeError(f"hvd.{self.kind} takes no tensor of type {tensor.dtype.name}")
            if splits is not None and splits.dtype != tf.int32:
                raise TypeError(f"the splits must be int32, not {splits.dtype.name}")
            inputs = [*tensors] if splits is None else [*tensors, splits]
            if not tf.executing_eagerly():
                return self._trace(inputs)
            calls = self._submit(*(tensor.numpy() for tensor in inputs))
            current().wait(calls)
            return list(map(tf.constant, _results_of(calls)))

    def _submit(self, *arrays: Any) -> list[Call]:
        terms = self.terms | ({"splits": arrays[1].tolist()} if self.kind == "alltoall" else {})
        tensors = (torch.from_numpy(np.array(array, order="C")) for array in arrays)
        return [
            current().submit(self.kind, name, tensor, self.process_set, in_place=False, **terms)
            for name, tensor in zip(self.names, tensors, strict=False)
        ]

    def _trace(self, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        outputs = trace(self._submit, _results_of, inputs, [one.dtype for one in inputs])
        keeps_rows = self.kind in ("allreduce", "broadcast")
        for output, tensor in zip(outputs, inputs, strict=True):
            rows = tensor.shape[:1] if keeps_rows else tf.TensorShape([None])
            output.set_shape(rows.concatenate(tensor.shape[1:]))
        return outputs


def trace(
    start: Callable[..., list[Call]],
    results_of: Callable[[list[Call]], Any],
    inputs: Sequence[tf.Tensor],
    types: Sequence[tf.DType],
    is_alone: bool = False,
) -> list[tf.Tensor]:
    """Adds a Step to the graph that is being traced, at the user's present line."""
    graph, is_in_function = tf.compat.v1.get_default_graph(), tf.inside_function()
    is_nested = is_in_function or graph._get_control_flow_context()
    if is_nested and not ops.executing_eagerly_outside_functions():
        raise Missing("calls in the functions, branches and loops of a session's graph")
    if control_flow_util.GraphOrParentsInXlaContext(graph):
        raise Missing("ops for XLA: leave out jit_compile=True")

    def start_in_rank(*arrays: Any) -> list[Call]:
        if is_initialized() and not native().has_joined():  # this thread belongs to no rank
            raise Missing("calls in a graph under --threads")
        return start(*arrays)

    step = Step(start_in_rank, results_of, sites.from_traced_line())
    with tf.device("CPU:0"):
        if is_in_function:
            return functions.add(step, inputs, types, is_alone)
        return sessions.add(step, inputs, types)


def _results_of(calls: list[Call]) -> list[Any]:
    results = [call.result.numpy() for call in calls]
    if calls[0].request.kind == "alltoall":
        results.append(np.array(calls[0].received, np.int32))
    return results


@contextlib.contextmanager
def _as_tensorflows_errors() -> Iterator[None]:
    try:
        yield
    except HorovodInternalError as error:
        raise tf.errors.FailedPreconditionError(None, None, str(error)) from None
    except (TypeError, ValueError) as error:
        if not tf.executing_eagerly():
            raise
        raise tf.errors.InvalidArgumentError(None, None, str(error)) from None
