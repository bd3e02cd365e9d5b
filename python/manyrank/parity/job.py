"""The runs of one `manyrank parity`, one after another in one host process."""

import dataclasses
import os
import random
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from manyrank import _core
from manyrank.launch.job import GRACE_SECONDS
from manyrank.launch.relay import Writer
from manyrank.launch.script import Program, ScriptJob
from manyrank.launch.settings import Settings
from manyrank.launch.signals import Stopped

INTERNAL_ERROR = b"internal-error: "
# What to tell the user when the reference's first and third reruns start.
RERUN_PROGRESS = {
    1: "measuring the reference's rounding noise",
    3: "found a difference; measuring the noise again, to be sure",
}


@dataclass(frozen=True)
class Request:
    settings: Settings
    program: Program
    reference_arguments: Sequence[str]
    against_gloo: bool
    steps: int | None


class RecordedJob(ScriptJob):
    def __init__(self, request: Request, spec: _core.RecordingSpec, seed: int) -> None:
        self._request, self._spec, self._seed = request, spec, seed
        self._is_reference = bool(spec.replay_from)
        settings, program = request.settings, request.program
        if self._is_reference:
            program = dataclasses.replace(program, arguments=request.reference_arguments)
            settings = dataclasses.replace(settings, controls=settings.controls.rules_only())
            if not request.against_gloo:
                alone = _core.Topology(1)
                alone.poison = settings.topology.poison
                # The point of sharding is that the model does not fit on one device.
                alone.device_memory = max(alone.device_memory, settings.topology.device_memory)
                first = [
                    dataclasses.replace(host, devices=1, ranks=1) for host in settings.hosts[:1]
                ]
                settings = dataclasses.replace(settings, topology=alone, hosts=first)
        super().__init__(settings, program)
        self._progress_fd = os.dup(2)

    def writer_for(self, rank: int, fd: int) -> Writer | None:
        return (lambda data: None) if self._is_reference else super().writer_for(rank, fd)

    def run_rank(self, rank: int) -> int:
        from manyrank.parity.observer import Observer
        from manyrank.torch_compat import distributed, native

        # Whatever the script leaves unseeded must not pass for rounding noise in the reruns.
        if self._is_reference or self._request.against_gloo:
            seed_all(self._seed + rank)
        if self._is_reference and self._request.against_gloo:
            distributed.use_gloo_for_nccl()
        recorder = native().Recorder(self._spec.encode(), rank)
        Observer(recorder, self._request.steps, self._progress_fd if rank == 0 else None).install()
        return super().run_rank(rank)

    def grace_after(self, report: _core.Report) -> float:
        """Lets the other ranks record the step that they are in."""
        return GRACE_SECONDS

    def conclude(self, report: _core.Report) -> None:
        super().conclude(report)
        os.close(self._progress_fd)


def check(request: Request, folder: Path) -> _core.Report:
    seed = random.randrange(1 << 31)
    name = "real Gloo" if request.against_gloo else "one device"
    ranks = request.settings.ranks
    say(f"recording {ranks} rank{'s' * (ranks != 1)}")
    spec = _core.RecordingSpec(os.fsencode(folder / "run"))
    report = RecordedJob(request, spec, seed).run()
    if report.first_finding.startswith(INTERNAL_ERROR):
        return report

    def run_reference(spec: _core.RecordingSpec) -> bytes:
        if progress := RERUN_PROGRESS.get(spec.rerun) if spec.rerun else f"recording {name}":
            say(progress)
        if request.against_gloo:
            spec.rounds = 0  # a rank that left would break its peers' connections
        failure = RecordedJob(request, spec, seed).run().first_finding
        if failure.startswith(INTERNAL_ERROR):
            raise _core.InternalError(
                os.fsdecode(failure.removeprefix(INTERNAL_ERROR)).split("\n")[0]
            )
        return failure

    try:
        _core.check_parity(
            report,
            spec,
            os.fsencode(folder),
            run_reference,
            name,
            request.against_gloo,
            request.settings.controls,
        )
    except Stopped as stop:
        report.interrupted = True
        stop.report = report
        raise
    return report


def seed_all(seed: int) -> None:
    import torch

    random.seed(seed)
    torch.manual_seed(seed)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed(seed)


def say(text: str) -> None:
    print(f"manyrank: {text}", file=sys.stderr, flush=True)
