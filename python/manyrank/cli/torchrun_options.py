"""The options of `manyrank run` and `parity` that are torchrun's, and do not place the ranks."""

import re
from collections.abc import Callable
from typing import Any

import click

from manyrank.cluster.variables import LaunchOptions
from manyrank.launch.rank_logs import LogOptions, read_streams

Command = Callable[..., None]

# These are about torchrun's own process, or about where the nodes meet, which are all this machine.
IGNORED = (
    "master-addr master-port node-rank local-addr rdzv-backend rdzv-endpoint rdzv-conf"
    " monitor-interval start-method event-log-handler numa-binding signals-to-handle"
    " shutdown-timeout"
)
IGNORED_FLAGS = "standalone run-path"
# Only the real one has these. The value says whether the option is a flag.
REFUSED = {
    "logs-specs": False,
    "duplicate-stdout-filters": False,
    "duplicate-stderr-filters": False,
    "virtual-local-rank": True,
}
CURE = "`manyrank exec --devices N -- torchrun ...`"


def spellings(name: str) -> list[str]:
    return list(dict.fromkeys([f"--{name}", f"--{name.replace('-', '_')}"]))


def _refuse(context: click.Context, option: click.Parameter, value: object) -> None:
    if value:
        raise click.UsageError(f"only torchrun has {option.opts[0]}: {CURE}")


def _hidden(name: str, **options: Any) -> Callable[[Command], Command]:
    return click.option(*spellings(name), hidden=True, expose_value=False, **options)


OPTIONS: list[Callable[[Command], Command]] = [
    click.option(
        *spellings("local-ranks-filter"),
        metavar="0,1,...",
        help="Show the output of only these ranks of each node.",
    ),
    click.option(
        "-t",
        "--tee",
        metavar="1|2|3",
        help="Put the rank before each line of standard output, of standard error or of both, and"
        " keep them in --log-dir too.",
    ),
    click.option("-r", "--redirects", metavar="1|2|3", help="Keep those there, and show nothing."),
    click.option(*spellings("log-dir"), metavar="FOLDER", help="The folder for those files."),
    click.option(*spellings("no-python"), is_flag=True, help="SCRIPT is any command."),
    click.option(
        *spellings("log-line-prefix-template"),
        envvar="TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE",
        hidden=True,
    ),
    click.option("--role", default="default", hidden=True),
    click.option(*spellings("rdzv-id"), default="", hidden=True),
    click.option(*spellings("max-restarts"), type=int, default=0, hidden=True),
    *(_hidden(name) for name in IGNORED.split()),
    *(_hidden(name, is_flag=True) for name in IGNORED_FLAGS.split()),
    *(_hidden(name, is_flag=is_flag, callback=_refuse) for name, is_flag in REFUSED.items()),
]


def resolve(options: dict[str, Any]) -> None:
    """Replaces these options by the entries `launch` and `logs`. Raises ValueError."""
    if options.pop("max_restarts"):
        raise ValueError(f"only torchrun restarts ranks: {CURE}")
    shown = options.pop("local_ranks_filter") or ""
    if not re.fullmatch(r"( *\d{1,4} *(,|$))*", shown, re.ASCII):
        raise ValueError(f"--local-ranks-filter takes local ranks, like 0,1, and not {shown!r}")
    options["logs"] = LogOptions(
        options.pop("log_dir") or "",
        read_streams("--redirects", options.pop("redirects") or "0"),
        read_streams("--tee", options.pop("tee") or "0"),
        frozenset(map(int, re.findall(r"\d+", shown))),
        options.pop("log_line_prefix_template") or LogOptions.prefix,
    )
    # Without -n, the hosts' slots say how many ranks a node has.
    is_per_node = bool(options["nproc_per_node"]) or options["ranks"] is None
    options["launch"] = LaunchOptions(options.pop("role"), options.pop("rdzv_id"), is_per_node)
