"""The collectives on lists of tensors, with their gradients, which are those of Horovod."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from manyrank.stand_ins.horovod.basics import rank
from manyrank.stand_ins.horovod.process_sets import ProcessSet
from manyrank.stand_ins.horovod.reductions import Average, Sum
from manyrank.stand_ins.horovod.requests import Kind
from manyrank.stand_ins.horovod.tf import calls
from manyrank.stand_ins.horovod.tf.compression import Compression

Tensors = list[tf.Tensor]


@dataclass(frozen=True)
class Collectives:
    """The arguments that all of Horovod's collectives have."""

    process_set: ProcessSet
    name: str | None = None
    ignore_name_scope: bool = False
    is_grouped: bool = False
    # If set, each tensor is a call of its own, and this has its name outside a graph.
    eager_names: Sequence[str] | None = None

    def allreduce(
        self, tensors: Sequence[Any], compression: Any = Compression.none, **terms: Any
    ) -> Tensors:
        def backward(gradients: Tensors) -> Tensors:
            return self._unnamed().allreduce(gradients, **terms)

        return self._run("allreduce", tensors, backward, terms, compression)

    def allgather(self, tensors: Sequence[Any]) -> Tensors:
        def backward(gradients: Tensors) -> Tensors:
            means = self._unnamed().allreduce(gradients, op=Average)
            rows = self._unnamed().allgather([tf.shape(tensor)[:1] for tensor in tensors])
            size, own = self.process_set.size(), self.process_set.rank()
            pairs = zip(means, rows, strict=True)
            return [tf.split(mean, counts, num=size)[own] for mean, counts in pairs]

        return self._run("allgather", tensors, backward, {})

    def broadcast(self, tensors: Sequence[Any], root: int) -> Tensors:
        def backward(gradients: Tensors) -> Tensors:
            means = self._unnamed().allreduce(gradients, op=Average)
            return [mean * int(rank() == root) for mean in means]

        return self._run("broadcast", tensors, backward, {"root": root})

    def reducescatter(self, tensors: Sequence[Any], compression: Any, **terms: Any) -> Tensors:
        def backward(gradients: Tensors) -> Tensors:
            factor = terms["prescale"] * terms["postscale"]
            factor *= self.process_set.size() if terms["op"] == Sum else 1
            return self._unnamed().allgather([gradient * factor for gradient in gradients])

        return self._run("reducescatter", tensors, backward, terms, compression)

    def alltoall(self, tensor: Any, splits: Any) -> tuple[tf.Tensor, tf.Tensor]:
        def backward(gradients: Tensors) -> Tensors:
            return [self._unnamed().alltoall(gradients[0], received)[0]]

        batch = self._batch("alltoall", [tensor], {})
        with calls.scope_of(batch.names):
            sent = tf.convert_to_tensor(tensor)
            splits = tf.zeros([0], tf.int32) if splits is None else tf.convert_to_tensor(splits)
            moved, received = batch.run([sent], splits)
            return _with_gradient([sent], [moved], backward)[0], received

    def _run(
        self,
        kind: Kind,
        given: Sequence[Any],
        backward: Callable[[Tensors], Tensors],
        terms: dict[str, Any],
        compression: Any = Compression.none,
    ) -> Tensors:
        if not given:
            return []
        batch = self._batch(kind, given, terms)
        with calls.scope_of(batch.names):
            pairs = [compression.compress(tf.convert_to_tensor(tensor)) for tensor in given]
            small, contexts = zip(*pairs, strict=True)
            results = _with_gradient(small, batch.run(small), backward)
            return list(map(compression.decompress, results, contexts))

    def _batch(self, kind: Kind, tensors: Sequence[Any], terms: dict[str, Any]) -> calls.Batch:
        return calls.Batch(kind, self._names(kind, tensors), self.process_set.process_set_id, terms)

    def _names(self, kind: Kind, tensors: Sequence[Any]) -> Sequence[str]:
        """A call has the name of its op. Eager ops have none, whatever the program passes."""

        def in_graph(*named: Any) -> str:
            default = "_".join([f"Horovod{kind.title()}", *map(calls.name_of, named)])
            return calls.unique_name(self.name or default, self.ignore_name_scope)

        if self.eager_names is not None:
            return self.eager_names if tf.executing_eagerly() else list(map(in_graph, tensors))
        if not self.is_grouped:
            return ["" if tf.executing_eagerly() else in_graph(tensors[0])]
        group = "" if tf.executing_eagerly() else in_graph(tensors[0], tensors[-1]) + "_"
        return [f"{group}{index + 1}of{len(tensors)}" for index in range(len(tensors))]

    def _unnamed(self) -> "Collectives":
        return replace(self, name=None)


def _with_gradient(
    inputs: Sequence[tf.Tensor], outputs: Tensors, backward: Callable[[Tensors], Tensors]
) -> Tensors:
    if not all(output.dtype.is_floating for output in outputs):
        return outputs

    def gradients(*upstream: Any) -> list[tf.Tensor | None]:
        return [*backward(list(map(tf.convert_to_tensor, upstream))), *[None] * len(outputs)]

    def attach(*tensors: tf.Tensor) -> Any:
        return [tf.identity(output) for output in tensors[len(inputs) :]], gradients

    return list(tf.custom_gradient(attach)(*inputs, *outputs))
