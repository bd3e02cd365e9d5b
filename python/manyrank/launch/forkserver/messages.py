"""Between caller and server: a Request and a terminal, then any Output, then the Answer."""

from dataclasses import dataclass, field
from typing import Any, Literal

Backend = Literal["virtual", "nccl", "gloo"]


@dataclass(frozen=True)
class Request:
    ranks: int
    options: dict[str, Any]  # for make_settings
    backend: Backend
    function: bytes
    environment: dict[str, str]
    folder: str
    path: list[str]
    sources: dict[str, Any]  # of code that has no file, as linecache keeps it
    preload: tuple[str, ...]
    first_seed: int = 0
    seeds: int = 1  # to try, up to the first that fails


@dataclass(frozen=True)
class Output:
    rank: int
    fd: int
    data: bytes


@dataclass(frozen=True)
class Outcome:
    """How a rank's function ended. Values stay pickled, so that the server imports nothing."""

    value: bytes | None = None
    error: bytes | None = None
    traceback: str = ""
    skip: tuple[str, str] | None = None  # the function of pytest that it has called, and why


@dataclass(frozen=True)
class Answer:
    report: dict[str, Any] = field(default_factory=dict)
    outcomes: list[Outcome] = field(default_factory=list)
    trouble: str = ""  # of the server's own
    seed: int = 0  # of the last run
