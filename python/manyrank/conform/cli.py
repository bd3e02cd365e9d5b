"""The `manyrank conform` command."""

import sys
import tempfile
from pathlib import Path
from typing import NoReturn

import click

from manyrank.cli_options import recipe_option
from manyrank.cluster.variables import Place
from manyrank.conform import one_card, replay, worker
from manyrank.conform.libraries import LibraryError
from manyrank.conform.recording import MOST_RANKS, BadRecording, Recording
from manyrank.launch import supervisor
from manyrank.real_nccl import Recipe
from manyrank.settings import UsageError, make_settings, writable

WORLDS = (3, 4, 5, 8)


@click.command()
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
@recipe_option
@click.option(
    "--timeout",
    type=click.FloatRange(0, 1e6),
    default=600,
    metavar="SECONDS",
    help="The time limit of each world; 0 is none.  [default: 600]",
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
    replays: bool,
    ring: str | None,
    arch: str | None,
    every: bool,
) -> None:
    """Record what real NCCL computes, or replay a recording on the fake.

    Under torchrun, mpirun or srun it records the launcher's ranks, and otherwise ranks on one GPU.
    """
    if (sizes or recipe) if replays else (ring or arch or every):
        raise click.UsageError(
            "--ring, --arch and --all go with --replay, and -n and --recipe do not"
        )
    try:
        if replays:
            _replay(file, ring, arch, every)
        writable("recording", file)
        place = Place.from_launcher()
        if place is None:
            _record_on_one_card(file.absolute(), sizes or WORLDS, recipe or "hosts", timeout)
        if sizes or recipe or not 2 <= place.ranks <= MOST_RANKS:
            raise UsageError(
                f"under a launcher, start 2 to {MOST_RANKS} ranks, with no -n or --recipe"
            )
        worker.record(file, place, timeout)
    except (UsageError, BadRecording, ValueError) as error:
        raise click.UsageError(str(error)) from None
    except LibraryError as error:
        raise click.ClickException(str(error)) from None


def _record_on_one_card(
    file: Path, sizes: tuple[int, ...], recipe: Recipe, timeout: float
) -> NoReturn:
    worlds = [
        make_settings(ranks, timeout=timeout, recipe=recipe, uses_torch=False, silence="overflow")
        for ranks in dict.fromkeys(sizes)
    ]
    folder = Path(tempfile.mkdtemp(prefix="manyrank-conform-"))
    supervisor.supervise(lambda: one_card.host(file, worlds, folder), worlds[0], folder)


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
