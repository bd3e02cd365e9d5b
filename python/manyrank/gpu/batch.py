"""Runs a list of items in a worker process, so that one that crashes or hangs costs only itself.

The worker starts in a folder of its own. It reads `request.json` there, and appends lines of JSON
to `results.jsonl`: first the names of the items that it will run, and then one line for each.
"""

import json
import os
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from manyrank.gpu import processes

Json = dict[str, Any]

REQUEST, RESULTS, OUTPUT = "request.json", "results.jsonl", "output.log"
POLL_SECONDS = 0.02


class Reporter:
    """The worker's side."""

    def __init__(self) -> None:
        self.request: Json = json.loads(Path(REQUEST).read_text())

    def begin(self, items: Sequence[str], about: Json) -> list[str]:
        """Returns the items to run: all that the worker has, unless the request names some."""
        chosen = list(self.request["items"] or items)
        self._write({"items": chosen, "about": about})
        return chosen

    def result(self, name: str, result: Any, raw: Any = None, is_last: bool = False) -> None:
        """`raw` is only kept in the file. `is_last` asks for a new worker for the next item."""
        self._write({"name": name, "result": result, "raw": raw, "is_last": is_last})

    def failure(self, name: str, why: str, is_last: bool = False) -> None:
        self._write({"name": name, "failure": why, "is_last": is_last})

    def _write(self, line: Json) -> None:
        with open(RESULTS, "a") as file:
            file.write(json.dumps(line) + "\n")


@dataclass
class Outcome:
    about: Json = field(default_factory=dict)  # what the first worker said of itself
    results: Json = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    trouble: str = ""  # why some items were never tried
    has_stalled: bool = False

    def problems(self) -> str:
        """One line, which is empty if every item has a result."""
        parts = [self.trouble] if self.trouble else []
        for name, why in list(self.failures.items())[:1]:
            parts.append(f"{len(self.failures)} failed, first {name!r}: {why}")
        return "; ".join(parts)


@dataclass(frozen=True)
class Batch:
    command: Sequence[str]
    request: Mapping[str, Any]
    start_seconds: float  # for a worker to name its items
    item_seconds: float
    # After a crash or a hang, the other items of that kind go last, since they may do the same.
    kind_of: Callable[[str], str] = str

    def run(self, folder: Path, seconds: float, items: Sequence[str] = ()) -> Outcome:
        """Runs `items`, or all that the worker has. Each worker's files stay under `folder`."""
        outcome, deadline = Outcome(), time.monotonic() + seconds
        pending, workers = list(items), 0
        while time.monotonic() < deadline:
            workers += 1
            own = folder / f"worker-{workers}"
            own.mkdir(parents=True)
            (own / REQUEST).write_text(json.dumps({**self.request, "items": pending}))
            pending = self._run_worker(own, deadline, outcome, pending)
            if not pending or outcome.trouble:
                return outcome
        outcome.trouble, outcome.has_stalled = "the time limit was reached", True
        return outcome

    def _run_worker(
        self, folder: Path, deadline: float, outcome: Outcome, pending: list[str]
    ) -> list[str]:
        """Returns the items that are left."""
        has_begun = False
        (folder / RESULTS).touch()
        environment = os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
        with (
            open(folder / OUTPUT, "wb") as log,
            processes.running(self.command, log, log, environment, folder) as process,
        ):
            for line in self._lines(folder / RESULTS, process, deadline):
                if "items" in line:
                    has_begun, pending = True, line["items"]
                    outcome.about = outcome.about or line["about"]
                    continue
                pending.remove(line["name"])
                if "failure" in line:
                    outcome.failures[line["name"]] = line["failure"]
                else:
                    outcome.results[line["name"]] = line["result"]
                if line["is_last"]:
                    return pending
            status = process.poll()
        if has_begun and not pending:
            return []
        outcome.has_stalled |= status is None
        if status is not None:
            why = f"the worker ended with status {status}: {_last_error(folder / OUTPUT)}"
        elif time.monotonic() >= deadline:
            outcome.trouble = f"the time limit was reached {'at' if has_begun else 'before'} "
            outcome.trouble += repr(pending[0]) if has_begun else "the worker had started"
            return pending
        else:
            why = f"no answer in {self.item_seconds if has_begun else self.start_seconds:g} s"
        if not has_begun:
            outcome.trouble = why
            return pending
        culprit, *others = pending
        outcome.failures[culprit] = why
        return sorted(others, key=lambda name: self.kind_of(name) == self.kind_of(culprit))

    def _lines(
        self, path: Path, process: "subprocess.Popen[bytes]", deadline: float
    ) -> Iterator[Json]:
        """Stops when the worker has ended, has been silent for too long, or time is up."""
        patience, unfinished = time.monotonic() + self.start_seconds, b""
        with open(path, "rb") as file:
            while True:
                is_over = process.poll() is not None or time.monotonic() >= min(patience, deadline)
                *lines, unfinished = (unfinished + file.read()).split(b"\n")
                yield from map(json.loads, lines)
                if lines:
                    patience = time.monotonic() + self.item_seconds
                elif is_over:
                    return
                time.sleep(POLL_SECONDS)


def _last_error(log: Path) -> str:
    """The last line that names an error, or else the last line."""
    lines = log.read_text(errors="replace").strip().splitlines() or ["it wrote nothing"]
    return [lines[-1], *(line for line in lines if "error" in line.lower())][-1].strip()[:300]
