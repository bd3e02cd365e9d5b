"""Lives in each rank of `manyrank parity`, and tells its parts what the script does."""

import os
import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from manyrank import parity
from manyrank.gpu.real_nccl import COMM_VARIABLE
from manyrank.parity import dropout
from manyrank.parity.arguments import tensors_in
from manyrank.parity.averaging import Averaging
from manyrank.parity.boundaries import Boundaries, Call
from manyrank.parity.catalog import Catalog
from manyrank.parity.catalog import Tracked as Tracked
from manyrank.parity.data import DataFlow
from manyrank.parity.files import FileWatch
from manyrank.parity.settings import replace_settings, settings_in
from manyrank.parity.tape import COMPILED, MODULE, Log
from manyrank.parity.task import Task
from manyrank.parity.tensors import Tensors
from manyrank.parity.tracer import Tracer
from manyrank.torch_compat import files
from manyrank.torch_compat.state import native
from manyrank.training import layouts, optimizers
from manyrank.training.feeds import has_batch_statistics
from manyrank.training.names import Member, Models

SECONDS_BETWEEN_PROGRESS = 10.0
OVERFLOW_CHECK = "_amp_foreach_non_finite_check_and_unscale_"
# Scripts also slice and copy parameters while they build a model, which does not start it.
COMPUTING_OPS = frozenset(
    """add sub subtract __rsub__ mul multiply div __rdiv__ addcmul mm bmm addmm addbmm baddbmm mv
    addmv dot matmul __rmatmul__ multi_dot linalg_multi_dot linalg_matmul tensordot einsum linear
    bilinear _grouped_mm grouped_mm _scaled_mm scaled_mm embedding embedding_bag convolution conv1d
    conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d norm linalg_norm
    linalg_vector_norm normalize _weight_norm layer_norm rms_norm batch_norm group_norm
    instance_norm multi_head_attention_forward""".split()
)


class Observer:
    """`progress` is a file descriptor for lines of progress, or None."""

    def __init__(
        self,
        recorder: Any,
        most_steps: int | None,
        progress: int | None,
        task: Task | None = None,
        rank: int = 0,
    ) -> None:
        self._recorder, self._most_steps, self._progress = recorder, most_steps, progress
        self._task, self._rank = task or Task(), rank
        self._log = Log(self._task.tape, rank) if self._task.tape else None
        self._catalog = Catalog()
        self._tensors = Tensors(self._catalog, recorder, self._log)
        self._data = DataFlow(self._task, self._log)
        self._boundaries = Boundaries(self)
        self._origins = native().Origins()
        self._tracer = self._task.trace and Tracer(self._task.trace, rank, self._catalog)
        # For each leaf that was not found, the numbers of tensors that the optimizers had by then.
        self._sought: dict[Tensor, list[tuple[int, int]]] = WeakIdKeyDictionary()
        self._overflows: set[int] = set()
        self._own_settings: list[tuple[dict[str, Any], str, Any]] = []
        self._has_started_all = False
        self._record_unseen = self._unseen(self._record)
        self._follow_overflow_unseen = self._unseen(self._follow_overflow)
        self._start_leaf_unseen = self._unseen(self._start_leaf)
        self._last_progress = time.monotonic()

    def install(self) -> None:
        parity.active, task = self, self._task
        if self._log:
            files.listen(FileWatch(self._log, task.ranks_files).note)
        if not task.has_dropout:
            dropout.PATCHES.apply()
        if task.sums:
            Averaging(task, self._rank, lambda: self._data.iteration).install()
        if self._tracer:
            self._tracer.install()
        optimizers.watch_updates(self._unseen(self._before_step), self._unseen(self._after_step))
        self._boundaries.install()

    def finish(self) -> None:
        """Call when the script has ended well."""
        self._boundaries.remove()
        if not self._data.iteration:
            self._data.end_iteration()  # so that a rank that never steps still shows its data
        self._record_exit(is_early=False)
        if self._log:
            self._log.add("has_ended")

    def end_at_spawn(self) -> NoReturn:
        if self._log:
            self._log.add("spawns")
        _end_rank()

    def record(
        self,
        name: str,
        tensor: Any,
        dim: int | None,
        length: int | None,
        reduce: str | None,
        group: Any,
    ) -> None:
        self._record_unseen(name, tensor, dim, length, reduce, group)

    def on_pause(self, is_paused: bool) -> None:
        self._origins.pause(is_paused)

    def on_entry(self, call: Call) -> Any:
        self._start_models(call)
        if self._tracer and self._data.iteration == self._tracer.iteration:
            with self._tracer.forward(call) as keep:
                return self._data.enter(call, keep)
        return self._data.enter(call, lambda: None)

    def on_backward(self, call: Call) -> Any:
        if self._task.may_end_in_backward:
            self._end_if_beyond_ranks()
        if self._tracer and self._data.iteration == self._tracer.iteration:
            self._tracer.note_backward()
        return call.run()

    def on_other_op(self, call: Call) -> Any:
        if self._tracer:
            self._tracer.note_op(call)
        self._data.keep_shapes(call)
        result = call.run()
        if call.consumer == OVERFLOW_CHECK:
            self._follow_overflow_unseen(call.args[1])
        return result

    def _unseen(self, function: Callable[..., None]) -> Callable[..., None]:
        """Neither torch.compile nor parity itself may take our own ops for the script's."""

        def call(*args: Any) -> None:
            with self._boundaries.paused():
                function(*args)

        return torch.compiler.disable(call)  # type: ignore[no-any-return]

    def _record(self, name: str, tensor: Any, *split: Any) -> None:
        if isinstance(tensor, int | float):
            tensor = torch.tensor(tensor, dtype=torch.float32, device="cpu")
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"manyrank.record takes a tensor, but {name} is {type(tensor).__name__}"
            )
        if torch._C._current_graph_task_id() != -1 and torch.is_grad_enabled():
            return  # a recomputation of what forward has recorded
        dim, _, reduce, _ = split
        is_split = dim is not None or reduce is not None
        layout = layouts.declared_layout(tensor, *split) if is_split else None
        self._tensors.iteration = self._data.iteration
        self._tensors.record(Member(name, layout), tensor)

    def _start_models(self, call: Call) -> None:
        tensors = self._tensors
        if call.consumer == MODULE:
            return tensors.start_module(call.owner)
        if call.consumer == COMPILED and torch.is_grad_enabled() and not self._has_started_all:
            self._has_started_all = True
            for root in Models().roots:
                if any(one.is_cuda and one.requires_grad for one in root.parameters()):
                    tensors.start_module(root)
                    self._data.may_compile_statistics |= any(
                        map(has_batch_statistics, root.modules())
                    )
        if call.owner is None and call.consumer.partition(".")[0] not in COMPUTING_OPS:
            return None
        for given in tensors_in((call.args, call.kwargs)):
            leaf = given if given._base is None or given.is_leaf else given._base
            if leaf.is_leaf and leaf.requires_grad and leaf not in self._catalog:
                self._seek(leaf)
        return None

    def _seek(self, leaf: Tensor) -> None:
        """An input may need a gradient too. It is sought again only if an optimizer has grown."""
        sizes = [
            (id(optimizer), len(group["params"]))
            for optimizer in optimizers.alive()
            for group in optimizer.param_groups
        ]
        if sizes and self._sought.get(leaf) != sizes:
            self._start_leaf_unseen(leaf)
            self._sought[leaf] = sizes

    def _start_leaf(self, leaf: Tensor) -> None:
        if isinstance(leaf, torch.nn.Parameter) and leaf not in self._sought:
            self._tensors.start([leaf], Models())
        for optimizer in optimizers.alive():
            held = (one for group in optimizer.param_groups for one in group["params"])
            if leaf not in self._catalog and any(one is leaf for one in held):
                self._tensors.start_plain(optimizer, leaf)

    def _end_iteration(self) -> int:
        """Returns the iteration whose gradients the script now has."""
        if self._data.has_seen_backward:
            self._end_if_beyond_ranks()
            self._data.end_iteration()
        return max(self._data.iteration - 1, 0)

    def _end_if_beyond_ranks(self) -> None:
        if 0 < self._task.iterations <= self._data.iteration:
            if self._log:
                self._log.add("was_stopped")
            self._record_exit(is_early=True)
            _end_rank()

    def _record_exit(self, is_early: bool) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self._tensors.finish(is_early=is_early)

    def _follow_overflow(self, found: Tensor) -> None:
        """A reference skips the steps that the ranks' loss scaler has skipped, and no others."""
        iteration = self._end_iteration()
        if native().host_values(found := layouts.local_of(found)).any():
            self._overflows.add(iteration)
            if self._log and self._data.iteration:
                self._log.add("overflow")
        if self._task.overflows is not None:
            native().overwrite(found, torch.tensor(iteration in self._task.overflows, device="cpu"))

    def _before_step(self, optimizer: Any, tensors: list[Tensor]) -> None:
        # Horovod makes a step before the first forward pass, to create the optimizer's state.
        is_early = not (self._data.iteration or self._data.has_seen_backward)
        if is_early and any(tensor not in self._catalog for tensor in tensors):
            self._tensors.start(tensors, Models())
        self._catalog.add_optimized(optimizer, tensors, confirms=not self._recorder.has_adopted())
        steps = {self._catalog[tensor].steps for tensor in tensors}
        if self._most_steps in steps:
            _end_rank()
        iteration = self._tensors.iteration = self._end_iteration()
        if self._tracer and self._data.iteration > self._tracer.iteration:
            self._tracer.end()
        if self._log and not any(steps):
            self._log.add("has_stepped")
        self._follow_settings(optimizer, iteration)
        self._tensors.write_before(tensors)
        for tensor in tensors:
            self._tensors.write_gradient(
                tensor, is_void=iteration in self._overflows, may_be_local=_is_custom(optimizer)
            )

    def _follow_settings(self, optimizer: Any, iteration: int) -> None:
        groups = [group for group in optimizer.param_groups if group["params"]]
        if self._log and self._data.iteration:
            self._log.add("settings", settings_in(groups))
        self._own_settings = replace_settings(groups, self._task.settings.get(iteration, {}))

    def _after_step(self, optimizer: Any, tensors: list[Tensor]) -> None:
        for group, name, own in self._own_settings:
            group[name] = own
        for tensor in tensors:
            state = optimizer.state.get(tensor)
            self._tensors.write_after(tensor, state if isinstance(state, dict) else {})
        # With one share of the data, they are not what the ranks compute together.
        if self._task.share is None:
            self._tensors.write_buffers()
        self._recorder.end_round()
        if self._recorder.has_enough():
            _end_rank()
        if (
            self._progress is not None
            and time.monotonic() - self._last_progress > SECONDS_BETWEEN_PROGRESS
        ):
            self._last_progress = time.monotonic()
            os.write(self._progress, f"manyrank:   step {self._data.iteration}\n".encode())


def _is_custom(optimizer: Any) -> bool:
    return not type(optimizer).__module__.startswith(("torch.optim.", "manyrank."))


def _end_rank() -> NoReturn:
    if os.environ.get(COMM_VARIABLE) == "nccl":
        torch.cuda.synchronize()  # the peers need this rank's queued calls
    sys.stdout.flush()
    os._exit(0)
