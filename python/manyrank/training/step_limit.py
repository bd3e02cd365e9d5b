"""`--steps`: ends a dry run's rank after some optimizer steps, long before its script would."""

import os
import sys
import weakref

import torch
from torch import Tensor
from torch.optim import Optimizer

from manyrank.torch_compat import memory_roles
from manyrank.torch_compat.state import native
from manyrank.training import hooks, optimizers
from manyrank.variable_names import STEPS_VARIABLE


class StepLimit:
    """A step of the program may be one of several optimizers, which the first step shows."""

    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._taken: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()

    @hooks.never_compiled
    def before_step(self, optimizer: Optimizer, tensors: list[Tensor]) -> None:
        if self._taken.get(optimizer, 0) >= self._steps:
            self._stop()

    @hooks.never_compiled
    def after_step(self, optimizer: Optimizer, tensors: list[Tensor]) -> None:
        self._taken[optimizer] = self._taken.get(optimizer, 0) + 1
        if min(self._taken.values()) >= self._steps > 1:
            self._stop()

    def _stop(self) -> None:
        """The program's exit handlers might save a checkpoint, so they do not run."""
        memory_roles.note_end()
        torch.cuda.synchronize()
        native().notice(f"dry run: --steps stopped the ranks after optimizer step {self._steps}")
        sys.stdout.flush()
        os._exit(0)


def install() -> None:
    if text := os.environ.get(STEPS_VARIABLE):
        limit = StepLimit(int(text))
        optimizers.watch_updates(limit.before_step, limit.after_step)
