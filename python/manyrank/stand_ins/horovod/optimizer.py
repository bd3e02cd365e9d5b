"""DistributedOptimizer: each gradient is submitted when it is ready, under its name."""

import contextlib
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from manyrank.stand_ins.horovod import handles
from manyrank.stand_ins.horovod.basics import size
from manyrank.stand_ins.horovod.compression import Compression
from manyrank.stand_ins.horovod.errors import Missing
from manyrank.stand_ins.horovod.process_sets import ProcessSet, global_process_set
from manyrank.stand_ins.horovod.reductions import Adasum, Average, check_groups, scales_of


@dataclass
class Reducer:
    names: dict[Tensor, str]  # of the parameters that have gradients
    compression: Any
    op: int
    scales: tuple[float, float]
    passes_per_step: int
    sparse_as_dense: bool
    process_set: ProcessSet
    passes: Counter[Tensor] = field(default_factory=Counter)
    # Each has the function that waits for its reduced gradient.
    under_way: dict[Tensor, Callable[[], Tensor]] = field(default_factory=dict)

    def on_gradient(self, parameter: Tensor) -> None:
        if parameter in self.under_way:
            raise AssertionError(
                f"{self.names[parameter]} has had more than backward_passes_per_step gradients"
                " since the last step(). Raise that number to accumulate gradients locally."
            )
        self.passes[parameter] += 1
        if self.passes[parameter] == self.passes_per_step:
            self._submit(parameter)

    def finish(self) -> None:
        for parameter in self.names:
            if parameter not in self.under_way:
                self._submit(parameter)
        for parameter, wait in self.under_way.items():
            result = wait()
            if parameter.grad.is_sparse:
                parameter.grad = result if result.is_sparse else result.to_sparse()
            elif result is not parameter.grad:
                parameter.grad.copy_(result)
        self.reset()

    def reset(self) -> None:
        self.passes.clear()
        self.under_way.clear()

    def _submit(self, parameter: Tensor) -> None:
        if parameter.grad is None:  # other ranks may have one
            parameter.grad = torch.zeros_like(parameter)
        gradient, name = parameter.grad, self.names[parameter]
        if gradient.is_sparse and not self.sparse_as_dense:
            wait = handles.sparse_allreduce_async(gradient, name, self.op, self.process_set)
            self.under_way[parameter] = wait
            return
        small, context = self.compression.compress(
            gradient.to_dense() if gradient.is_sparse else gradient
        )
        handle = handles.allreduce_async_(
            small, None, name, self.op, *self.scales, self.process_set
        )
        self.under_way[parameter] = lambda: self.compression.decompress(
            handles.synchronize(handle), context
        )


class Distributed:
    """Comes before the user's optimizer among the bases of a new class."""

    _reducer: Reducer
    _parameter_names: dict[Tensor, str]  # Horovod's own name, which libraries read
    _is_synchronized = False
    _skips_synchronize = False

    @property
    def backward_passes_per_step(self) -> int:
        return self._reducer.passes_per_step

    def set_backward_passes_per_step(self, passes: int) -> None:
        self._reducer.passes_per_step = passes
        self._reducer.passes.clear()

    def synchronize(self) -> None:
        self._reducer.finish()
        self._is_synchronized = True

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        self._skips_synchronize = True
        try:
            yield
        finally:
            self._skips_synchronize = False

    def step(self, closure: Any = None) -> Any:
        if not self._skips_synchronize:
            if self._is_synchronized:
                text = (
                    "optimizer.step() called without optimizer.skip_synchronize() reduces the"
                    " gradients again, after optimizer.synchronize()"
                )
                warnings.warn(text, stacklevel=2)
            self.synchronize()
        self._is_synchronized = False
        return self.local_step(closure)

    # So that torch's hooks run round the inner step alone, and see reduced gradients.
    step.hooked = True  # type: ignore[attr-defined]

    def local_step(self, closure: Any = None) -> Any:
        return super().step(closure)  # type: ignore[misc]

    def zero_grad(self) -> None:
        if self._reducer.passes:
            raise AssertionError(
                "zero_grad() after backward() and before step() or synchronize() would race with"
                " the reduction of the gradients"
            )
        super().zero_grad()  # type: ignore[misc]

    def load_state_dict(self, state: Any) -> None:
        self._reducer.reset()
        self._is_synchronized = False
        super().load_state_dict(state)  # type: ignore[misc]


def DistributedOptimizer(
    optimizer: Any,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: Any = Compression.none,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Any = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """As in Horovod, the new optimizer has the old one's groups, but not its state."""
    if op == Adasum and size() > 1:
        raise Missing("Adasum")
    check_groups(groups)
    scales = scales_of(op, gradient_predivide_factor)
    if backward_passes_per_step < 1:
        raise ValueError("backward_passes_per_step must be at least 1")
    names, reduces = _names_of(optimizer, named_parameters), size() > 1 and process_set.included()
    reduced = {one: name for one, name in names.items() if reduces and one.requires_grad}
    kind = type(optimizer)
    wrapped = type(kind.__name__, (Distributed, kind), {})(optimizer.param_groups)
    wrapped._parameter_names, wrapped.process_set = names, process_set
    wrapped._reducer = Reducer(
        reduced, compression, op, scales, backward_passes_per_step, sparse_as_dense, process_set
    )
    for parameter in reduced:
        parameter.register_post_accumulate_grad_hook(wrapped._reducer.on_gradient)
    return wrapped


def _names_of(optimizer: Any, named: Iterable[tuple[str, Tensor]] | None) -> dict[Tensor, str]:
    parameters = [one for group in optimizer.param_groups for one in group["params"]]
    pairs = (
        [(f"noname.gradient.{i}", one) for i, one in enumerate(parameters)]
        if named is None
        else list(named)
    )
    if not all(isinstance(pair, tuple) for pair in pairs):
        raise ValueError("named_parameters must be pairs, as from model.named_parameters()")
    if repeated := [
        name for name, count in Counter(name for name, _ in pairs).items() if count > 1
    ]:
        raise ValueError(f"named_parameters repeats the name {repeated[0]!r}")
    names = {one: name for name, one in pairs}
    if unnamed := [one for one in parameters if one not in names]:
        raise ValueError(f"named_parameters lacks {len(unnamed)} of the optimizer's parameters")
    return {one: names[one] for one in parameters}
