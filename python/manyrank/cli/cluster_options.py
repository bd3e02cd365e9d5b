"""The options of `manyrank run` and `parity` that say where the ranks are, and who starts them."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import click

from manyrank import _core
from manyrank.cli.torchrun_options import Command, spellings
from manyrank.cluster import hosts
from manyrank.cluster.running_ranks import largest_divisor
from manyrank.cluster.variables import Launcher
from manyrank.launch.settings import MAX_RANKS, is_dry_run

# The GPUs of a node, in a dry run that is too large for one and does not say.
USUAL_NODE = 8


def _node_count(text: str) -> int:
    """Of torchrun's MIN:MAX, the least."""
    return int(re.sub(r"(?<=\d):\d+$", "", text))


OPTIONS: list[Callable[[Command], Command]] = [
    click.option(
        "-n",
        "-np",
        "--ranks",
        type=int,
        help=f"Ranks in all, each with a device: at most {MAX_RANKS},"
        f" and {_core.MAX_DEVICES_PER_NODE} on a node.",
    ),
    click.option(
        "--nodes",
        "--nnodes",
        type=_node_count,
        metavar="K",
        help="Nodes to spread the ranks over.  [default: 1]",
    ),
    click.option(*spellings("nproc-per-node"), metavar="N", help="Ranks on each node."),
    click.option(
        "-H",
        "--hosts",
        "--host",
        "host_lists",
        metavar="LIST",
        multiple=True,
        help="Nodes by name, like server1:4,server2:4 or gpu[01-04]:8. None is contacted.",
    ),
    click.option(
        "--hostfile", type=click.Path(path_type=Path), metavar="FILE", help="The same from a file."
    ),
    click.option(
        "--as",
        "launcher",
        type=click.Choice(get_args(Launcher)),
        default="torchrun",
        help="Whose variables the ranks get.  [default: torchrun]",
    ),
]


def resolve(options: dict[str, Any]) -> None:
    """Replaces these options by the entries `ranks`, `nodes` and `hosts`. Raises ValueError."""
    ranks, nodes, text = options["ranks"], options["nodes"], options.pop("nproc_per_node")
    lists, file = options.pop("host_lists"), options.pop("hostfile")
    if text in ("gpu", "auto"):
        if ranks is None and not (lists or file):
            raise ValueError(f"--nproc-per-node={text} needs the number of GPUs: add -n or -H")
        text = None
    if text is not None and not (text.isdecimal() and int(text) > 0):
        raise ValueError(f"--nproc-per-node takes a number from 1 on, not {text!r}")
    per_node = text and int(text)
    if lists and file:
        raise ValueError("give either -H or --hostfile")
    if lists or file:
        mentions = hosts.read_file(file) if file else hosts.read_list(",".join(lists))
        names = list(dict.fromkeys(name for name, _ in mentions))
        if nodes is not None and not 1 <= nodes <= len(names):
            raise ValueError(f"there are {len(names)} host(s), so there cannot be {nodes} nodes")
        chosen = set(names[:nodes])
        placed = hosts.place([one for one in mentions if one[0] in chosen], ranks, per_node)
        options.update(ranks=sum(host.ranks for host in placed), nodes=len(placed), hosts=placed)
        return
    if ranks is None and not per_node:
        raise ValueError("Missing option: say how many ranks, with -n, -H or --nproc-per-node")
    if nodes is None:
        nodes = max(ranks // per_node, 1) if ranks and per_node else 1
        if not per_node and ranks > _core.MAX_DEVICES_PER_NODE and is_dry_run(options):
            nodes = ranks // largest_divisor(ranks, USUAL_NODE)
    if per_node and ranks not in (None, nodes * per_node):
        raise ValueError(f"{nodes} node(s) of {per_node} ranks do not make {ranks}")
    options.update(ranks=nodes * per_node if per_node else ranks, nodes=nodes)
