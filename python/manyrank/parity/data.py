"""Notes the data that enter a model, or puts the ranks' data in their place."""

import contextlib
import dataclasses
import functools
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from manyrank.parity import generators
from manyrank.parity.arguments import map_arguments, tensors_in
from manyrank.parity.boundaries import Call
from manyrank.parity.tape import COMPILED, GENERATORS, MODULE, Datum, Iteration, Key, Log
from manyrank.parity.task import Substitute, Task
from manyrank.torch_compat.state import native
from manyrank.training import layouts
from manyrank.training.feeds import has_batch_statistics

IGNORED_LABEL = -100
MOST_ROWS = 4096
SCALING_OPS = ("mul", "div")
RANDOM_OPS = ("dropout", "attention", "gumbel", "rrelu")
JOINING_COLLECTIVES = ("gather", "all_to_all", "alltoall", "reduce_scatter")


@dataclasses.dataclass
class _Entry:
    """One call. It counts only if backward goes through it, which evaluation's calls do not."""

    number: int
    module: int
    data: list[tuple[Datum, Any]] = dataclasses.field(default_factory=list)
    has_batch_statistics: bool = False
    is_live: bool = False


class DataFlow:
    """Also counts the iterations of the training loop."""

    def __init__(self, task: Task, log: Log | None) -> None:
        self._task, self._log = task, log
        self.iteration = 0
        self.may_compile_statistics = False  # a compiled function hides the modules that it calls
        self._entries = 0
        self._occurrences: Counter[Key] = Counter()
        self._live: list[_Entry] = []
        self._spans_ranks = False
        self._reshaped: dict[int, tuple[Tensor, Tensor]] = {}

    @property
    def has_seen_backward(self) -> bool:
        return bool(self._live)

    def enter(self, call: Call, if_live: Callable[[], None]) -> Any:
        if _infers_shapes():
            return call.run()
        result = self._enter(call, if_live) if torch.is_grad_enabled() else call.run()
        if call.consumer in (MODULE, COMPILED):
            _note_if_frozen(tensors_in(result))
        return result

    def _enter(self, call: Call, if_live: Callable[[], None]) -> Any:
        if call.consumer == MODULE and not self._occurrences:
            self._reshaped.clear()
        entry = _Entry(self._entries, id(call.owner) if call.consumer == MODULE else 0)
        self._entries += 1
        takes_numbers = call.owner is not None or any(op in call.consumer for op in SCALING_OPS)
        visit = functools.partial(self._take, entry, call.consumer, takes_numbers)
        call.args, call.kwargs = map_arguments(visit, call.args, call.kwargs)
        if call.consumer == MODULE:
            entry.has_batch_statistics = any(map(has_batch_statistics, call.owner.modules()))
        elif call.consumer == COMPILED:
            entry.has_batch_statistics = self.may_compile_statistics
        self._spans_ranks |= _joins_ranks(call)
        with self._generators_of(entry, call):
            result = call.run()
        for output in tensors_in(result):
            if output.grad_fn is not None:
                output.grad_fn.register_prehook(functools.partial(self._revive, entry, if_live))
        return result

    def keep_shapes(self, call: Call) -> None:
        """A metric compares the model's outputs with the labels, so it needs the ranks' too."""
        if self._reshaped:
            call.args = tuple(self._reshaped.get(id(one), (one, one))[1] for one in call.args)

    def end_iteration(self) -> None:
        """Does nothing unless there has been a backward pass since the last time."""
        if not self._live:
            return
        iteration = Iteration(spans_ranks=self._spans_ranks)
        for entry in sorted(self._live, key=lambda entry: entry.number):
            iteration.has_batch_statistics |= entry.has_batch_statistics
            for datum, _ in entry.data:
                given = dataclasses.replace(datum, module=entry.module)
                iteration.data.setdefault(datum.key, []).append(given)
        if self._log:
            self._log.add("iteration", iteration)
        self.iteration += 1
        self._live, self._spans_ranks = [], False
        self._occurrences.clear()

    def _revive(self, entry: _Entry, if_live: Callable[[], None], _: Any) -> None:
        if entry.is_live:
            return
        entry.is_live = True
        entry.data = [(self._keep(datum, values), None) for datum, values in entry.data]
        self._live.append(entry)
        if_live()

    def _keep(self, datum: Datum, values: Any) -> Datum:
        if not (self._log and self._task.keeps_data) or values is None:
            return datum
        file = self._log.folder / f"{datum.digest:x}.pt"
        if not file.exists():
            torch.serialization.save(values, file)
        return dataclasses.replace(datum, file=str(file))

    def _next(self, key: Key) -> tuple[int, Substitute | None]:
        occurrence, share = self._occurrences[key], self._task.share
        self._occurrences[key] += 1
        return occurrence, (
            share and share.substitutes.get((self.iteration, key, occurrence))
        ) or None

    def _take(
        self, entry: _Entry, consumer: str, takes_numbers: bool, path: str, value: Any
    ) -> Any:
        if isinstance(value, Tensor) and _is_data(value, consumer):
            key = Key(consumer, path, str(value.dtype), value.dim())
        elif takes_numbers and not isinstance(value, Tensor):
            key = Key(consumer, path, "number")
        else:
            return value
        occurrence, substitute = self._next(key)
        if self._log:
            entry.data.append(_describe(key, occurrence, value))
        if not substitute:
            return value
        theirs = _load(substitute, value)
        if isinstance(value, Tensor) and theirs.shape != value.shape:
            self._reshaped[id(value)] = value, theirs
        return theirs

    @contextlib.contextmanager
    def _generators_of(self, entry: _Entry, call: Call) -> Any:
        is_op = call.owner is None and call.consumer != COMPILED
        if is_op and not any(op in call.consumer for op in RANDOM_OPS):
            yield
            return
        key = Key(call.consumer, GENERATORS)
        occurrence, substitute = self._next(key)
        if substitute:
            generators.restore(torch.serialization.load(substitute.files[0], weights_only=False))
        before, state = generators.fingerprint(), generators.state()
        yield
        if generators.fingerprint() != before:
            digest = hash((self.iteration, key, occurrence)) % 2**64
            entry.data.append((Datum(key, occurrence, digest=digest), state))


def _note_if_frozen(outputs: list[Tensor]) -> None:
    """Nothing is replayed into a teacher or a frozen encoder, so its outputs count as data."""
    if not any(output.requires_grad for output in outputs):
        for output in outputs:
            native().Origins.take_as_given(output)


def _is_data(tensor: Tensor, consumer: str) -> bool:
    """To replay an activation or a gradient that a script has detached would hide its bugs."""
    local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
    return bool(
        not tensor.requires_grad
        and not isinstance(tensor, nn.Parameter)
        and layouts.is_readable(local)
        and not local.is_complex()
        and (
            consumer in (MODULE, COMPILED)
            or not local.is_floating_point()
            or native().Origins.is_given(local)
        )
    )


def _describe(key: Key, occurrence: int, value: Any) -> tuple[Datum, Tensor | None]:
    if not isinstance(value, Tensor):
        return Datum(key, occurrence, number=value), None
    local = layouts.local_of(value)
    values, is_drawn = native().host_values(local), native().Origins.is_drawn(local)
    shape = tuple(values.shape)
    if not shape:
        return Datum(key, occurrence, number=values.item(), is_drawn=is_drawn), None
    [digest] = native().sample_digests(values[None])
    datum = Datum(
        key,
        occurrence,
        shape=shape,
        digest=hash((digest, shape)) % 2**64,
        unordered_digest=native().unordered_digest(values),
        rows=tuple(native().sample_digests(values)) if shape[0] <= MOST_ROWS else (),
        counts=_counts(values),
        is_drawn=is_drawn,
    )
    return datum, values


def _counts(values: Tensor) -> dict[str, int]:
    """What a script may divide its loss by, the most telling first."""
    counts = {}
    if not values.is_floating_point():
        counts["labels"] = int((values != IGNORED_LABEL).sum())
        counts["shifted labels"] = int((values[..., 1:] != IGNORED_LABEL).sum())
    if not values.is_floating_point() or bool(((values == 0) | (values == 1)).all()):
        counts["nonzero"] = int(values.count_nonzero())
    return counts | {"rows": len(values), "elements": values.numel()}


def _load(substitute: Substitute, own: Any) -> Any:
    if not isinstance(own, Tensor):
        return substitute.number
    if substitute.number is None:
        parts = [torch.serialization.load(file) for file in substitute.files]
        values = torch.cat(parts, substitute.dim)
    else:
        values = torch.tensor(substitute.number, dtype=torch.float64, device="cpu")
    # A mean of counts need not be whole.
    is_fraction = not own.is_floating_point() and (substitute.number or 0) % 1 != 0
    values = values.to(own.device, torch.float32 if is_fraction else own.dtype)
    if isinstance(own, DTensor):
        return DTensor.from_local(values, own.device_mesh, own.placements, run_check=False)
    return values


def _joins_ranks(call: Call) -> bool:
    """Whether the call may bring in activations of other ranks' samples."""
    if call.consumer == MODULE:
        return any(isinstance(one, nn.SyncBatchNorm) for one in call.owner.modules())
    if call.owner is not None and call.owner.__module__.startswith("torch.distributed.nn"):
        return True
    return any(word in call.consumer.lower() for word in JOINING_COLLECTIVES) and (
        call.consumer != "gather"
    )


def _infers_shapes() -> bool:
    """A pipeline stage runs forward and backward once more, on made-up data."""
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if frame.f_code.co_name.endswith("_inference") and "pipelining" in frame.f_code.co_filename:
            return True
    return False
