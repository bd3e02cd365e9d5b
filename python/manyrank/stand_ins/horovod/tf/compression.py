"""Compression of TensorFlow's tensors."""

import tensorflow as tf


class Compression:
    class none:
        @staticmethod
        def compress(tensor: tf.Tensor) -> tuple[tf.Tensor, None]:
            return tensor, None

        @staticmethod
        def decompress(tensor: tf.Tensor, ctx: None) -> tf.Tensor:
            return tensor

    class fp16:
        @staticmethod
        def compress(tensor: tf.Tensor) -> tuple[tf.Tensor, tf.DType]:
            return tf.cast(tensor, tf.float16) if tensor.dtype.is_floating else tensor, tensor.dtype

        @staticmethod
        def decompress(tensor: tf.Tensor, ctx: tf.DType) -> tf.Tensor:
            return tf.cast(tensor, ctx)
