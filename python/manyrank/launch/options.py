"""The options of a job, defined once for the commands, `manyrank.run`, the marker and pytest.

An option with a variable becomes text for that variable, which C++ then checks. pytest loads this
module in every session, so it imports nothing heavy.
"""

import enum
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from manyrank import variable_names
from manyrank.gpu.real_nccl import Recipe

Backend = Literal["virtual", "nccl", "gloo"]
File = str | os.PathLike[str]
Names = str | Sequence[str]


class Interface(enum.Flag):
    """Where a user can give an option."""

    RUN = enum.auto()  # manyrank run --NAME
    PARITY = enum.auto()  # manyrank parity --NAME
    EXEC = enum.auto()  # manyrank exec --NAME, and submit
    SUBMIT = enum.auto()  # manyrank submit --NAME, and not exec
    KEYWORD = enum.auto()  # manyrank.run(NAME=...) and pytest.mark.manyrank(NAME=...)
    PYTEST = enum.auto()  # pytest --manyrank-NAME, or manyrank_NAME in its configuration for a list


class Kind(enum.Enum):
    TEXT = enum.auto()
    NUMBER = enum.auto()  # a whole one
    COUNT = enum.auto()  # a whole number from 1 on
    LIST = enum.auto()  # may be repeated; all but --like add to their variable
    FLAG = enum.auto()  # can only be switched on
    TOGGLE = enum.auto()  # --NAME or --no-NAME


@dataclass(frozen=True)
class Option:
    name: str
    interfaces: Interface
    help: str
    kind: Kind = Kind.TEXT
    metavar: str | None = None
    choices: Sequence[str] = ()
    variable: str | None = None
    # Each rank reads the variable when it makes a communicator, so the option must set it.
    is_read_by_ranks: bool = False
    needs_virtual_devices: bool = False
    may_be_empty: bool = False  # as from a shell's unset "$NAME"; it then counts as left out
    spelling: str | None = None  # on the command line, if that differs from the name

    @property
    def flag(self) -> str:
        return "--" + (self.spelling or self.name.replace("_", "-"))

    def text_for(self, value: Any) -> bytes | None:
        """The value as its variable would hold it. None leaves the variable in force."""
        if value is None or (self.may_be_empty and value == ""):
            return None
        if self.kind is Kind.LIST:
            items = [value] if isinstance(value, str | os.PathLike) else value
            return b",".join(map(os.fsencode, items)) or None
        if self.kind is Kind.FLAG:
            return b"1" if value else None
        if self.kind is Kind.TOGGLE:
            return b"1" if value else b"0"
        return os.fsencode(value if isinstance(value, os.PathLike) else str(value))


_SCRIPTS = Interface.RUN | Interface.PARITY
_COMMANDS = _SCRIPTS | Interface.EXEC
_IN_TESTS = Interface.KEYWORD | Interface.PYTEST


def _reduction_option(name: str, variable: str, metavar: str, help: str) -> Option:
    return Option(name, _COMMANDS, help, metavar=metavar, variable=variable, is_read_by_ranks=True)


def _rule_option(name: str, variable: str, help: str) -> Option:
    return Option(name, _COMMANDS | _IN_TESTS, help, Kind.LIST, "RULE", variable=variable)


_ALL = (
    # The commands have several spellings for this one; see cli/cluster_options.py.
    Option("nodes", Interface.KEYWORD, "Nodes to spread the ranks over.", Kind.COUNT),
    Option(
        "backend",
        _IN_TESTS,
        "Run on virtual GPUs, on real ones over NCCL, or on the CPU over Gloo.  [default: virtual]",
        choices=get_args(Backend),
    ),
    Option(
        "preload",
        _SCRIPTS | _IN_TESTS,
        "Modules to import once, and not in each rank.",
        Kind.LIST,
        "MODULE",
    ),
    Option(
        "threads",
        Interface.RUN | _IN_TESTS,
        "Make the ranks threads of one process.",
        Kind.FLAG,
        needs_virtual_devices=True,
    ),
    Option(
        "serial",
        _SCRIPTS | _IN_TESTS,
        "Run one rank at a time, in an order drawn from the seed.",
        Kind.FLAG,
        variable="MANYRANK_SERIAL",
        needs_virtual_devices=True,
    ),
    Option(
        "explore",
        Interface.RUN | _IN_TESTS,
        "Run serially with K seeds, and say how to replay the first failure.",
        Kind.COUNT,
        "K",
        needs_virtual_devices=True,
    ),
    Option(
        "seed",
        _COMMANDS | _IN_TESTS,
        "The seed of a serial run, and of shuffled reductions.",
        Kind.NUMBER,
        "N",
        variable=variable_names.SEED_VARIABLE,
        may_be_empty=True,
        is_read_by_ranks=True,
    ),
    Option(
        "comm",
        _SCRIPTS,
        "What carries the calls; real NCCL runs on one GPU, within --timeout.  [default: fake]",
        choices=("fake", "nccl"),
    ),
    Option(
        "recipe",
        _SCRIPTS,
        "How real NCCL gets N ranks on one GPU: each poses as a host, or, from NCCL 2.30, they"
        " share it openly.  [default: hosts]",
        choices=get_args(Recipe),
    ),
    Option(
        "on",
        _COMMANDS | _IN_TESTS,
        "Where the devices are: in host memory, or all on one real GPU.  [default: cpu]",
        choices=("cpu", "gpu"),
        variable="MANYRANK_ON",
    ),
    Option(
        "memory",
        _COMMANDS | Interface.KEYWORD,
        "Memory of each device, like 2GiB, 2GB or 512m.  [default: 80GiB]",
        metavar="SIZE",
        variable="MANYRANK_MEMORY",
        needs_virtual_devices=True,
    ),
    Option(
        "dry_run",
        _COMMANDS | Interface.KEYWORD,
        "Plan large tensors without computing them, and show each rank's peak memory.",
        Kind.FLAG,
        variable=variable_names.DRY_RUN_VARIABLE,
        needs_virtual_devices=True,
    ),
    Option(
        "memory_margin",
        Interface.RUN | Interface.EXEC | Interface.KEYWORD,
        "A dry run warns if a GPU has less than this to spare.  [default: 3GiB]",
        metavar="SIZE",
        variable="MANYRANK_MEMORY_MARGIN",
    ),
    Option(
        "run_ranks",
        Interface.RUN | Interface.SUBMIT,
        "The ranks that a dry run starts: 'all', or a list like 0,1,64-71.",
        metavar="LIST",
    ),
    Option(
        "steps",
        Interface.RUN | Interface.SUBMIT,
        "End a dry run after K optimizer steps.",
        Kind.COUNT,
        "K",
    ),
    Option(
        "report",
        _COMMANDS | Interface.KEYWORD,
        "Write the findings there, as JSON.",
        metavar="FILE",
        variable=variable_names.REPORT_VARIABLE,
    ),
    Option(
        "timeout",
        _COMMANDS | Interface.KEYWORD,
        "Report a stall when a call is unfinished and no rank has made one for this long;"
        " 0 never does.  [default: 600]",
        metavar="SECONDS",
        variable="MANYRANK_TIMEOUT",
    ),
    Option(
        "poison",
        _COMMANDS | Interface.KEYWORD,
        "Fill fresh device memory with NaN, so that reading it shows.  [default: poison]",
        Kind.TOGGLE,
        variable="MANYRANK_POISON",
    ),
    Option(
        "trace",
        _COMMANDS | Interface.KEYWORD,
        "Write a timeline there, for Perfetto.",
        metavar="FILE",
        variable="MANYRANK_TRACE",
        may_be_empty=True,
    ),
    # pytest has --manyrank-html too, but that takes a folder.
    Option(
        "html",
        _COMMANDS | Interface.KEYWORD,
        "Write a page with the findings and a timeline.",
        metavar="FILE",
        variable="MANYRANK_HTML",
        may_be_empty=True,
    ),
    _rule_option(
        "silence", "MANYRANK_SILENCE", "Leave out findings: KIND, KIND@FILE or KIND@FILE:LINE."
    ),
    _rule_option("warn", "MANYRANK_WARN", "Make those errors warnings."),
    _rule_option(
        "fatal", "MANYRANK_FATAL", "Make those warnings errors; 'warnings' is all of them."
    ),
    Option(
        "faults",
        _COMMANDS | Interface.KEYWORD,
        "Like kill:rank=1:at=3 or comm-error:..., at a rank's third NCCL call;"
        " or oom:..., at its third allocation.",
        Kind.LIST,
        "FAULT",
        variable="MANYRANK_FAULTS",
        needs_virtual_devices=True,
        spelling="fault",
    ),
    Option(
        "like",
        _COMMANDS | Interface.KEYWORD,
        "Reduce as the job that wrote this NCCL log did: a file, a folder or a quoted pattern.",
        Kind.LIST,
        "LOG",
        variable=variable_names.LIKE_VARIABLE,
        is_read_by_ranks=True,
        needs_virtual_devices=True,
    ),
    _reduction_option(
        "order", variable_names.ORDER_VARIABLE, "nccl|exact|shuffled", "How reductions are ordered."
    ),
    _reduction_option(
        "algo", "NCCL_ALGO", "LIST", "As NCCL_ALGO; the tree is 'ring;allreduce:tree'."
    ),
    _reduction_option("proto", "NCCL_PROTO", "LIST", "As NCCL_PROTO."),
    _reduction_option("channels", "NCCL_MAX_NCHANNELS", "N", "As NCCL_MAX_NCHANNELS."),
    _reduction_option(
        "ring",
        variable_names.RING_VARIABLE,
        "RANKS",
        "The ring's order, like 0,2,1,3; with ';' for each channel.",
    ),
    _reduction_option(
        "nccl_version",
        "MANYRANK_NCCL_VERSION",
        "X.Y.Z",
        "Whose orders to follow.  [default: 2.28.9]",
    ),
    _reduction_option(
        "arch",
        variable_names.ARCH_VARIABLE,
        "N",
        "Whose arithmetic to follow, as in sm_90.  [default: 90]",
    ),
)
OPTIONS = {option.name: option for option in _ALL}


def options_of(interface: Interface) -> list[Option]:
    return [option for option in _ALL if interface & option.interfaces]


def as_variables(given: Mapping[str, Any]) -> dict[str, bytes | None]:
    """The texts that take the place of variables. `given` may have other entries too."""
    return {
        option.variable: text
        for option in _ALL
        if option.variable and (text := option.text_for(given.get(option.name))) is not None
    }


def variables_for_ranks(given: Mapping[str, Any]) -> dict[str, str]:
    """Those that the ranks read for themselves."""
    read = {option.variable for option in _ALL if option.is_read_by_ranks}
    texts = as_variables(given).items()
    return {name: os.fsdecode(text) for name, text in texts if name in read and text is not None}


def export_for_ranks(given: Mapping[str, Any]) -> None:
    os.environ.update(variables_for_ranks(given))
