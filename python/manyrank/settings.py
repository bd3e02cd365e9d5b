"""What the user asks of a job, and how its processes learn of it."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

from manyrank import _core
from manyrank.activation import DEVICES_VARIABLE, JOB_VARIABLE

MAX_RANKS = 512
DEFAULT_TIMEOUT = 600.0

MEMORY_VARIABLE = "MANYRANK_MEMORY"
POISON_VARIABLE = "MANYRANK_POISON"
REPORT_VARIABLE = "MANYRANK_REPORT"
TIMEOUT_VARIABLE = "MANYRANK_TIMEOUT"
NODE_VARIABLE = "MANYRANK_NODE"


class UsageError(Exception):
    """The request makes no sense. The text says why."""


@dataclass(frozen=True)
class Settings:
    topology: _core.Topology
    report: Path | None
    timeout: float


@dataclass(frozen=True)
class JobAddress:
    server: str
    devices: int
    node: int


def make_settings(
    ranks: int,
    nodes: int = 1,
    memory: str | None = None,
    report: str | None = None,
    timeout: str | None = None,
    poison: bool | None = None,
) -> Settings:
    """Checks a request. What it leaves out comes from the environment."""
    if not 1 <= ranks <= MAX_RANKS:
        raise UsageError(f"a job has from 1 to {MAX_RANKS} ranks or devices, not {ranks}")
    if not 1 <= nodes <= ranks:
        raise UsageError(f"{ranks} ranks need from 1 to {ranks} nodes, not {nodes}")
    memory = _or_variable(memory, MEMORY_VARIABLE)
    try:
        _core.check_profile()
        topology = _core.Topology(ranks, nodes)
        if memory is not None:
            topology.device_memory = _core.parse_size(memory.encode(errors="replace"))
    except ValueError as error:
        raise UsageError(str(error)) from None
    topology.poison = os.environ.get(POISON_VARIABLE) != "0" if poison is None else poison
    return Settings(
        topology,
        _writable(_or_variable(report, REPORT_VARIABLE)),
        _seconds(_or_variable(timeout, TIMEOUT_VARIABLE)),
    )


def from_environment() -> Settings:
    text = os.environ[DEVICES_VARIABLE]
    try:
        return make_settings(int(text))
    except ValueError:
        raise UsageError(f"{DEVICES_VARIABLE} must be a number of devices, not {text!r}") from None
    except UsageError as error:
        raise UsageError(f"with {DEVICES_VARIABLE}={text}: {error}") from None


def publish_job(server: str, topology: _core.Topology) -> None:
    """Makes this process and its descendants part of the job, once they import torch."""
    os.environ[JOB_VARIABLE] = f"{server}:{topology.devices_per_node}"
    os.environ[NODE_VARIABLE] = "0"
    os.environ.pop("TORCH_DEVICE_BACKEND_AUTOLOAD", None)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")


def published_job() -> JobAddress:
    server, _, devices = os.environ[JOB_VARIABLE].rpartition(":")
    return JobAddress(server, int(devices), int(os.environ.get(NODE_VARIABLE, "0")))


def _or_variable(value: str | None, variable: str) -> str | None:
    return (os.environ.get(variable) or None) if value is None else value


def _writable(name: str | None) -> Path | None:
    """Refuses now what would fail after the run."""
    if name is None:
        return None
    path = Path(name).absolute()
    if path.is_dir():
        raise UsageError(f"cannot write the report to {name!r}: it is a folder")
    if not path.parent.is_dir():
        raise UsageError(f"cannot write the report to {name!r}: there is no folder {path.parent}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UsageError(f"cannot write the report to {name!r}: permission denied")
    return path


def _seconds(text: str | None) -> float:
    try:
        seconds = DEFAULT_TIMEOUT if text is None else float(text)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise UsageError(f"the timeout must be a number of seconds, not {text!r}")
    return seconds
