"""Proves that a launcher or a rank of a submitted job waits for peers that nothing will start."""

import contextlib
import dataclasses
import os
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass

import psutil

from manyrank.cluster import mistakes
from manyrank.cluster.commands import is_python_launcher
from manyrank.cluster.job_folder import JobFolder, submitted_job
from manyrank.cluster.wording import counted

LOOK_SECONDS = 1.0
# A shell may be between two commands, so the same processes must be seen this often.
LOOKS = 4
# These start a process at once or never, as the launchers do.
SHELLS = re.compile(r"^(\S*/)?(\w*sh|timeout)( |$)|^\S+ \S*/program\.py |/submit/programs/")
# These start none.
BYSTANDERS = re.compile(r"^(\S*/)?(tee|cat|tail|grep|sed|awk)\b|resource_tracker|nvidia.smi")


@dataclass(frozen=True)
class Arrival:
    meeting: str  # equal for those that are to meet
    needed: int
    who: str  # such as "torchrun"
    noun: str  # for the peers, such as "node"
    process: int = 0
    is_waiting: bool = True


def arrive(arrival: Arrival) -> Callable[[], object]:
    """Returns what to call when the wait is over."""
    if arrival.needed < 2 or not (folder := submitted_job()):
        return lambda: None
    note = dataclasses.asdict(arrival) | {"process": os.getpid()}
    folder.add("arrivals", note)
    return lambda: folder.add("arrivals", note | {"is_waiting": False})


def watch(folder: JobFolder, stop: threading.Event) -> None:
    """Runs in a thread of the job's host."""
    seen, looks = None, 0
    while not stop.wait(LOOK_SECONDS):
        now = None
        with contextlib.suppress(psutil.Error):
            now = _stuck(folder)
        seen, looks = now, looks + 1 if now == seen else 1
        if now and looks == LOOKS:
            _report(*now[:2], nodes=len(folder.allocation().hosts))


def _stuck(folder: JobFolder) -> tuple[Arrival, int, set[psutil.Process]] | None:
    """One who waits, the number who have come, and the job's processes."""
    arrivals = {note["process"]: Arrival(**note) for note in folder.notes("arrivals")}
    if not any(arrival.is_waiting for arrival in arrivals.values()):
        return None
    processes = {
        process
        for process in psutil.Process().children(recursive=True)
        if process.status() != psutil.STATUS_ZOMBIE
    }
    arrived = {process for process in processes if process.pid in arrivals}
    # A launcher's wait is over once it has ranks, which must arrive for themselves.
    hosts_ranks = {one for one in arrived if arrivals[one.pid].noun == "node"}
    helpers = {child for one in arrived - hosts_ranks for child in one.children(recursive=True)}
    parents = {process.ppid() for process in processes}
    for process in processes - arrived - helpers:
        words = process.cmdline()
        if process.pid in parents:
            may_start_more = not (SHELLS.search(" ".join(words)) or is_python_launcher(words))
        else:
            may_start_more = not BYSTANDERS.search(" ".join(words))
        if may_start_more:
            return None
    present = [arrivals[process.pid] for process in sorted(arrived, key=lambda one: one.pid)]
    for arrival in present:
        count = sum(other.meeting == arrival.meeting for other in present)
        # Once another launch has ended, the script may start the missing peer.
        is_alone = all(other.is_waiting or other.meeting == arrival.meeting for other in present)
        if arrival.is_waiting and is_alone and count < arrival.needed:
            return arrival, count, processes
    return None


def _report(arrival: Arrival, count: int, nodes: int) -> None:
    mistakes.report(
        f"{arrival.who} waits for {counted(arrival.needed, arrival.noun)}, but only {count}"
        f" {'has' if count == 1 else 'have'} come, and nothing in the job is left to start another",
        f"The job has {counted(nodes, 'node')}. Start as many as it waits for, and give them all"
        " one address, port and id.",
    )
