"""A recording with no launcher: each size of world in turn, with all its ranks on one GPU."""

import math
from pathlib import Path

from manyrank.gpu import card, processes
from manyrank.gpu.batch import Batch, Outcome
from manyrank.gpu.conform import libraries
from manyrank.gpu.conform.libraries import CUDA_NAMES, NCCL_NAMES
from manyrank.gpu.conform.recording import Recording, World
from manyrank.gpu.conform.worker import NO_RING
from manyrank.gpu.real_nccl import Recipe

START_SECONDS = 120
CASE_SECONDS = 30


class Worlds:
    """Writes the file after each world, with the cases that have finished."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._worlds: list[World] = []

    @property
    def sizes(self) -> list[int]:
        return [world.ranks for world in self._worlds]

    def record(
        self, ranks: int, recipe: Recipe, library: str | None, folder: Path, seconds: float
    ) -> Outcome:
        """NCCL's logs and the small cases' outputs stay in `folder`. `seconds` may be infinite."""
        outcome = _batch(ranks, recipe, library, seconds < math.inf).run(folder, seconds)
        if outcome.results:
            about = dict(outcome.about)
            ring = about.pop("ring")
            if not ring:  # the digests are still worth keeping, since --replay can try rings
                outcome.trouble = "; ".join(filter(None, [outcome.trouble, NO_RING]))
                ring = list(range(ranks))
            world = World(ranks, ring, outcome.results, outcome.problems(), outcome.failures)
            self._worlds.append(world)
            Recording(**about, worlds=self._worlds).write(self._path)
        return outcome


def _batch(ranks: int, recipe: Recipe, library: str | None, has_limits: bool) -> Batch:
    # With -S the ranks see no installed package, so a rehearsal shows that they need none.
    command = processes.from_this_package("manyrank.gpu.conform.ranks", "-S")
    if card.is_emulated():
        command = processes.on_virtual_devices(ranks, command)
        cuda, nccl = list(CUDA_NAMES), list(NCCL_NAMES)
    else:
        cuda, nccl = libraries.places_of(CUDA_NAMES), libraries.places_of(NCCL_NAMES)
    return Batch(
        command,
        {"ranks": ranks, "recipe": recipe, "cuda": cuda, "nccl": [library] if library else nccl},
        start_seconds=START_SECONDS if has_limits else math.inf,
        item_seconds=CASE_SECONDS if has_limits else math.inf,
        kind_of=lambda case: case.split()[0],
    )
