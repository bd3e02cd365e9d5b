"""`--steps`: ends a dry run's rank after some optimizer steps, long before its script would."""

import atexit
import os
import sys
import weakref
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import Optimizer

from manyrank.torch_compat import memory_roles
from manyrank.torch_compat.state import native
from manyrank.training import hooks, optimizers
from manyrank.variable_names import STEPS_VARIABLE


@dataclass
class _Count:
    steps: int = 0
    last_pass: tuple[int, int] | None = None


class StepLimit:
    """Counts each optimizer's steps. Its updates between two passes are one step, as in ZeRO."""

    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._counts: weakref.WeakKeyDictionary[Optimizer, _Count] = weakref.WeakKeyDictionary()
        # A script may make a new optimizer for the same weights.
        self._by_weights: dict[tuple[int, ...], _Count] = {}

    @hooks.never_compiled
    def before_update(self, optimizer: Optimizer, tensors: list[Tensor]) -> None:
        count = self._by_weights.setdefault(tuple(map(id, tensors)), _Count())
        self._counts[optimizer] = count
        if count.last_pass != _current_pass():
            if count.steps == self._steps:
                self._stop()
            count.steps += 1

    @hooks.never_compiled
    def after_update(self, optimizer: Optimizer, tensors: list[Tensor]) -> None:
        self._counts[optimizer].last_pass = _current_pass()

    def note_end(self) -> None:
        if not self._by_weights and native().has_joined():
            native().notice("dry run: --steps saw no optimizer step. It cannot see a compiled one")

    def _stop(self) -> None:
        """The program's exit handlers might save a checkpoint, so they do not run."""
        memory_roles.note_end()
        torch.cuda.synchronize()
        native().notice(
            f"dry run: --steps stopped the ranks before optimizer step {self._steps + 1}"
        )
        counts = (self._counts.get(one, _Count()) for one in optimizers.updating())
        if any(count.steps < self._steps for count in counts):
            native().notice(
                f"dry run: another optimizer had not yet taken {self._steps} steps, so the peak"
                " may come later. Raise --steps"
            )
        sys.stdout.flush()
        os._exit(0)


def _current_pass() -> tuple[int, int]:
    """It changes with each forward pass, and for an optimizer in a hook with each backward one."""
    return torch.autograd._get_sequence_nr(), torch._C._current_graph_task_id()


def install() -> None:
    if text := os.environ.get(STEPS_VARIABLE):
        limit = StepLimit(int(text))
        optimizers.watch_updates(limit.before_update, limit.after_update)
        atexit.register(limit.note_end)
