"""The `manyrank` command."""

import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import click

from manyrank import _core, doctor
from manyrank.cluster import commands
from manyrank.cluster import options as cluster_options
from manyrank.cluster.variables import Launcher
from manyrank.conform.cli import conform, recipe_option
from manyrank.launch import command, explore, native_programs, script, supervisor
from manyrank.parity import against_nccl
from manyrank.parity import job as parity_job
from manyrank.real_nccl import Recipe
from manyrank.settings import Settings, UsageError, make_settings, without_seats

# Options that only set a variable, which each rank reads when it makes a communicator.
PROFILE_OPTIONS = {
    "order": ("MANYRANK_ORDER", "nccl|exact|shuffled", "How reductions are ordered."),
    "seed": ("MANYRANK_SEED", "N", "The seed of --serial and of --order shuffled."),
    "algo": ("NCCL_ALGO", "LIST", "As NCCL_ALGO; the tree is 'ring;allreduce:tree'."),
    "proto": ("NCCL_PROTO", "LIST", "As NCCL_PROTO."),
    "channels": ("NCCL_MAX_NCHANNELS", "N", "As NCCL_MAX_NCHANNELS."),
    "ring": (
        "MANYRANK_RING",
        "RANKS",
        "The ring's order, like 0,2,1,3; with ';' for each channel.",
    ),
    "nccl_version": (
        "MANYRANK_NCCL_VERSION",
        "X.Y.Z",
        "Whose orders to follow.  [default: 2.28.9]",
    ),
    "arch": ("MANYRANK_ARCH", "N", "Whose arithmetic to follow, as in sm_90.  [default: 90]"),
}

Command = Callable[..., None]

# Everything after the script or the command is its own.
PASS_THROUGH = {"allow_interspersed_args": False}


def job_options(function: Command) -> Command:
    options = [
        click.option(
            "--on",
            type=click.Choice(["cpu", "gpu"]),
            help="Where the devices are: in host memory, or all on one real GPU.  [default: cpu]",
        ),
        click.option(
            "--memory",
            metavar="SIZE",
            help="Memory of each device, like 2GiB, 2GB or 512m.  [default: 80GiB]",
        ),
        click.option("--report", metavar="FILE", help="Write the findings there, as JSON."),
        click.option(
            "--timeout",
            metavar="SECONDS",
            help="Report a stall when a call is unfinished and no rank has made one for this long;"
            " 0 never does.  [default: 600]",
        ),
        click.option(
            "--poison/--no-poison",
            default=None,
            help="Fill fresh device memory with NaN, so that reading it shows.  [default: poison]",
        ),
        click.option("--trace", metavar="FILE", help="Write a timeline there, for Perfetto."),
        click.option(
            "--html", metavar="FILE", help="Write a page with the findings and a timeline."
        ),
        click.option(
            "--silence",
            metavar="RULE",
            multiple=True,
            help="Leave out findings: KIND, KIND@FILE or KIND@FILE:LINE.",
        ),
        click.option("--warn", metavar="RULE", multiple=True, help="Make those errors warnings."),
        click.option(
            "--fatal",
            metavar="RULE",
            multiple=True,
            help="Make those warnings errors; 'warnings' is all of them.",
        ),
        click.option(
            "--fault",
            "faults",
            metavar="FAULT",
            multiple=True,
            help="Like kill:rank=1:at=3 or comm-error:..., at a rank's third NCCL call;"
            " or oom:..., at its third allocation.",
        ),
    ]
    for name, (_, metavar, text) in PROFILE_OPTIONS.items():
        options.append(click.option(f"--{name.replace('_', '-')}", metavar=metavar, help=text))
    for option in reversed(options):
        function = option(function)
    return function


def refuse_options(options: dict[str, Any], names: str, why: str) -> None:
    for name in names.split():
        if options[name] is not None:
            raise click.UsageError(f"--{name.replace('_', '-')} does not go with {why}")


def checked_settings(
    ranks: int, comm: str = "fake", recipe: Recipe | None = None, **options: Any
) -> Settings:
    if comm == "nccl":
        pinned = "order algo proto channels ring nccl_version arch"
        refuse_options(options, pinned, "--comm nccl, which is pinned to one ring")
        options["recipe"] = recipe or "hosts"
    elif recipe:
        raise click.UsageError("--recipe is for real NCCL: add --comm nccl")
    for name, (variable, _, _) in PROFILE_OPTIONS.items():
        if (value := options.pop(name)) is not None:
            os.environ[variable] = value
    try:
        return make_settings(ranks, **options)
    except UsageError as error:
        raise click.UsageError(str(error)) from None


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="manyrank", prog_name="manyrank")
def main() -> None:
    """Run distributed PyTorch on virtual GPUs, and get mistakes named instead of hangs.

    Exit status: 0 clean, 1 the program failed, 2 wrong usage, 3 a finding.
    """


def script_options(function: Command) -> Command:
    options: list[Callable[[Command], Command]] = [
        *cluster_options.OPTIONS,
        click.option(
            "--serial", is_flag=True, help="Run one rank at a time, in an order drawn from --seed."
        ),
        click.option(
            "--comm",
            type=click.Choice(["fake", "nccl"]),
            default="fake",
            help="What carries the calls; real NCCL runs on one GPU, within --timeout."
            "  [default: fake]",
        ),
        recipe_option,
        job_options,
        click.option("-m", "--module", is_flag=True, help="SCRIPT is a module, as with python -m."),
        click.argument("target", metavar="SCRIPT"),
        click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[ARGS]..."),
    ]
    for option in reversed(options):
        function = option(function)
    return function


def script_settings(options: dict[str, Any]) -> Settings:
    try:
        cluster_options.resolve(options)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    return checked_settings(**options)


def checked_program(target: str, module: bool, arguments: tuple[str, ...]) -> script.Program:
    program = script.Program(target, module, arguments)
    if module and not program.module_exists():
        raise click.UsageError(f"there is no module named {target!r}")
    if not module and not Path(target).is_file():
        raise click.UsageError(f"there is no script {target!r}")
    return program


@main.command(context_settings=PASS_THROUGH)
@click.option(
    "--explore",
    "seeds",
    type=click.IntRange(min=1),
    metavar="K",
    help="Try --serial with K seeds, and say how to replay the first failure.",
)
@click.option("--threads", is_flag=True, help="Make the ranks threads of one process.")
@script_options
def run(
    module: bool,
    target: str,
    arguments: tuple[str, ...],
    seeds: int | None,
    **options: Any,
) -> None:
    """Run a Python script on N ranks, in place of torchrun."""
    options["serial"] |= seeds is not None
    settings = script_settings(options)
    program = checked_program(target, module, arguments)

    def run_once() -> _core.Report:
        return script.ScriptJob(settings, program).run()

    if seeds is None:
        supervisor.supervise(run_once, settings)
    own_words, words = sys.argv[2 : -1 - len(arguments)], [target, *arguments]
    supervisor.supervise(
        lambda: explore.explore(settings, seeds, run_once, own_words, words), settings
    )


@main.command(context_settings=PASS_THROUGH)
@click.option(
    "--reference",
    metavar="'ARGS'",
    help="More arguments for the reference. They follow the script's own, and so override them.",
)
@click.option(
    "--against",
    type=click.Choice(["device", "gloo", "nccl"]),
    default="device",
    help="The reference: one device, the same ranks over real Gloo, or over real NCCL on one GPU,"
    " bit for bit.  [default: device]",
)
@click.option(
    "--steps", type=click.IntRange(min=1), metavar="K", help="Stop after K optimizer steps."
)
@script_options
def parity(
    module: bool,
    target: str,
    arguments: tuple[str, ...],
    reference: str | None,
    against: str,
    steps: int | None,
    **options: Any,
) -> None:
    """Check that a script computes on N ranks what it computes on one."""
    recipe: Recipe | None = None
    if against == "nccl":
        refuse_options(
            options, "algo proto channels", "--against nccl, which is pinned to one ring"
        )
        if options["comm"] == "nccl" or options["on"] == "cpu":
            raise click.UsageError("--against nccl compares the fake with NCCL, both on the GPU")
        options["on"], recipe = "gpu", options.pop("recipe") or "hosts"
    settings = script_settings(options)
    if against == "gloo" and settings.controls.on_gpu:
        raise click.UsageError("--against gloo is for devices on the CPU")
    program = checked_program(target, module, arguments)
    try:
        theirs = (*arguments, *shlex.split(reference or ""))
    except ValueError as error:
        raise click.UsageError(f"cannot read --reference {reference!r}: {error}") from None
    request = parity_job.Request(settings, program, theirs, against == "gloo", steps)
    folder = Path(tempfile.mkdtemp(prefix="manyrank-parity-"))
    if recipe:
        supervisor.supervise(lambda: against_nccl.host(request, recipe, folder), settings, folder)
    supervisor.supervise(lambda: parity_job.host(request, folder), settings, folder)


@main.command("exec", context_settings=PASS_THROUGH)
@click.option("--devices", type=int, required=True, help=f"At most {_core.MAX_DEVICES_PER_NODE}.")
@job_options
@click.argument("words", nargs=-1, required=True, type=click.UNPROCESSED, metavar="-- COMMAND...")
def execute(devices: int, words: tuple[str, ...], **options: Any) -> None:
    """Run any launcher or program on a machine that seems to have N GPUs."""
    settings = checked_settings(devices, uses_torch=False, **options)
    try:
        words = tuple(commands.prepare(words))
        if shutil.which(words[0]) is None:
            cure = f". `manyrank run --as {words[0]}` needs none" * (words[0] in get_args(Launcher))
            raise UsageError(f"there is no command {words[0]!r}, or it is not executable{cure}")
        without_seats(settings)
        os.environ.update(native_programs.variables_for(words, settings.controls.on_gpu))
    except (UsageError, ValueError) as error:
        raise click.UsageError(str(error)) from None
    folder = Path(tempfile.mkdtemp(prefix="manyrank-exec-"))
    commands.settle_open_mpi(folder)
    supervisor.supervise(command.CommandJob(settings, words).run, settings, folder)


main.add_command(conform)


@main.command("doctor")
def examine() -> None:
    """Print what manyrank finds on this machine, and what to do about anything missing."""
    lines, is_well = doctor.examine()
    click.echo("\n".join(lines))
    sys.exit(0 if is_well else 1)


@main.command()
@click.option("--headers", is_flag=True, help="Print the folder of nccl.h and cuda_runtime.h.")
def libdir(headers: bool) -> None:
    """Print the folder of libnccl.so.2 and libcudart.so.13, for LD_LIBRARY_PATH."""
    click.echo(native_programs.HEADERS if headers else native_programs.LIBRARIES)
