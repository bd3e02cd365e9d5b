"""A rank's place as tensors. They are constants, since the stand-in's ranks never change."""

import tensorflow as tf

from manyrank.stand_ins.horovod import basics
from manyrank.stand_ins.horovod.session import current


def rank_op(name: str | None = None) -> tf.Tensor:
    return tf.constant(basics.rank(), name=name)


def local_rank_op(name: str | None = None) -> tf.Tensor:
    return tf.constant(basics.local_rank(), name=name)


def local_size_op(name: str | None = None) -> tf.Tensor:
    return tf.constant(basics.local_size(), name=name)


def size_op(process_set_id: int = 0, name: str | None = None) -> tf.Tensor:
    return tf.constant(len(current().members_of(process_set_id)), name=name)


def process_set_included_op(process_set_id: int = 0, name: str | None = None) -> tf.Tensor:
    """As in Horovod, -3 stands for an unknown set."""
    members = current().process_sets.get(process_set_id)
    return tf.constant(-3 if members is None else int(basics.rank() in members), name=name)
