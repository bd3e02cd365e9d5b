"""Between caller and server: a Request and a terminal, then any Output, then the Answer."""

from dataclasses import dataclass, field
from typing import Any

from manyrank.launch.options import Backend


@dataclass(frozen=True)
class Request:
    ranks: int
    options: dict[str, Any]  # for make_settings
    backend: Backend
    on_gpu: bool  # from the options or the environment
    function: bytes
    environment: dict[str, str]
    folder: str
    path: list[str]
    sources: dict[str, Any]  # of code that has no file, as linecache keeps it
    preload: tuple[str, ...]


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
    trouble: str = ""  # an error of the server itself, or a file that it cannot write
    seed: int = 0  # of the last run
