"""What the user asks of a job, and how its processes learn of it."""

import math
import os
import re
import resource
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from manyrank import _core
from manyrank.activation import DEVICES_VARIABLE, JOB_VARIABLE
from manyrank.build import torch_paths
from manyrank.cluster.hosts import Host
from manyrank.cluster.variables import Launcher
from manyrank.gpu import card
from manyrank.gpu.real_nccl import Recipe

MAX_RANKS = 512
MAX_THREAD_RANKS = 64
DEFAULT_TIMEOUT = 600.0

MEMORY_VARIABLE = "MANYRANK_MEMORY"
POISON_VARIABLE = "MANYRANK_POISON"
REPORT_VARIABLE = "MANYRANK_REPORT"
TIMEOUT_VARIABLE = "MANYRANK_TIMEOUT"
NODE_VARIABLE = "MANYRANK_NODE"
SEED_VARIABLE = "MANYRANK_SEED"
ON_VARIABLE = "MANYRANK_ON"
TRACE_VARIABLE = "MANYRANK_TRACE"
HTML_VARIABLE = "MANYRANK_HTML"
# What a rank tells the processes that it starts; see torch_compat/rank_children.py.
FORKED_RANK_VARIABLE = "MANYRANK_FORKED_RANK"
WORLD_MEMBER_VARIABLE = "MANYRANK_WORLD_MEMBER"

# Modules that only a job's processes find.
STAND_INS = str(Path(__file__).parents[1] / "stand_ins" / "path")

File = str | os.PathLike[str]
Names = str | Sequence[str]


class UsageError(Exception):
    """The request makes no sense. The text says why."""


@dataclass(frozen=True)
class Settings:
    topology: _core.Topology
    report: Path | None
    timeout: float
    controls: _core.Controls
    threads: bool
    recipe: Recipe | None = None  # if the ranks use real NCCL
    hosts: Sequence[Host] = ()  # if they have names; the topology then has room for the largest
    launcher: Launcher = "torchrun"

    @property
    def ranks(self) -> int:
        return sum(host.ranks for host in self.hosts) or self.topology.devices


@dataclass(frozen=True)
class JobAddress:
    server: str
    devices: int
    node: int
    on_gpu: bool = False

    @property
    def is_on_real_card(self) -> bool:
        return self.on_gpu and not card.is_played()


def make_settings(
    ranks: int,
    nodes: int = 1,
    memory: str | int | None = None,
    report: File | None = None,
    timeout: str | float | None = None,
    poison: bool | None = None,
    silence: Names = (),
    warn: Names = (),
    fatal: Names = (),
    faults: Names = (),
    serial: bool = False,
    trace: File | None = None,
    html: File | None = None,
    threads: bool = False,
    on: str | None = None,
    recipe: Recipe | None = None,
    uses_torch: bool = True,
    hosts: Sequence[Host] = (),
    launcher: Launcher = "torchrun",
) -> Settings:
    """Checks a request. What it leaves out comes from the environment."""
    if not isinstance(ranks, int) or not 1 <= ranks <= MAX_RANKS:
        raise UsageError(f"a job has from 1 to {MAX_RANKS} ranks or devices, not {ranks!r}")
    if threads and ranks > MAX_THREAD_RANKS:
        raise UsageError(f"at most {MAX_THREAD_RANKS} ranks can be threads, not {ranks}")
    if not isinstance(nodes, int) or not 1 <= nodes <= ranks:
        raise UsageError(f"{ranks} ranks need from 1 to {ranks} nodes, not {nodes}")
    _check_file_limit(ranks, 6 if uses_torch else 2)
    memory = _or_variable(memory, MEMORY_VARIABLE)
    try:
        _core.check_profile()
        topology = _core.Topology(
            max((host.devices * nodes for host in hosts), default=ranks), nodes
        )
        controls = _core.Controls()
        for name, given in {
            "silence": silence,
            "warn": warn,
            "fatal": fatal,
            "faults": faults,
        }.items():
            items = map(os.fsencode, [given] if isinstance(given, str) else given)
            setattr(controls, name, b",".join([getattr(controls, name), *items]))
        controls.check(ranks)
        if memory is not None:
            topology.device_memory = _core.parse_size(memory.encode(errors="replace"))
    except ValueError as error:
        raise UsageError(str(error)) from None
    controls.serial |= serial
    if on not in (None, "cpu", "gpu"):
        raise UsageError(f"ranks are on 'cpu' or on 'gpu', not on {on!r}")
    if recipe and (on == "cpu" or controls.serial or controls.faults.strip(b",")):
        raise UsageError("real NCCL runs on the GPU, with no --serial and no --fault")
    controls.on_gpu = bool(recipe) or (controls.on_gpu if on is None else on == "gpu")
    if controls.on_gpu:
        _check_card(controls, threads, uses_torch)
    controls.trace = os.fsencode(
        writable("trace", trace or os.fsdecode(controls.trace) or None) or ""
    )
    controls.html = os.fsencode(writable("page", html or os.fsdecode(controls.html) or None) or "")
    topology.poison = os.environ.get(POISON_VARIABLE) != "0" if poison is None else poison
    return Settings(
        topology,
        writable("report", _or_variable(report, REPORT_VARIABLE)),
        _seconds(_or_variable(timeout, TIMEOUT_VARIABLE)),
        controls,
        threads,
        recipe,
        hosts,
        launcher,
    )


def has_cuda_torch() -> bool:
    try:
        version = (torch_paths.torch_root() / "version.py").read_text()
    except (ModuleNotFoundError, OSError):
        return False
    return bool(re.search(r"^cuda\b.*= *['\"]\d", version, re.MULTILINE))


def require_cuda_torch() -> None:
    if not has_cuda_torch():
        raise UsageError("--on gpu needs a CUDA build of torch, but this one is for the CPU")


def _check_file_limit(ranks: int, each: int) -> None:
    """The host has each rank's socket and memory, and its own ranks' output, result and store."""
    needed, limit = ranks * each + 32, resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if 0 <= limit < needed:
        raise UsageError(
            f"{ranks} ranks need {needed} open files, but the hard limit is {limit}. Raise it with"
            f" `ulimit -Hn {needed}` as root, or `docker run --ulimit nofile={needed}`."
        )


def _check_card(controls: _core.Controls, threads: bool, uses_torch: bool) -> None:
    if threads:
        raise UsageError("on the GPU, Python ranks are processes: leave out --threads")
    if uses_torch and b"oom:" in controls.faults:
        raise UsageError("on the GPU, PyTorch's allocations cannot be made to fail: use --memory")
    try:
        card.find()
    except ValueError as error:
        raise UsageError(
            f"{error}. Without one, manyrank runs on the CPU, over the fake."
        ) from None
    if uses_torch and not card.is_played():
        require_cuda_torch()


def from_environment() -> Settings:
    text = os.environ[DEVICES_VARIABLE]
    try:
        return without_seats(make_settings(int(text)))
    except ValueError:
        raise UsageError(f"{DEVICES_VARIABLE} must be a number of devices, not {text!r}") from None
    except UsageError as error:
        raise UsageError(f"with {DEVICES_VARIABLE}={text}: {error}") from None


def without_seats(settings: Settings) -> Settings:
    """For a job whose ranks another program starts."""
    if settings.controls.serial:
        raise UsageError("a serial run needs ranks that manyrank starts: use `manyrank run`")
    return settings


def publish_job(server: str, settings: Settings) -> None:
    """Makes this process and its descendants part of the job, once they import torch."""
    os.environ[JOB_VARIABLE] = f"{server}:{settings.topology.devices_per_node}"
    os.environ[ON_VARIABLE] = "gpu" if settings.controls.on_gpu else "cpu"
    if settings.controls.on_gpu:
        card.hide_others()
    os.environ[NODE_VARIABLE] = "0"
    for name in ("TORCH_DEVICE_BACKEND_AUTOLOAD", FORKED_RANK_VARIABLE, WORLD_MEMBER_VARIABLE):
        os.environ.pop(name, None)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, dict.fromkeys([STAND_INS, *paths])))


def published_job() -> JobAddress:
    server, _, devices = os.environ[JOB_VARIABLE].rpartition(":")
    node = int(os.environ.get(NODE_VARIABLE, "0"))
    return JobAddress(server, int(devices), node, os.environ.get(ON_VARIABLE) == "gpu")


def _or_variable(value: object, variable: str) -> str | None:
    return (os.environ.get(variable) or None) if value is None else str(value)


def claim_outputs(
    command: Sequence[File],
    report: File | None = None,
    trace: File | None = None,
    html: File | None = None,
) -> None:
    """Refuses outputs that would replace the user's files, and voids an earlier run's.

    What is left out comes from the environment. `command` has the words that may name files.
    """
    given = {REPORT_VARIABLE: report, TRACE_VARIABLE: trace, HTML_VARIABLE: html}
    report_path, trace_path, html_path = (
        os.fsencode(_or_variable(path, variable) or "") for variable, path in given.items()
    )
    words = [os.fsencode(word) for word in command]
    if refusal := _core.claim_outputs(report_path, trace_path, html_path, words):
        raise UsageError(os.fsdecode(refusal))


def writable(what: str, given: File | None) -> Path | None:
    """Refuses now what would fail after the run."""
    if given is None:
        return None
    name = os.fspath(given)
    path = Path(name).absolute()
    if path.is_dir():
        raise UsageError(f"cannot write the {what} to {name!r}: it is a folder")
    if not path.parent.is_dir():
        raise UsageError(f"cannot write the {what} to {name!r}: there is no folder {path.parent}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UsageError(f"cannot write the {what} to {name!r}: permission denied")
    return path


def _seconds(text: str | None) -> float:
    try:
        seconds = DEFAULT_TIMEOUT if text is None else float(text)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise UsageError(f"the timeout must be a number of seconds, not {text!r}")
    return seconds
