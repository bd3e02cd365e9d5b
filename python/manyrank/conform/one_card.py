"""A recording with no launcher: each size of world in turn, all its ranks on one card."""

import contextlib
import dataclasses
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from manyrank import _core, card, real_nccl
from manyrank.conform.recording import Recording
from manyrank.launch.job import Job
from manyrank.settings import ON_VARIABLE, Settings


class WorldJob(Job):
    def __init__(self, settings: Settings, path: Path) -> None:
        super().__init__(settings)
        self._path, self._failure = path, ""

    def start(self) -> None:
        assert self.settings.recipe
        self.server.start()
        ranks = self.settings.topology.devices
        words = [sys.executable, "-m", "manyrank", "conform", "--timeout", "0", str(self._path)]
        # Only the stand-ins join the job, when they play the card and NCCL.
        common = dict(os.environ) | {
            "WORLD_SIZE": str(ranks),
            "TMPDIR": str(self._path.parent),
            ON_VARIABLE: "cpu",
        }
        for rank in range(ranks):
            own = {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            own |= real_nccl.sharing_variables(self.settings.recipe, rank)
            self.children.add(os.posix_spawn(words[0], words, {**common, **own}))

    def child_exited(self, pid: int, status: int) -> None:
        if status != 0 and not self._failure:
            self._failure = f"a rank of the recording ended with status {status}"
            for other in self.children:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(other, signal.SIGKILL)

    def conclude(self, report: _core.Report) -> None:
        if self._failure and report.exit_status == 0 and not report.interrupted:
            report.add_failure(self._failure)


def host(path: Path, worlds: Sequence[Settings], folder: Path) -> _core.Report:
    """The file is written after each world, so a later failure loses none."""
    card.hide_others()
    kept: list[Recording] = []
    for settings in worlds:
        ranks, part = settings.topology.devices, folder / f"{len(kept)}.json"
        print(f"manyrank: recording {ranks} ranks", file=sys.stderr, flush=True)
        settings.controls.on_gpu = False
        report = WorldJob(settings, part).run()
        if report.exit_status != 0:
            break
        kept.append(Recording.read(part))
        dataclasses.replace(kept[0], worlds=[one.worlds[0] for one in kept]).write(path)
    if kept:
        sizes = ", ".join(str(one.worlds[0].ranks) for one in kept)
        report.add_notice(os.fsencode(f"{path} has the worlds of {sizes} ranks"))
    return report
