"""DistributedOptimizer, for the optimizers of Keras 2 and 3, and of TensorFlow 1."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from manyrank.stand_ins.horovod.errors import Missing
from manyrank.stand_ins.horovod.process_sets import ProcessSet, global_process_set
from manyrank.stand_ins.horovod.reductions import Average, Sum, check_groups, scales_of
from manyrank.stand_ins.horovod.tf.compression import Compression
from manyrank.stand_ins.horovod.tf.gradients import Reducer
from manyrank.stand_ins.horovod.tf.legacy import LegacyOptimizer
from manyrank.stand_ins.horovod.tf.sessions import refuse_keras
from manyrank.torch_compat.state import native

# An attribute of a distributed Keras optimizer.
REDUCER = "_manyrank_horovod_reducer"


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """As in Horovod, the new optimizer has the old one's settings, but not its state."""
    if backward_passes_per_step != 1:
        raise Missing("backward_passes_per_step for TensorFlow's optimizers")
    is_legacy = isinstance(optimizer, tf.compat.v1.train.Optimizer)
    if not is_legacy and op not in (Average, Sum):
        raise ValueError("the op of a Keras optimizer must be Average or Sum")
    check_groups(groups)
    title = name or f"Distributed{type(optimizer).__name__}"
    scales = scales_of(op, gradient_predivide_factor)
    reducer = Reducer(
        title, compression, sparse_as_dense, op, scales, process_set, scale_local_gradients
    )
    if is_legacy:
        return LegacyOptimizer(optimizer, reducer)
    return distributed_class(type(optimizer), reducer).from_config(optimizer.get_config())


def distributed_class(base: Any, reducer: Reducer) -> Any:
    """It has its base's name and module, so that a saved model loads without Horovod."""
    refuse_keras("optimizers")

    def apply(self: Any, grads: Any, trainable_variables: Any = None) -> Any:
        reduced = _reduce_for(self, reducer, grads, trainable_variables)
        return base.apply(self, reduced, trainable_variables)

    def get_gradients(self: Any, loss: Any, params: Any) -> list[Any]:
        refuse_keras("optimizers")
        return reducer.reduce(base.get_gradients(self, loss, params), tf.nest.flatten(params))

    def compute_gradients(self: Any, loss: Any, var_list: Any, tape: Any = None) -> Any:
        return self._compute_gradients(loss, var_list, tape=tape)

    def reducing(compute: Callable[..., Any]) -> Callable[..., Any]:
        def compute_and_reduce(*args: Any, **options: Any) -> list[Any]:
            return reducer.reduce_pairs(compute(*args, **options))

        return compute_and_reduce

    def register_local_var(self: Any, var: Any) -> None:
        reducer.local[id(var)] = var

    members: dict[str, Any] = {
        "register_local_var": register_local_var,
        "process_set": reducer.process_set,
        "scale_local_gradients": reducer.scale_local_gradients,
        "_HAS_AGGREGATE_GRAD": True,
        REDUCER: reducer,
    }
    # Horovod reduces where Keras 2 computes the gradients. A Keras 3 optimizer only applies them.
    computes = [name for name in ("_compute_gradients", "compute_gradients") if hasattr(base, name)]
    if computes:
        members["compute_gradients"] = compute_gradients
        members[computes[0]] = reducing(getattr(base, computes[0]))
    else:
        members["apply"] = apply
    if hasattr(base, "get_gradients"):
        members["get_gradients"] = get_gradients
    return type(base.__name__, (base,), members | {"__module__": base.__module__})


def _reduce_for(optimizer: Any, reducer: Reducer, grads: Any, variables: Any) -> list[Any]:
    sources = optimizer._trainable_variables if variables is None else variables
    return reducer.reduce(list(grads), list(sources))


def reduce_before_loss_scaling(module: Any) -> None:
    """Keras 3 skips the inner optimizer if a gradient is not finite. All ranks must do so alike."""
    apply = module.LossScaleOptimizer.apply

    def reduce_and_apply(self: Any, grads: Any, trainable_variables: Any = None) -> Any:
        reducer = getattr(self.inner_optimizer, REDUCER, None)
        if reducer is None:
            return apply(self, grads, trainable_variables)
        reduced = _reduce_for(self, reducer, grads, trainable_variables)
        reducer.is_paused = True
        try:
            return apply(self, reduced, trainable_variables)
        finally:
            reducer.is_paused = False

    module.LossScaleOptimizer.apply = reduce_and_apply


class _Variables(list[Any]):
    def __call__(self) -> list[Any]:
        native().notice(
            "optimizer.variables() needs Keras 2, as Horovod 0.28.1 does. This is Keras 3, where"
            " only the stand-in for Horovod makes that call work."
        )
        return self


def allow_calling_variables(module: Any) -> None:
    """Scripts for Horovod were written for Keras 2, and call what Keras 3 has made a property."""
    read = module.BaseOptimizer.variables.fget
    module.BaseOptimizer.variables = property(lambda self: _Variables(read(self)))
