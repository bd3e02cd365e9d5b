"""Gives the commands the options of launch/options.py, and checks what they have in common."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from manyrank.cli import cluster_options, torchrun_options
from manyrank.gpu.real_nccl import Recipe
from manyrank.launch import script
from manyrank.launch.options import (
    OPTIONS,
    File,
    Interface,
    Kind,
    Option,
    export_for_ranks,
    options_of,
)
from manyrank.launch.settings import (
    Settings,
    UsageError,
    claim_outputs,
    make_settings,
    usage_errors,
)

Callback = Callable[..., None]
Decorator = Callable[[Callback], Callback]

# Options after the script or the command belong to it, and not to manyrank.
PASS_THROUGH = {"allow_interspersed_args": False}

_SCRIPT_PARAMETERS: list[Decorator] = [
    click.option("-m", "--module", is_flag=True, help="SCRIPT is a module, as with python -m."),
    click.argument("target", metavar="SCRIPT"),
    click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[ARGS]..."),
]


class JobCommand(click.Command):
    """Shows manyrank's UsageError as click shows its own: with the usage line, and status 2."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except UsageError as error:
            raise click.UsageError(str(error), ctx) from None


def click_option(option: Option) -> Decorator:
    """C++ checks the text of a number that has a variable, so that is left as it is here."""
    by_kind: dict[Kind, dict[str, Any]] = {
        Kind.COUNT: {"type": click.IntRange(min=1)},
        Kind.LIST: {"multiple": True},
        Kind.FLAG: {"is_flag": True},
        Kind.TOGGLE: {"default": None},
    }
    extra = (
        {"type": click.Choice(option.choices)} if option.choices else by_kind.get(option.kind, {})
    )
    flag = f"{option.flag}/--no-{option.name}" if option.kind is Kind.TOGGLE else option.flag
    return click.option(flag, option.name, metavar=option.metavar, help=option.help, **extra)


def job_options(interface: Interface) -> Decorator:
    return _all_of([click_option(option) for option in options_of(interface)])


def script_options(interface: Interface) -> Decorator:
    """For a command that starts the ranks of a Python script."""
    return _all_of(
        [
            *cluster_options.OPTIONS,
            job_options(interface),
            *torchrun_options.OPTIONS,
            *_SCRIPT_PARAMETERS,
        ]
    )


def refuse_options(options: dict[str, Any], names: str, why: str) -> None:
    for name in names.split():
        if options[name] not in (None, ()):
            raise UsageError(f"{OPTIONS[name].flag} does not go with {why}")


def check_outputs(options: dict[str, Any], words: Sequence[File | None]) -> None:
    """Comes before the other checks, so that an old report does not outlive a refused command."""
    claim_outputs([word for word in words if word], options)


def checked_settings(
    ranks: int, comm: str | None = None, recipe: Recipe | None = None, **options: Any
) -> Settings:
    if comm == "nccl":
        pinned = "like order algo proto channels ring nccl_version arch"
        refuse_options(options, pinned, "--comm nccl, which is pinned to one ring")
        recipe = recipe or "hosts"
    elif recipe:
        raise UsageError("--recipe is for real NCCL: add --comm nccl")
    export_for_ranks(options)
    return make_settings(ranks, recipe=recipe, **options)


def script_settings(options: dict[str, Any]) -> Settings:
    with usage_errors():
        torchrun_options.resolve(options)
        cluster_options.resolve(options)
    return checked_settings(**options)


def checked_program(
    target: str, module: bool, arguments: tuple[str, ...], no_python: bool = False
) -> script.Program:
    program = script.Program(target, module, arguments, no_python)
    if no_python:
        if module:
            raise UsageError("give either -m or --no-python")
        if not shutil.which(target):
            raise UsageError(
                f"there is no command {target!r}, or it is not executable. --no-python needs one,"
                f" as it does in {torchrun_options.CURE}"
            )
        return program
    if module and not program.module_exists():
        raise UsageError(f"there is no module named {target!r}")
    if not module and not Path(target).is_file():
        raise UsageError(f"there is no script {target!r}")
    return program


def _all_of(decorators: Sequence[Decorator]) -> Decorator:
    def decorate(function: Callback) -> Callback:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate
