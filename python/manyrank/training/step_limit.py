"""`--steps`: ends a dry run's rank after some optimizer steps, long before its script would."""

import os
import sys

import torch
from torch import Tensor
from torch.optim import Optimizer

from manyrank.torch_compat import memory_roles
from manyrank.torch_compat.state import native
from manyrank.training import hooks, optimizers
from manyrank.variable_names import STEPS_VARIABLE


class StepLimit:
    """A step of the program may have many updates, so those between two passes count as one."""

    def __init__(self, steps: int) -> None:
        self._steps, self._taken, self._autograd_nodes = steps, 0, -1

    @hooks.never_compiled
    def before_update(self, optimizer: Optimizer, tensors: list[Tensor]) -> None:
        if self._autograd_nodes != torch.autograd._get_sequence_nr():
            if self._taken == self._steps:
                self._stop()
            self._taken += 1

    @hooks.never_compiled
    def after_update(self, optimizer: Optimizer, tensors: list[Tensor]) -> None:
        self._autograd_nodes = torch.autograd._get_sequence_nr()

    def _stop(self) -> None:
        """The program's exit handlers might save a checkpoint, so they do not run."""
        memory_roles.note_end()
        torch.cuda.synchronize()
        native().notice(
            f"dry run: --steps stopped the ranks before optimizer step {self._steps + 1}"
        )
        sys.stdout.flush()
        os._exit(0)


def install() -> None:
    if text := os.environ.get(STEPS_VARIABLE):
        limit = StepLimit(int(text))
        optimizers.watch_updates(limit.before_update, limit.after_update)
