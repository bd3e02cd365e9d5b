"""The `manyrank conform` command."""

import contextlib
import math
import os
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

import click

from manyrank import _core
from manyrank.cli.options import JobCommand, click_option
from manyrank.cluster.variables import Place
from manyrank.gpu import card, processes, stored, torch_recording
from manyrank.gpu.conform import launched, one_card, replay
from manyrank.gpu.conform.libraries import LibraryError
from manyrank.gpu.conform.recording import MOST_RANKS, BadRecording, Recording
from manyrank.gpu.real_nccl import Recipe
from manyrank.launch import supervisor
from manyrank.launch.options import OPTIONS
from manyrank.launch.settings import UsageError, make_settings

WORLDS = (3, 4, 5, 8)
LARGEST_RECORDING = 1 << 24  # bytes; a larger file, such as a checkpoint, is not even read


@click.command(cls=JobCommand)
@click.argument("file", type=click.Path(path_type=Path))
@click.option(
    "-n",
    "--ranks",
    "sizes",
    type=click.IntRange(2, MOST_RANKS),
    multiple=True,
    metavar="N",
    help="A size of world to record on one GPU.  [default: 3, 4, 5 and 8]",
)
@click_option(OPTIONS["recipe"])
@click.option(
    "--timeout",
    type=click.FloatRange(0, 1e6),
    default=600,
    metavar="SECONDS",
    help="The time limit of each world; 0 is none.  [default: 600]",
)
@click.option(
    "--nccl",
    "library",
    type=click.Path(exists=True, dir_okay=False, resolve_path=True),
    help="The libnccl.so.2 to record.  [default: torch's, or else the loader's]",
)
@click.option("--replay", "replays", is_flag=True, help="Compare FILE with the fake. Needs no GPU.")
@click.option("--ring", metavar="RANKS", help="Replay with this ring, like 0,2,1,3.")
@click.option(
    "--arch", type=click.Choice(["80", "90", "100", "120"]), help="Replay with this arithmetic."
)
@click.option("--all", "every", is_flag=True, help="List every case that differs.")
def conform(
    file: Path,
    sizes: tuple[int, ...],
    recipe: Recipe | None,
    timeout: float,
    library: str | None,
    replays: bool,
    ring: str | None,
    arch: str | None,
    every: bool,
) -> None:
    """Record what real NCCL computes, or replay a recording on the fake.

    Under torchrun, mpirun or srun it records the launcher's ranks, and otherwise ranks on one GPU.
    """
    if (sizes or recipe or library) if replays else (ring or arch or every):
        raise UsageError(
            "--ring, --arch and --all go with --replay, and -n, --recipe and --nccl do not"
        )
    try:
        if replays and stored.kind_of(file) == stored.TORCH_KIND:
            if ring or arch:
                raise UsageError(f"--ring and --arch are for NCCL, but {file} is of PyTorch")
            _replay_torch(file)
        if replays:
            _replay(file, ring, arch, every)
        _refuse_to_replace_other_files(file)
        _core.require_writable("recording", os.fsencode(file))
        place = Place.from_launcher()
        if place is None:
            _record_on_one_gpu(
                file.absolute(), sizes or WORLDS, recipe or "hosts", library, timeout
            )
        if sizes or recipe or not 2 <= place.ranks <= MOST_RANKS:
            raise UsageError(
                f"under a launcher, start 2 to {MOST_RANKS} ranks, with no -n or --recipe"
            )
        launched.record(file, place, library, timeout)
    except (BadRecording, ValueError) as error:
        raise UsageError(str(error)) from None
    except (LibraryError, torch_recording.ReplayError) as error:
        raise click.ClickException(str(error)) from None


def _refuse_to_replace_other_files(file: Path) -> None:
    """An empty file, as mktemp makes one, holds nothing to lose."""
    if not file.exists() or file.is_dir() or (file.is_file() and file.stat().st_size == 0):
        return
    with contextlib.suppress(BadRecording):
        is_small = file.is_file() and file.stat().st_size < LARGEST_RECORDING
        if is_small and stored.kind_of(file) == stored.NCCL_KIND:
            return
    raise UsageError(f"{file} exists and is no recording of NCCL, so it will not be replaced")


def _record_on_one_gpu(
    file: Path, sizes: tuple[int, ...], recipe: Recipe, library: str | None, timeout: float
) -> NoReturn:
    settings = make_settings(max(sizes), timeout=timeout, recipe=recipe, uses_torch=False)
    settings.controls.on_gpu = False
    folder = Path(tempfile.mkdtemp(prefix="manyrank-conform-"))

    def record() -> _core.Report:
        card.hide_others()
        report, worlds = _core.Report(), one_card.Worlds(file)
        for ranks in sorted(set(sizes)):
            print(f"manyrank: recording {ranks} ranks", file=sys.stderr, flush=True)
            outcome = worlds.record(
                ranks, recipe, library, folder / str(ranks), timeout or math.inf
            )
            if problems := outcome.problems():
                add = report.add_stall if outcome.has_stalled else report.add_failure
                add(f"the recording of {ranks} ranks is not complete: {problems}")
        if worlds.sizes:
            kept = ", ".join(map(str, worlds.sizes))
            report.add_notice(os.fsencode(f"{file} has the worlds of {kept} ranks"))
        return report

    supervisor.supervise(record, settings, folder)


def _replay_torch(file: Path) -> NoReturn:
    recording = torch_recording.TorchRecording.read(file)
    processes.exit_on_stop_signals()
    differences = dict(torch_recording.differences(recording))
    for name, text in differences.items():
        click.echo(f"{name}: {text}")
    probes = sum(map(len, recording.sections.values()))
    device = recording.machine.get("gpu")
    click.echo(f"manyrank: {len(differences)} of {probes} probes differ from {device}", err=True)
    sys.exit(3 if differences else 0)


def _replay(file: Path, ring_text: str | None, arch: str | None, every: bool) -> NoReturn:
    recording = Recording.read(file)
    words = ring_text.split(",") if ring_text else []
    ring = [int(word) if word.strip().isdecimal() else -1 for word in words]
    if ring and all(sorted(ring) != sorted(world.ring) for world in recording.worlds):
        raise UsageError(f"--ring {ring_text} does not name the ranks of any world in {file}")
    library = "NCCL" if recording.source == "nccl" else "manyrank's fake, in the place of NCCL"
    click.echo(f"{library} {recording.nccl} on {recording.gpu} (sm_{recording.architecture})")
    differences = 0
    for world in recording.worlds:
        different = replay.differing(recording, world, ring, int(arch) if arch else None)
        differences += len(different)
        click.echo("\n".join(replay.describe(world, different, every)))
    sys.exit(3 if differences else 0)
