"""What the processes of `manyrank submit` or `exec` share: the nodes, and notes for each other."""

import contextlib
import dataclasses
import fcntl
import functools
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from manyrank.cluster.hosts import Host

FOLDER_VARIABLE = "MANYRANK_FOLDER"

Scheduler = Literal["slurm", "grid engine", "kubernetes", "none"]


@dataclass(frozen=True)
class Allocation:
    scheduler: Scheduler
    hosts: Sequence[Host]  # a host's ranks are its tasks, or slots
    has_asked_for_tasks: bool = False  # otherwise a node's number of slots is the site's choice
    cpus: Sequence[int] = ()  # by node, under Slurm
    variables: Sequence[dict[str, str]] = ()  # by node, for the workers of an MPIJob


class JobFolder:
    """Notes are lists of JSON values, by topic. Any process may add one at any time."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def of_this_job(cls) -> "JobFolder | None":
        path = os.environ.get(FOLDER_VARIABLE)
        return cls(Path(path)) if path else None

    def publish(self, allocation: Allocation) -> None:
        self.add("allocation", dataclasses.asdict(allocation))
        os.environ[FOLDER_VARIABLE] = str(self.path)

    def allocation(self) -> Allocation:
        return _allocation_in(self.path)

    def notice(self, text: str) -> None:
        """For the job's summary."""
        self.add("notices", text)

    def add(self, topic: str, note: object) -> int:
        """Returns the number of earlier notes."""
        with self.locked(topic), open(self.path / topic, "a+") as file:
            file.seek(0)
            count = sum(1 for _ in file)
            print(json.dumps(note), file=file)
        return count

    def notes(self, topic: str) -> list[Any]:
        with self.locked(topic), open(self.path / topic, "a+") as file:
            file.seek(0)
            return list(map(json.loads, file))

    @contextlib.contextmanager
    def locked(self, name: str) -> Iterator[None]:
        with open(self.path / f"{name}.lock", "w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield


@functools.cache
def _allocation_in(path: Path) -> Allocation:
    """It is written once, before any of the job's processes starts."""
    fields = JobFolder(path).notes("allocation")[0]
    return Allocation(**fields | {"hosts": [Host(**host) for host in fields["hosts"]]})


def submitted_job() -> JobFolder | None:
    """The folder of this process's job, if `manyrank submit` has started that."""
    folder = JobFolder.of_this_job()
    return folder if folder and folder.allocation().scheduler != "none" else None
