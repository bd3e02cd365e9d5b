"""Starts the runs of one `manyrank parity`, one after another in one host process."""

import dataclasses
import functools
import os
import random
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from manyrank import _core
from manyrank.cluster.hosts import Host
from manyrank.launch.job import GRACE_SECONDS
from manyrank.launch.rank_logs import LogOptions
from manyrank.launch.relay import Writer
from manyrank.launch.script import Program, ScriptJob
from manyrank.launch.settings import Settings
from manyrank.parity.files import SavedFiles
from manyrank.parity.task import Task

INTERNAL_ERROR = b"internal-error: "


@dataclass(frozen=True)
class Request:
    settings: Settings
    program: Program
    reference_arguments: Sequence[str]
    against_gloo: bool
    steps: int | None
    reference_ranks: int = 1
    shows_all_devices: bool = False  # to the reference, which otherwise has one for each rank
    spawns: bool = False  # the script starts its own ranks


@dataclass(frozen=True)
class Repeat:
    """A later run shows no output, and finds the files as the first one did."""

    files: SavedFiles
    scratch: Path


class RecordedJob(ScriptJob):
    def __init__(
        self,
        request: Request,
        spec: _core.RecordingSpec,
        seed: int,
        task: Task | None = None,
        repeat: Repeat | None = None,
    ) -> None:
        self._request, self._spec, self._seed = request, spec, seed
        self._task = task or Task()
        self._is_reference = bool(spec.replay_from)
        self._is_repeat = self._is_reference or repeat is not None
        settings, program = request.settings, request.program
        if self._is_reference:
            program = dataclasses.replace(program, arguments=request.reference_arguments)
            if not request.against_gloo:
                settings = _on_fewer_ranks(request)
        if self._is_repeat:
            settings = dataclasses.replace(
                settings, controls=settings.controls.rules_only(), logs=LogOptions()
            )
        self._directory = Path()
        if repeat:
            self._directory, program = repeat.files.mirror(repeat.scratch, program)
            self._task = dataclasses.replace(self._task, ranks_files=repeat.files.written)
        super().__init__(settings, program)
        self._progress_fd = os.dup(2)

    def writer_for(self, rank: int, fd: int) -> Writer | None:
        return (lambda data: None) if self._is_repeat else super().writer_for(rank, fd)

    def run_rank(self, rank: int) -> int:
        from manyrank.parity import spawning
        from manyrank.parity.observer import Observer
        from manyrank.torch_compat import distributed, native
        from manyrank.training import checks

        checks.switch_off()
        os.chdir(self._directory)
        # Whatever the script leaves unseeded must repeat itself in the later runs.
        seed_all(self._seed + (0 if self._request.spawns else rank))
        if self._is_reference and self._request.against_gloo:
            distributed.use_gloo_for_nccl()
        recorder = native().Recorder(self._spec.encode(), rank)
        progress = self._progress_fd if rank == 0 else None
        observer = Observer(recorder, self._request.steps, progress, self._task, rank)
        observer.install()
        # What comes before mp.spawn must be the same on all ranks, so the first run only finds out.
        reseed = functools.partial(seed_all, self._seed + 1 + rank)
        can_restart = self._task.tape and not self._is_repeat and not self._request.spawns
        spawning.PATCHES.apply(observer.end_at_spawn if can_restart else reseed)
        status = super().run_rank(rank)
        if status == 0:
            observer.finish()
        return status

    def grace_after(self, report: _core.Report) -> float:
        """Lets the other ranks record the step that they are in."""
        return GRACE_SECONDS

    def conclude(self, report: _core.Report) -> None:
        super().conclude(report)
        os.close(self._progress_fd)

    def failure(self) -> bytes:
        """Runs it, and returns its first finding."""
        failure = self.run().first_finding
        if failure.startswith(INTERNAL_ERROR):
            raise _core.InternalError(
                os.fsdecode(failure.removeprefix(INTERNAL_ERROR)).split("\n")[0]
            )
        return failure


def _on_fewer_ranks(request: Request) -> Settings:
    settings, ranks = request.settings, request.reference_ranks
    devices = max(ranks, settings.topology.devices_per_node if request.shows_all_devices else 1)
    topology = _core.Topology(devices)
    topology.poison = settings.topology.poison
    # The point of sharding is that the model does not fit on one device.
    topology.device_memory = max(topology.device_memory, settings.topology.device_memory)
    hosts = settings.hosts[:1] or [Host("node0", devices, ranks)] * (devices != ranks)
    first = [dataclasses.replace(host, devices=devices, ranks=ranks) for host in hosts]
    return dataclasses.replace(settings, topology=topology, hosts=first)


def seed_all(seed: int) -> None:
    import torch

    random.seed(seed)
    torch.manual_seed(seed)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed(seed)


def say(text: str) -> None:
    print(f"manyrank: {text}", file=sys.stderr, flush=True)
