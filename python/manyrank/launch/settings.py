"""A job's checked settings. C++ reads the values; this module checks that Python can run them."""

import contextlib
import os
import re
import resource
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from manyrank import _core
from manyrank.build import torch_paths
from manyrank.cluster import running_ranks
from manyrank.cluster.hosts import Host
from manyrank.cluster.job_folder import FOLDER_VARIABLE
from manyrank.cluster.labels import HOST_VARIABLE, HOSTS_VARIABLE
from manyrank.cluster.mistakes import TASK_VARIABLE
from manyrank.cluster.variables import Launcher, LaunchOptions
from manyrank.gpu import card
from manyrank.gpu.real_nccl import Recipe
from manyrank.job_address import STAND_IN_PROGRAMS, STAND_INS
from manyrank.launch.options import OPTIONS, File, as_variables
from manyrank.launch.rank_logs import LogOptions
from manyrank.variable_names import (
    DEVICES_VARIABLE,
    DRY_RUN_VARIABLE,
    FORKED_RANK_VARIABLE,
    SEED_VARIABLE,
    WORLD_MEMBER_VARIABLE,
)

MAX_RANKS = 512
MAX_DRY_RANKS = 16384
MAX_THREAD_RANKS = 64
HASH_SEED_VARIABLE = "PYTHONHASHSEED"
# A job that is started inside another must not inherit these.
OUTER_JOB_VARIABLES = (
    FORKED_RANK_VARIABLE,
    WORLD_MEMBER_VARIABLE,
    FOLDER_VARIABLE,
    TASK_VARIABLE,
    HOST_VARIABLE,
    HOSTS_VARIABLE,
)


class UsageError(Exception):
    """The request makes no sense. The text says why."""


@contextlib.contextmanager
def usage_errors() -> Iterator[None]:
    """Turns the ValueError of a reader of the user's input into a UsageError."""
    try:
        yield
    except ValueError as error:
        raise UsageError(str(error)) from None


@dataclass(frozen=True)
class Settings:
    topology: _core.Topology
    report: Path | None
    timeout: float
    controls: _core.Controls
    threads: bool = False
    recipe: Recipe | None = None  # if the ranks use real NCCL
    hosts: Sequence[Host] = ()  # if the nodes have names; the topology has room for the largest
    launcher: Launcher = "torchrun"
    explore: int = 0  # seeds to try
    preload: Sequence[str] = ()  # modules that the job's host imports before it forks the ranks
    varies_hash_seeds: bool = False
    launch: LaunchOptions = field(default_factory=LaunchOptions)
    logs: LogOptions = field(default_factory=LogOptions)

    @classmethod
    def from_core(cls, core: _core.Settings) -> "Settings":
        report = Path(os.fsdecode(core.report)) if core.report else None
        return cls(core.topology, report, core.timeout, core.controls)

    @property
    def core(self) -> _core.Settings:
        """A copy of the part that C++ needs."""
        report = os.fsencode(self.report or "")
        return _core.Settings(self.topology, self.timeout, report, self.controls)

    @property
    def ranks(self) -> int:
        return sum(host.ranks for host in self.hosts) or self.topology.devices


def make_settings(
    ranks: int,
    nodes: int = 1,
    *,
    threads: bool = False,
    explore: int | None = None,
    preload: Sequence[str] = (),
    recipe: Recipe | None = None,
    hosts: Sequence[Host] = (),
    launcher: Launcher = "torchrun",
    launch: LaunchOptions | None = None,
    logs: LogOptions | None = None,
    uses_torch: bool = True,
    hidden: Sequence[str] = (),
    **options: Any,
) -> Settings:
    """Checks a request, and raises UsageError.

    `options` are those of launch/options.py that have a variable. One that is left out comes from
    its variable, unless that variable is `hidden`.
    """
    if unknown := options.keys() - {name for name, one in OPTIONS.items() if one.variable}:
        raise TypeError(f"a job has no option {min(unknown)!r}")
    _check_counts(ranks, nodes, threads, explore or 0, most_ranks(options))
    if explore:
        options["serial"] = True
    with usage_errors():
        devices = max((host.devices * nodes for host in hosts), default=ranks)
        variables = dict.fromkeys(hidden) | as_variables(options)
        core = _core.Settings.read(variables, _core.Topology(devices, nodes), ranks)
    settings = replace(
        Settings.from_core(core),
        threads=threads,
        recipe=recipe,
        hosts=hosts,
        launcher=launcher,
        launch=launch or LaunchOptions(),
        logs=logs or LogOptions(),
        explore=explore or 0,
        preload=tuple(name for names in preload for name in names.replace(",", " ").split()),
        varies_hash_seeds=core.controls.serial and not threads and _seeds_hashes(explore, options),
    )
    if recipe:
        if options.get("on") == "cpu" or settings.controls.serial or settings.controls.has_faults:
            raise UsageError("real NCCL runs on the GPU, with no --serial and no --fault")
        if settings.controls.dry_run:
            raise UsageError("a dry run uses no GPU: leave out --comm nccl")
        settings.controls.on_gpu = True
    _check_machine(settings, uses_torch)
    return settings


def is_dry_run(options: Mapping[str, Any]) -> bool:
    """For what must be known before the options are checked."""
    return bool(options.get("dry_run")) or os.environ.get(DRY_RUN_VARIABLE, "") not in ("", "0")


def most_ranks(options: Mapping[str, Any]) -> int:
    return MAX_DRY_RANKS if is_dry_run(options) else MAX_RANKS


def from_environment(command: Sequence[str] = ()) -> Settings:
    """For the job that MANYRANK_DEVICES asks for. Claims its output files, as claim_outputs()."""
    with usage_errors():
        settings = Settings.from_core(_core.Settings.for_own_job([*map(os.fsencode, command)]))
    try:
        _check_machine(settings, uses_torch=True)
    except UsageError as error:
        raise UsageError(f"with {DEVICES_VARIABLE}={settings.ranks}: {error}") from None
    return settings


def refuse_serial(settings: Settings) -> Settings:
    """For a job whose ranks another program starts, since those cannot be run one at a time."""
    with usage_errors():
        settings.core.refuse_serial()
    return settings


def claim_outputs(
    command: Sequence[File], options: Mapping[str, Any], hidden: Sequence[str] = ()
) -> None:
    """Refuses outputs that would replace the user's files, and voids an earlier run's.

    Call it before any other check. `command` has the words that may name the user's files. The
    other arguments are those of make_settings().
    """
    with usage_errors():
        variables = dict.fromkeys(hidden) | as_variables(options)
        _core.claim_outputs(variables, [*map(os.fsencode, command)])


def publish_job(server: str, settings: Settings) -> None:
    """Makes this process and its descendants part of the job, once they import torch."""
    os.environ.update(settings.core.address_at(server).variables())
    os.environ["MANYRANK_PYTHON"] = sys.executable
    if settings.controls.dry_run:
        os.environ[DRY_RUN_VARIABLE] = "1"
    running_ranks.publish(settings.controls.running_ranks)
    if settings.controls.on_gpu:
        card.hide_others()
    else:
        os.environ["PATH"] = os.pathsep.join(
            dict.fromkeys([STAND_IN_PROGRAMS, *os.get_exec_path()])
        )
    for name in ("TORCH_DEVICE_BACKEND_AUTOLOAD", *OUTER_JOB_VARIABLES):
        os.environ.pop(name, None)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, dict.fromkeys([STAND_INS, *paths])))


def has_cuda_torch() -> bool:
    try:
        version = (torch_paths.torch_root() / "version.py").read_text()
    except (ModuleNotFoundError, OSError):
        return False
    return bool(re.search(r"^cuda\b.*= *['\"]\d", version, re.MULTILINE))


def require_cuda_torch() -> None:
    if not has_cuda_torch():
        raise UsageError("--on gpu needs a CUDA build of torch, but this one is for the CPU")


def _seeds_hashes(explore: int | None, options: Mapping[str, Any]) -> bool:
    """A run with a given seed may be a replay. On a cluster too, the variable fixes the hashes."""
    has_seed = options.get("seed") not in (None, "") or bool(os.environ.get(SEED_VARIABLE))
    is_fixed = os.environ.get(HASH_SEED_VARIABLE, "").isdecimal()
    return (bool(explore) or has_seed) and not is_fixed


def _check_counts(ranks: int, nodes: int, threads: bool, explore: int, most: int) -> None:
    """Python ranks have tighter limits than C++ ranks, which can be thousands of fibers."""
    if not isinstance(ranks, int) or not 1 <= ranks <= most:
        raise UsageError(f"a job has from 1 to {most} ranks or devices, not {ranks!r}")
    if threads and ranks > MAX_THREAD_RANKS:
        raise UsageError(f"at most {MAX_THREAD_RANKS} ranks can be threads, not {ranks}")
    if not isinstance(nodes, int) or not 1 <= nodes <= ranks:
        raise UsageError(f"{ranks} ranks need from 1 to {ranks} nodes, not {nodes}")
    if not isinstance(explore, int) or explore < 0:
        raise UsageError(f"explore must be a number of seeds, not {explore!r}")


def _check_machine(settings: Settings, uses_torch: bool) -> None:
    # The host process holds each rank's socket and memory. For a rank that uses torch, it may also
    # hold two outputs, a result and a connection to the store.
    # A dry run starts few of the ranks above the limit, unless it is told to.
    needed = min(settings.ranks, MAX_RANKS) * (6 if uses_torch else 2) + 32
    if 0 <= (limit := resource.getrlimit(resource.RLIMIT_NOFILE)[1]) < needed:
        raise UsageError(
            f"{settings.ranks} ranks need {needed} open files, but the hard limit is {limit}. Raise"
            f" it with `ulimit -Hn {needed}` as root, or `docker run --ulimit nofile={needed}`."
        )
    if settings.controls.on_gpu:
        _check_gpu(settings, uses_torch)


def _check_gpu(settings: Settings, uses_torch: bool) -> None:
    if settings.threads:
        raise UsageError("on the GPU, Python ranks are processes: leave out --threads")
    if uses_torch and settings.controls.has_oom_fault:
        raise UsageError("on the GPU, PyTorch's allocations cannot be made to fail: use --memory")
    try:
        card.find()
    except ValueError as error:
        raise UsageError(
            f"{error}. Without one, manyrank runs on the CPU, over the fake."
        ) from None
    if uses_torch and not card.is_emulated():
        require_cuda_torch()
