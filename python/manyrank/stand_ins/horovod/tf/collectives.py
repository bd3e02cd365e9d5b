"""The collectives of `horovod.tensorflow`, with Horovod's arguments.

Those that name a device are accepted and unused, since TensorFlow has only the CPU here.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from manyrank.stand_ins.horovod import objects
from manyrank.stand_ins.horovod.process_sets import ProcessSet, global_process_set
from manyrank.stand_ins.horovod.reductions import Average, Sum, op_of
from manyrank.stand_ins.horovod.session import current
from manyrank.stand_ins.horovod.tf import calls
from manyrank.stand_ins.horovod.tf.batches import Collectives
from manyrank.stand_ins.horovod.tf.compression import Compression


def reduce_all(
    collectives: Collectives, tensors: Sequence[Any], compression: Any, **terms: Any
) -> list[Any]:
    """Reduces the dense tensors, gathers the IndexedSlices, and leaves None as it is."""

    def only(places: list[int], ending: str = "") -> Collectives:
        names = collectives.eager_names
        own = None if names is None else [names[place] + ending for place in places]
        return replace(collectives, eager_names=own)

    results = list(tensors)
    sparse = [place for place, one in enumerate(tensors) if isinstance(one, tf.IndexedSlices)]
    dense = [place for place, one in enumerate(tensors) if one is not None and place not in sparse]
    if sparse and (
        terms["op"] not in (Sum, Average) or terms["prescale"] * terms["postscale"] != 1
    ):
        raise NotImplementedError("IndexedSlices go only with Sum or Average, and no scale factors")
    reduced = only(dense).allreduce([tensors[place] for place in dense], compression, **terms)
    values = only(sparse, " values").allgather([tensors[place].values for place in sparse])
    indices = only(sparse, " indices").allgather([tensors[place].indices for place in sparse])
    for place, result in zip(dense, reduced, strict=True):
        results[place] = result
    for place, entries, rows in zip(sparse, values, indices, strict=True):
        if terms["op"] == Average:
            entries /= tf.cast(collectives.process_set.size(), entries.dtype)
        results[place] = tf.IndexedSlices(entries, rows, tensors[place].dense_shape)
    return results


def allreduce(
    tensor: Any,
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
) -> Any:
    if tensor is None:
        raise ValueError("hvd.allreduce needs a tensor, not None")
    terms = {"op": op_of(op, average), "prescale": prescale_factor, "postscale": postscale_factor}
    collectives = Collectives(process_set, name, ignore_name_scope)
    return reduce_all(collectives, [tensor], compression, **terms)[0]


def grouped_allreduce(
    tensors: Sequence[Any],
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    name: str | None = None,
) -> list[Any]:
    if any(tensor is None for tensor in tensors):
        raise ValueError("hvd.grouped_allreduce needs tensors, not None")
    terms = {"op": op_of(op, average), "prescale": prescale_factor, "postscale": postscale_factor}
    collectives = Collectives(process_set, name, ignore_name_scope, is_grouped=True)
    return reduce_all(collectives, tensors, compression, **terms)


def allgather(
    tensor: Any,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> tf.Tensor:
    return Collectives(process_set, name, ignore_name_scope).allgather([tensor])[0]


def grouped_allgather(
    tensors: Sequence[Any],
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> list[tf.Tensor]:
    return Collectives(process_set, name, ignore_name_scope, is_grouped=True).allgather(tensors)


def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> tf.Tensor:
    return Collectives(process_set, name, ignore_name_scope).broadcast([tensor], root_rank)[0]


def broadcast_(
    variables: Iterable[Any],
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[tf.Tensor]:
    variables = list(variables)
    names = [f"variable {index}" for index in range(len(variables))]
    values = Collectives(process_set, name, eager_names=names).broadcast(variables, root_rank)
    assigned = [variable.assign(value) for variable, value in zip(variables, values, strict=True)]
    if tf.executing_eagerly() or tf.inside_function():
        return values
    with tf.control_dependencies(assigned):  # a session runs only what is fetched
        return list(map(tf.identity, values))


def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
    inplace: bool = False,
) -> tf.Operation | None:
    values = broadcast_(variables, root_rank, process_set=process_set)
    return None if tf.executing_eagerly() else tf.group(values)


def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    output, received = Collectives(process_set, name, ignore_name_scope).alltoall(tensor, splits)
    return output if splits is None else (output, received)


def reducescatter(
    tensor: Any,
    device_dense: str = "",
    compression: Any = Compression.none,
    op: int = Average,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> tf.Tensor:
    return Collectives(process_set, name, ignore_name_scope).reducescatter(
        [tensor], compression, op=op, prescale=prescale_factor, postscale=postscale_factor
    )[0]


def grouped_reducescatter(
    tensors: Sequence[Any],
    device_dense: str = "",
    compression: Any = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[tf.Tensor]:
    return Collectives(process_set, is_grouped=True).reducescatter(
        tensors, compression, op=op, prescale=prescale_factor, postscale=postscale_factor
    )


def join() -> tf.Tensor:
    if tf.executing_eagerly():
        return tf.constant(current().join(-1))
    answers = list[int]()

    def wait_for_all() -> list[Any]:
        answers.append(current().join(-1))
        return []

    with calls.scope_of([calls.unique_name("HorovodJoin")]):
        [last] = calls.trace(
            wait_for_all, lambda _: np.int32(answers.pop()), [], [tf.int32], is_alone=True
        )
        return tf.ensure_shape(last, [])


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    _refuse_in_function("broadcast_object")
    return objects.broadcast(obj, root_rank, "object", process_set)


def allgather_object(
    obj: Any,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    _refuse_in_function("allgather_object")
    return objects.allgather(obj, "object", process_set)


def _refuse_in_function(call: str) -> None:
    if tf.inside_function() and not tf.executing_eagerly():
        raise RuntimeError(
            f"hvd.{call} returns Python objects, so Horovod cannot make it an op of a graph."
            " Call it outside the tf.function, or within tf.init_scope() or tf.py_function."
        )
