"""The parts of `horovod.tensorflow` that belong to TensorFlow 1's way of training."""

from typing import Any

import tensorflow as tf

from manyrank.stand_ins.horovod.tf.collectives import broadcast_variables
from manyrank.stand_ins.horovod.tf.gradients import Reducer


def broadcast_global_variables(root_rank: int) -> tf.Operation:
    if tf.executing_eagerly():
        raise RuntimeError("eager code has no global variables: use hvd.broadcast_variables()")
    return broadcast_variables(tf.compat.v1.global_variables(), root_rank)


class BroadcastGlobalVariablesHook(tf.compat.v1.train.SessionRunHook):  # type: ignore[misc]
    def __init__(self, root_rank: int, device: str = "") -> None:
        self.root_rank, self.bcast_op = root_rank, None

    def begin(self) -> None:
        self.bcast_op = broadcast_global_variables(self.root_rank)

    def after_create_session(self, session: Any, coord: Any) -> None:
        session.run(self.bcast_op)


class LegacyOptimizer(tf.compat.v1.train.Optimizer):  # type: ignore[misc]
    def __init__(self, optimizer: Any, reducer: Reducer) -> None:
        super().__init__(use_locking=False, name=reducer.title)
        self._optimizer, self._reducer = optimizer, reducer
        for name in ("apply_gradients", "get_slot", "get_slot_names", "variables"):
            setattr(self, name, getattr(optimizer, name))

    def register_local_var(self, var: Any) -> None:
        self._reducer.local[id(var)] = var

    def compute_gradients(self, *args: Any, **options: Any) -> list[tuple[Any, Any]]:
        return self._reducer.reduce_pairs(self._optimizer.compute_gradients(*args, **options))
