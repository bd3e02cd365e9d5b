"""Compression of TensorFlow's tensors."""

import tensorflow as tf

from manyrank.stand_ins.horovod.compression import NoneCompressor


class Compression:
    none = NoneCompressor

    class fp16:
        @staticmethod
        def compress(tensor: tf.Tensor) -> tuple[tf.Tensor, tf.DType]:
            return tf.cast(tensor, tf.float16) if tensor.dtype.is_floating else tensor, tensor.dtype

        @staticmethod
        def decompress(tensor: tf.Tensor, ctx: tf.DType) -> tf.Tensor:
            return tf.cast(tensor, ctx)
