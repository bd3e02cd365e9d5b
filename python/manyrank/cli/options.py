"""The options that the commands share, and their checks."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, get_args

import click

from manyrank.cli import cluster_options
from manyrank.gpu.real_nccl import Recipe
from manyrank.launch import script
from manyrank.launch.settings import File, Settings, UsageError, claim_outputs, make_settings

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

recipe_option = click.option(
    "--recipe",
    type=click.Choice(get_args(Recipe)),
    help="How real NCCL gets N ranks on one GPU: each poses as a host, or, from NCCL 2.30, they"
    " share it openly.  [default: hosts]",
)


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


def check_outputs(options: dict[str, Any], words: Sequence[File | None]) -> None:
    """Comes before the other checks, so that an old report does not outlive a refused command."""
    try:
        claim_outputs(
            [word for word in words if word], options["report"], options["trace"], options["html"]
        )
    except UsageError as error:
        raise click.UsageError(str(error)) from None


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
