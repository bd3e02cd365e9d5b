"""The dumps of PyTorch's flight recorder, from the calls that our backend has recorded."""

import json
import pickle
import time
from collections.abc import Callable
from typing import Any

from manyrank.torch_compat.process_group_nccl import NCCL_VERSION
from manyrank.torch_compat.registry import Patches
from manyrank.torch_compat.state import native

NATIVE = "torch._C._distributed_c10d"
FORMAT_VERSION = "2.10"
# From torch 2.16 a dump can also be asked for by the backend's name.
BY_NAME = ("nccl2", "nccl-lazy")

PATCHES = Patches("the flight recorder must have the calls of our backend")

Entry = dict[str, Any]


def _entries(with_frames: bool) -> list[Entry]:
    """A call is discovered to be complete only now, since no watchdog runs."""
    entries: list[Entry] = native().recorded_calls(with_frames)
    now = time.time_ns()
    for entry in entries:
        is_complete = bool(entry["progress"])
        entry["state"] = "completed" if is_complete else "scheduled"
        entry["retired"] = is_complete
        entry["time_discovered_started_ns"] = None
        entry["time_discovered_completed_ns"] = now if is_complete else None
    return entries


def _statuses(entries: list[Entry]) -> dict[str, dict[str, int]]:
    statuses: dict[str, dict[str, int]] = {}
    for entry in entries:
        status = statuses.setdefault(
            str(entry["pg_id"]),
            {f"last_{step}_collective": -1 for step in ("enqueued", "started", "completed")},
        )
        number = entry["p2p_seq_id" if entry["is_p2p"] else "collective_seq_id"]
        if entry["progress"] is not None:
            status["last_enqueued_collective"] = number
        if entry["progress"]:
            status["last_completed_collective"] = number
    return statuses


def _trace(with_entries: bool, with_frames: bool, only_active: bool) -> dict[str, Any]:
    entries = _entries(with_entries and with_frames)
    trace: dict[str, Any] = {
        "version": FORMAT_VERSION,
        "comm_lib_version": ".".join(map(str, NCCL_VERSION)),
        "pg_config": {
            name: {"name": name, "desc": description, "ranks": str(ranks)}
            for name, description, ranks in native().recorded_groups()
        },
        "pg_status": _statuses(entries),
    }
    for entry in entries:
        del entry["progress"]
    if with_entries:
        trace["entries"] = [one for one in entries if not (only_active and one["retired"])]
    return trace


def dump(
    includeCollectives: bool | None = None,
    includeStackTraces: bool | None = None,
    onlyActive: bool | None = None,
) -> bytes:
    trace = _trace(
        includeCollectives is not False, includeStackTraces is not False, bool(onlyActive)
    )
    return pickle.dumps(trace, protocol=2)


def dump_json(includeCollectives: bool | None = None, onlyActive: bool | None = None) -> bytes:
    """As in PyTorch, this form has statuses as text, 0 for no time, and no empty list of calls."""
    trace = _trace(includeCollectives is not False, False, bool(onlyActive))
    for status in trace["pg_status"].values():
        status.update({key: str(number) for key, number in status.items()})
    if entries := trace.pop("entries", None):
        trace["entries"] = [
            {key: 0 if value is None else value for key, value in entry.items()}
            for entry in entries
        ]
    return json.dumps(trace).encode()


def reset() -> None:
    native().forget_recorded_calls()


@PATCHES.edit(NATIVE)
def _add_dumps(module: Any) -> None:
    """Only a CUDA build has these, and no file of torch names them."""
    module._dump_nccl_trace = dump
    module._dump_nccl_trace_json = dump_json
    module._reset_fr_recording_nccl = reset


def _serve_by_name(name: str, ours: Callable[..., Any], position: int) -> None:
    """`position` is that of the argument `backend`."""

    def choose(theirs: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        if (args[position] if len(args) > position else options.get("backend")) not in BY_NAME:
            return theirs(*args, **options)
        options.pop("backend", None)
        return ours(*args[:position], **options)

    PATCHES.wrap(f"{NATIVE}.{name}", since=(2, 16))(choose)


_serve_by_name("_dump_fr_trace", dump, 3)
_serve_by_name("_dump_fr_trace_json", dump_json, 2)
_serve_by_name("_reset_fr_trace", reset, 0)
