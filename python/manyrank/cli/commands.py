"""The `manyrank` command."""

import os
import shlex
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any, get_args

import click

from manyrank import _core
from manyrank.cli import doctor
from manyrank.cli.conform import conform
from manyrank.cli.options import (
    PASS_THROUGH,
    JobCommand,
    check_outputs,
    checked_program,
    checked_settings,
    job_options,
    refuse_options,
    script_options,
    script_settings,
)
from manyrank.cli.submit import submit
from manyrank.cluster import commands
from manyrank.cluster.variables import Launcher
from manyrank.gpu.real_nccl import Recipe
from manyrank.launch import dry_run, explore, native_programs, script, supervisor
from manyrank.launch.options import Interface
from manyrank.launch.settings import UsageError, is_dry_run, refuse_serial, usage_errors
from manyrank.parity import against_nccl
from manyrank.parity import job as parity_job
from manyrank.submit import programs
from manyrank.submit.job import ExecJob


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="manyrank", prog_name="manyrank")
def main() -> None:
    """Run distributed PyTorch on virtual GPUs, and get mistakes named instead of hangs.

    Exit status: 0 clean, 1 the program failed, 2 wrong usage, 3 a finding.
    """


@main.command(cls=JobCommand, context_settings=PASS_THROUGH)
@script_options(Interface.RUN)
def run(
    module: bool, target: str, arguments: tuple[str, ...], no_python: bool = False, **options: Any
) -> None:
    """Run a Python script on N ranks, in place of torchrun."""
    check_outputs(options, [target, *arguments, options["hostfile"]])
    dry = dry_run.Request.take_from(options)
    settings = script_settings(options)
    program = checked_program(target, module, arguments, no_python)
    if no_python:
        if settings.threads or settings.controls.serial:
            raise UsageError("--no-python does not go with --threads, --serial or --explore")
        os.environ.update(
            native_programs.variables_for([target, *arguments], settings.controls.on_gpu)
        )

    run_once = dry_run.prepare(
        lambda: script.ScriptJob(settings, program), settings, dry, dry_run.MOST_FORKED_RANKS
    )
    if not settings.explore:
        supervisor.supervise(run_once, settings)
    own_words, words = sys.argv[2 : -1 - len(arguments)], [target, *arguments]
    supervisor.supervise(lambda: explore.explore(settings, run_once, own_words, words), settings)


@main.command(cls=JobCommand, context_settings=PASS_THROUGH)
@click.option(
    "--reference",
    metavar="'ARGS'",
    help="More arguments for the reference. They follow the script's own, and so override them.",
)
@click.option(
    "--reference-ranks",
    type=click.IntRange(min=1),
    default=1,
    metavar="K",
    help="Run the reference on K ranks, for a model that cannot run on one.",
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
@script_options(Interface.PARITY)
def parity(
    module: bool,
    target: str,
    arguments: tuple[str, ...],
    reference: str | None,
    against: str,
    steps: int | None,
    reference_ranks: int = 1,
    **options: Any,
) -> None:
    """Check that a script computes on N ranks what it computes on one."""
    check_outputs(options, [target, *arguments, options["hostfile"], reference])
    if options.pop("no_python"):
        raise UsageError("parity runs a Python script: leave out --no-python")
    if is_dry_run(options):
        raise UsageError(
            "parity compares numbers, and a dry run computes none: leave out --dry-run"
        )
    recipe: Recipe | None = None
    if against == "nccl":
        refuse_options(
            options, "like algo proto channels", "--against nccl, which is pinned to one ring"
        )
        if options["comm"] == "nccl" or options["on"] == "cpu":
            raise UsageError("--against nccl compares the fake with NCCL, both on the GPU")
        options["on"], recipe = "gpu", options.pop("recipe") or "hosts"
    settings = script_settings(options)
    if against == "gloo" and settings.controls.on_gpu:
        raise UsageError("--against gloo is for devices on the CPU")
    if reference_ranks > 1 and against != "device":
        raise UsageError(f"--against {against} uses all ranks: leave out --reference-ranks")
    if reference_ranks > min(settings.ranks, _core.MAX_DEVICES_PER_NODE):
        raise UsageError(
            f"--reference-ranks {reference_ranks} is more than the run's {settings.ranks} ranks,"
            f" or than the {_core.MAX_DEVICES_PER_NODE} of one node"
        )
    program = checked_program(target, module, arguments)
    try:
        theirs = (*arguments, *shlex.split(reference or ""))
    except ValueError as error:
        raise UsageError(f"cannot read --reference {reference!r}: {error}") from None
    request = parity_job.Request(
        settings, program, theirs, against == "gloo", steps, reference_ranks
    )
    folder = Path(tempfile.mkdtemp(prefix="manyrank-parity-"))
    if recipe:
        supervisor.supervise(lambda: against_nccl.check(request, recipe, folder), settings, folder)
    supervisor.supervise(lambda: parity_job.check(request, folder), settings, folder)


@main.command("exec", cls=JobCommand, context_settings=PASS_THROUGH)
@click.option("--devices", type=int, required=True, help=f"At most {_core.MAX_DEVICES_PER_NODE}.")
@job_options(Interface.EXEC)
@click.argument("words", nargs=-1, required=True, type=click.UNPROCESSED, metavar="-- COMMAND...")
def execute(devices: int, words: tuple[str, ...], **options: Any) -> None:
    """Run any launcher or program on a machine that seems to have N GPUs."""
    check_outputs(options, words)
    settings = checked_settings(devices, uses_torch=False, **options)
    with usage_errors():
        words = tuple(commands.prepare(words))
        if shutil.which(words[0]) is None and words[0] not in programs.CONTAINERS:
            cure = f". `manyrank run --as {words[0]}` needs none" * (words[0] in get_args(Launcher))
            raise UsageError(f"there is no command {words[0]!r}, or it is not executable{cure}")
        refuse_serial(settings)
        os.environ.update(native_programs.variables_for(words, settings.controls.on_gpu))
    folder = Path(tempfile.mkdtemp(prefix="manyrank-exec-"))
    commands.settle_open_mpi(folder)
    supervisor.supervise(ExecJob(settings, words, folder).run, settings, folder)


main.add_command(submit)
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
