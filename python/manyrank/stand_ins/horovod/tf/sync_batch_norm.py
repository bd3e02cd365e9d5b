"""Keras's batch normalization over the batches of all ranks."""

from typing import Any

import tensorflow as tf

from manyrank.stand_ins.horovod.basics import size
from manyrank.stand_ins.horovod.tf.collectives import allreduce


class SyncBatchNormalization(tf.keras.layers.BatchNormalization):  # type: ignore[misc]
    """As in Horovod, every rank has the same weight, whatever the size of its batch."""

    def __init__(self, fused: bool | None = False, **options: Any) -> None:
        if fused is not False:
            raise ValueError("SyncBatchNormalization cannot be fused")
        if hasattr(self, "_fused_batch_norm"):  # Keras 2
            options["fused"] = False
        super().__init__(**options)

    def _moments(self, *args: Any, **options: Any) -> tuple[tf.Tensor, tf.Tensor]:
        mean, variance = super()._moments(*args, **options)
        if size() == 1:
            return mean, variance
        mean, mean_square = tf.unstack(allreduce(tf.stack([mean, variance + mean**2])))
        return mean, mean_square - mean**2
