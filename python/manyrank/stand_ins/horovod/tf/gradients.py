"""The reduction of gradients, and DistributedGradientTape."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from manyrank.stand_ins.horovod.process_sets import ProcessSet, global_process_set
from manyrank.stand_ins.horovod.reductions import Average, check_groups, scales_of
from manyrank.stand_ins.horovod.tf.batches import Collectives
from manyrank.stand_ins.horovod.tf.collectives import reduce_all
from manyrank.stand_ins.horovod.tf.compression import Compression


@dataclass
class Reducer:
    title: str
    compression: Any
    sparse_as_dense: bool
    op: int
    scales: tuple[float, float]
    process_set: ProcessSet
    scale_local_gradients: bool
    # The variables whose gradients stay on their rank, by id().
    local: dict[int, Any] = field(default_factory=dict)
    is_paused: bool = False  # while it is given gradients that it has reduced already

    def reduce(
        self, gradients: Sequence[Any], sources: Sequence[Any], use_generic_names: bool = False
    ) -> list[Any]:
        size = len(self.process_set.ranks)
        if size == 1 or self.is_paused or not self.process_set.included():
            return list(gradients)
        is_local = [id(source) in self.local for source in sources]
        shared = [one for one, stays in zip(gradients, is_local, strict=True) if not stays]
        if self.sparse_as_dense:
            shared = [None if one is None else tf.convert_to_tensor(one) for one in shared]
        names = [f"gradient {index}" for index in range(len(shared))]
        name = "gradient" if use_generic_names else None
        collectives = Collectives(self.process_set, name, use_generic_names, eager_names=names)
        terms = {"op": self.op, "prescale": self.scales[0], "postscale": self.scales[1]}
        with tf.name_scope(f"{self.title}_Allreduce"):
            reduced = iter(reduce_all(collectives, shared, self.compression, **terms))
        return [
            self._scaled(one, size) if stays else next(reduced)
            for one, stays in zip(gradients, is_local, strict=True)
        ]

    def reduce_pairs(self, pairs: Iterable[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
        gradients, sources = zip(*pairs, strict=True)
        return list(zip(self.reduce(gradients, sources), sources, strict=True))

    def _scaled(self, gradient: Any, size: int) -> Any:
        if gradient is None or not self.scale_local_gradients:
            return gradient
        if isinstance(gradient, tf.IndexedSlices):
            return tf.IndexedSlices(gradient.values / size, gradient.indices, gradient.dense_shape)
        return gradient / size


class _DistributedTape:
    def __init__(self, tape: tf.GradientTape, reducer: Reducer) -> None:
        self._inner, self._reducer = tape, reducer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def __enter__(self) -> "_DistributedTape":
        self._inner.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._inner.__exit__(*error)

    def register_local_source(self, source: Any) -> None:
        self._reducer.local[id(source)] = source

    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
    ) -> Any:
        flat = tf.nest.flatten(sources)
        gradients = self._inner.gradient(target, flat, output_gradients)
        reduced = self._reducer.reduce(gradients, flat, use_generic_names)
        return tf.nest.pack_sequence_as(sources, reduced)

    def get_local_and_global_gradients(
        self, target: Any, sources: Sequence[Any], *args: Any, **options: Any
    ) -> tuple[list[Any], list[Any]]:
        pairs = list(zip(sources, self.gradient(target, sources, *args, **options), strict=True))
        local = [pair for pair in pairs if id(pair[0]) in self._reducer.local]
        return local, [pair for pair in pairs if id(pair[0]) not in self._reducer.local]


def DistributedGradientTape(
    gradtape: tf.GradientTape,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> _DistributedTape:
    check_groups(groups)
    title, scales = "DistributedGradientTape", scales_of(op, gradient_predivide_factor)
    return _DistributedTape(
        gradtape,
        Reducer(
            title, compression, sparse_as_dense, op, scales, process_set, scale_local_gradients
        ),
    )


def PartialDistributedGradientTape(
    gradtape: tf.GradientTape, *args: Any, local_layers: Any = None, **options: Any
) -> _DistributedTape:
    tape = DistributedGradientTape(gradtape, *args, **options)
    for layer in tf.nest.flatten(local_layers or []):
        for variable in layer.trainable_weights:
            tape.register_local_source(variable)
    return tape
