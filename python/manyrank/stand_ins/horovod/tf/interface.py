"""What `import horovod.tensorflow` gives in a job: Horovod 0.28.1's interface, on CPU tensors."""

# ruff: noqa: F401, F403
from typing import Any

import tensorflow as tf
from tensorflow.python.autograph.core import config as autograph

from manyrank.stand_ins.horovod.basics import *
from manyrank.stand_ins.horovod.reductions import Average
from manyrank.stand_ins.horovod.tf import functions, optimizers, sessions
from manyrank.stand_ins.horovod.tf.collectives import (
    allgather,
    allgather_object,
    allreduce,
    alltoall,
    broadcast,
    broadcast_,
    broadcast_object,
    broadcast_variables,
    grouped_allgather,
    grouped_allreduce,
    grouped_reducescatter,
    join,
    reducescatter,
)
from manyrank.stand_ins.horovod.tf.compression import Compression
from manyrank.stand_ins.horovod.tf.gradients import (
    DistributedGradientTape,
    PartialDistributedGradientTape,
)
from manyrank.stand_ins.horovod.tf.legacy import (
    BroadcastGlobalVariablesHook,
    broadcast_global_variables,
)
from manyrank.stand_ins.horovod.tf.queries import (
    local_rank_op,
    local_size_op,
    process_set_included_op,
    rank_op,
    size_op,
)
from manyrank.torch_compat import import_hook

_executing_eagerly = tf.executing_eagerly


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    *args: Any,
    **options: Any,
) -> Any:
    """Horovod's Keras interface has these arguments in another order."""
    first = (optimizer, name, device_dense, device_sparse, compression, sparse_as_dense)
    return optimizers.DistributedOptimizer(
        *first, gradient_predivide_factor, op, backward_passes_per_step, *args, **options
    )


def __getattr__(name: str) -> Any:
    if name != "SyncBatchNormalization":
        raise AttributeError(name)
    from manyrank.stand_ins.horovod.tf import sync_batch_norm  # it takes seconds to import Keras

    return sync_batch_norm.SyncBatchNormalization


functions.install()
sessions.install()
# Otherwise tf.function would rewrite the stand-in's code, as it does the program's.
autograph.CONVERSION_RULES = (autograph.DoNotConvert("manyrank"), *autograph.CONVERSION_RULES)
import_hook.after_import("keras.src.optimizers.base_optimizer", optimizers.allow_calling_variables)
import_hook.after_import(
    "keras.src.optimizers.loss_scale_optimizer", optimizers.reduce_before_loss_scaling
)
