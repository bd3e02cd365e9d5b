"""What `import horovod.tensorflow.keras` and `import horovod.keras` give in a job."""

# ruff: noqa: F401, F403
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from manyrank.stand_ins.horovod.basics import *
from manyrank.stand_ins.horovod.process_sets import global_process_set
from manyrank.stand_ins.horovod.reductions import Average
from manyrank.stand_ins.horovod.tf import collectives
from manyrank.stand_ins.horovod.tf.compression import Compression
from manyrank.stand_ins.horovod.tf.gradients import Reducer
from manyrank.stand_ins.horovod.tf.optimizers import DistributedOptimizer, distributed_class
from manyrank.stand_ins.horovod.tf.sessions import refuse_keras


def allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: int | None = None,
    compression: Any = Compression.none,
) -> tf.Tensor:
    refuse_keras("collectives")
    return collectives.allreduce(
        value, average, "", "", compression, op, prescale_factor, postscale_factor, name
    )


def allgather(value: Any, name: str | None = None) -> tf.Tensor:
    refuse_keras("collectives")
    return collectives.allgather(value, name)


def broadcast(value: Any, root_rank: int, name: str | None = None) -> tf.Tensor:
    refuse_keras("collectives")
    return collectives.broadcast(value, root_rank, name)


def reducescatter(value: Any, name: str | None = None, op: int = Average) -> tf.Tensor:
    refuse_keras("collectives")
    return collectives.reducescatter(value, op=op, name=name)


def load_model(
    filepath: Any,
    custom_optimizers: Iterable[type] | None = None,
    custom_objects: dict[str, Any] | None = None,
    compression: Any = Compression.none,
    legacy_opts: bool = False,
) -> Any:
    """The model's optimizer keeps its state, and reduces the gradients."""
    classes = {kind.__name__: kind for kind in custom_optimizers or ()} | (custom_objects or {})
    model = tf.keras.models.load_model(filepath, custom_objects=classes)
    if optimizer := getattr(model, "optimizer", None):
        title = f"Distributed{type(optimizer).__name__}"
        reducer = Reducer(title, compression, False, Average, (1.0, 1.0), global_process_set, True)
        object.__setattr__(optimizer, "__class__", distributed_class(type(optimizer), reducer))
    return model
