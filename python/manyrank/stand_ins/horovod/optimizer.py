"""DistributedOptimizer: each gradient is submitted when it is ready, under its name."""

import contextlib
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from manyrank.stand_ins.horovod import collectives
from manyrank.stand_ins.horovod.basics import Compression, Missing, global_process_set, size
from manyrank.stand_ins.horovod.requests import Adasum, Average


@dataclass
class Reducer:
    names: dict[Tensor, str]  # of the parameters that have gradients
    compression: Any
    op: int
    predivide: float
    passes_per_step: int
    passes: Counter[Tensor] = field(default_factory=Counter)
    under_way: dict[Tensor, tuple[int, Any]] = field(default_factory=dict)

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
        for parameter, (handle, context) in self.under_way.items():
            result = self.compression.decompress(collectives.synchronize(handle), context)
            if result is not parameter.grad:
                parameter.grad.copy_(result)
        self.reset()

    def reset(self) -> None:
        self.passes.clear()
        self.under_way.clear()

    def _submit(self, parameter: Tensor) -> None:
        if parameter.grad is None:  # other ranks may have one
            parameter.grad = torch.zeros_like(parameter)
        small, context = self.compression.compress(parameter.grad)
        name, scales = self.names[parameter], (1 / self.predivide, self.predivide)
        handle = collectives.allreduce_async_(small, None, name, self.op, *scales)
        self.under_way[parameter] = handle, context


class Distributed:
    """Comes before the user's optimizer among the bases of a new class."""

    _reducer: Reducer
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
                text = "step() reduces the gradients again: call it within skip_synchronize()"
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
    process_set: Any = global_process_set,
) -> Any:
    """As in Horovod, the new optimizer has the old one's groups, but not its state."""
    if op == Adasum and size() > 1:
        raise Missing("Adasum")
    if num_groups or groups or process_set is not global_process_set:
        raise Missing("groups of gradients" if num_groups or groups else "process sets")
    if gradient_predivide_factor != 1 and op != Average:
        raise ValueError("gradient_predivide_factor goes only with op=Average")
    if backward_passes_per_step < 1:
        raise ValueError("backward_passes_per_step must be at least 1")
    names = _names_of(optimizer, named_parameters) if size() > 1 else {}
    kind = type(optimizer)
    wrapped = type(kind.__name__, (Distributed, kind), {})(optimizer.param_groups)
    wrapped._reducer = Reducer(
        names, compression, op, gradient_predivide_factor, backward_passes_per_step
    )
    for parameter in names:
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
    return {one: names[one] for one in parameters if one.requires_grad}
