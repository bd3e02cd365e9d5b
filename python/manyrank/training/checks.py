"""The checks of training that every run makes, as far as a rank takes part in them.

A rank sends digests to the engine, which compares the ranks. It makes no collective for that.
"""

import functools

from manyrank.torch_compat import dry_run, memory_roles
from manyrank.torch_compat.state import native
from manyrank.training import (
    augmentation,
    ddp,
    hooks,
    loaders,
    optimizers,
    scalers,
    seeds,
    step_limit,
    steps,
)


def install() -> None:
    """For virtual devices, whose memory can be read without an op. Runs no op itself."""
    native().training.watch_draws()
    hooks.switch(on=True)
    for observer in (steps, ddp, scalers, loaders, augmentation, seeds):
        observer.install()
    optimizers.watch_updates(_note_roles, _note_roles)


@hooks.never_compiled
def _note_roles(optimizer: object, tensors: object) -> None:
    memory_roles.note_step(optimizers.alive)


@functools.cache
def become_dry_run() -> None:
    """There are then no values for these checks to compare."""
    dry_run.install()
    step_limit.install()
    switch_off()


def switch_off() -> None:
    """Ends these checks in this process, and in those that it forks."""
    hooks.switch(on=False)
