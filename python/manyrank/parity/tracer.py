"""Sketches one iteration of a rank, module by module, so that the host can say where runs part."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from manyrank.parity.arguments import tensors_in
from manyrank.parity.boundaries import Call
from manyrank.parity.catalog import Catalog
from manyrank.parity.sketches import Act, Seen, Side, Site, Sketch
from manyrank.parity.tape import Log
from manyrank.parity.task import Trace
from manyrank.parity.tensors import gradient_of
from manyrank.torch_compat.registry import Patches
from manyrank.torch_compat.state import native
from manyrank.training import layouts
from manyrank.training.names import Models

# What float32's sums lose is far more than its epsilon.
LEAST_ROUNDING = 1e-5
COLLECTIVES = (
    *("all_gather", "all_gather_into_tensor", "all_reduce", "all_to_all", "all_to_all_single"),
    *("broadcast", "reduce_scatter", "reduce_scatter_tensor"),
)
NEWER_COLLECTIVES = ("all_gather_single", "reduce_scatter_single")
WRITES = re.compile(r"(?!__).*_|__i(add|sub|mul|truediv)__|__set__|.*(reduce|gather|broadcast).*")

PATCHES = Patches("parity looks for the place where two runs part")
PATCHES.call("torch.compiler.set_stance", "force_eager", reason="compiled code hides its modules")


class Tracer:
    def __init__(self, trace: Trace, rank: int, catalog: Catalog) -> None:
        self.iteration = trace.iteration
        self._log, self._catalog = Log(trace.folder, rank), catalog
        names = trace.names.get(rank, {})
        self._parameter = next(
            (own for own, whole in names.items() if whole == trace.parameter), trace.parameter
        )
        self._renamed = _renamed_prefixes(names)
        self._models: Models | None = None
        self._pending: list[Seen] | None = None  # of the call that the script is in
        self._rounding = LEAST_ROUNDING
        self._stage: str = "before"

    def install(self) -> None:
        PATCHES.apply(self)
        nn.modules.module.register_module_forward_pre_hook(self._before_module)
        nn.modules.module.register_module_forward_hook(self._after_module)

    @contextlib.contextmanager
    def forward(self, call: Call) -> Iterator[Callable[[], None]]:
        """Yields what to call if backward goes through the call."""
        if call.owner is None or not torch.is_grad_enabled():
            self.note_op(call)
            yield lambda: None
            return
        self._stage = "forward"
        pending = self._pending = []
        try:
            yield functools.partial(self._log.add, "forward", pending)
        finally:
            self._pending = None

    def note_backward(self) -> None:
        self._stage = "backward"
        self._log.add("act", Act("backward", "backward", _site()))

    def note_op(self, call: Call) -> None:
        if self._stage != "backward" or not WRITES.fullmatch(call.consumer):
            return
        targets = tensors_in(call.args[:1])
        for tensor in self._catalog.named(self._parameter):
            gradient = gradient_of(tensor)
            is_set = call.consumer == "__set__" and targets and targets[0] is tensor
            if is_set or (gradient is not None and any(_overlap(one, gradient) for one in targets)):
                name = "an assignment" if is_set else call.consumer.strip("_")
                self._log.add("act", Act("write", name, _site()))

    def end(self) -> None:
        self._stage = "after"

    def _note_collective(self, name: str, collective: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(collective)
        def noted(*args: Any, **kwargs: Any) -> Any:
            given = [one for one in tensors_in((args, kwargs)) if one.numel() > 1]
            in_graph = any(one.grad_fn is not None for one in given)
            gathers = name.startswith("all_gather") and any(
                one.is_floating_point() for one in given
            )
            is_forward = self._stage == "forward" and torch._C._current_graph_task_id() == -1
            if is_forward and torch.is_grad_enabled() and (in_graph or gathers):
                self._log.add("act", Act("cut", name, _site()))
            return collective(*args, **kwargs)

        return noted

    def _before_module(self, module: nn.Module, args: Any) -> None:
        if self._pending is not None and (tensor := _first_activation(args)) is not None:
            self._pending.append(self._see(module, "input", _site(), tensor))

    def _after_module(self, module: nn.Module, args: Any, result: Any) -> None:
        is_recomputed = self._stage == "backward" and torch.is_grad_enabled()
        if self._pending is None and not is_recomputed:
            return
        if (tensor := _first_activation(result)) is None:
            return
        if self._pending is not None:
            self._pending.append(self._see(module, "output", _site(), tensor))
        if tensor.grad_fn is not None:
            tensor.register_hook(functools.partial(self._see_gradient, module, _site()))

    def _see_gradient(self, module: nn.Module, site: Site, gradient: Tensor | None) -> None:
        if gradient is not None and _first_activation(gradient) is not None:
            self._log.add("gradient", self._see(module, "gradient", site, gradient))

    def _see(self, module: nn.Module, side: Side, site: Site, tensor: Tensor) -> Seen:
        self._models = self._models or Models()
        prefix = self._models.prefix_of(module)
        own = max((one for one in self._renamed if prefix.startswith(one)), key=len, default="")
        name = (self._renamed.get(own, "") + prefix.removeprefix(own)).rstrip(".")
        self._rounding = max(self._rounding, torch.finfo(tensor.dtype).eps)
        with torch._C.DisableTorchFunction(), torch.autocast("cpu", enabled=False):
            values = native().host_values(layouts.local_of(tensor)).double().nan_to_num(0, 0, 0)
            total, magnitudes, squares = (
                one.sum().item() for one in (values, values.abs(), values.square())
            )
            sketch = Sketch(values.numel(), total, magnitudes, squares, self._rounding)
        return Seen(name, type(module).__name__, side, site, sketch, values.numel() == 1)


for _name in (*COLLECTIVES, *(one for one in NEWER_COLLECTIVES if hasattr(torch.distributed, one))):
    PATCHES.derive(
        f"torch.distributed.{_name}",
        lambda tracer, collective, name=_name: tracer._note_collective(name, collective),
    )


def _site() -> Site:
    file, line = native().caller_site()
    return Site(os.path.realpath(file) if file else file, line)


def _first_activation(value: Any) -> Tensor | None:
    tensor = next((one for one in tensors_in(value) if one.is_floating_point()), None)
    if isinstance(tensor, DTensor) and any(one.is_partial() for one in tensor.placements):
        return None
    is_readable = tensor is not None and layouts.is_readable(layouts.local_of(tensor))
    return tensor if is_readable else None


def _overlap(one: Tensor, other: Tensor) -> bool:
    one, other = layouts.local_of(one), layouts.local_of(other)
    if not (layouts.is_readable(one) and layouts.is_readable(other)):
        return False
    return bool(
        one.data_ptr() < other.data_ptr() + other.nbytes
        and other.data_ptr() < one.data_ptr() + one.nbytes
    )


def _renamed_prefixes(names: Any) -> dict[str, str]:
    """From the names of parameters to those of the modules above them."""
    prefixes = {}
    for own, whole in names.items():
        ours, theirs = own.split(".")[:-1], whole.split(".")[:-1]
        while ours and ours != theirs:
            prefixes[".".join([*ours, ""])] = ".".join([*theirs, ""])
            if not theirs or ours[-1] != theirs[-1]:
                break
            ours, theirs = ours[:-1], theirs[:-1]
    return prefixes
