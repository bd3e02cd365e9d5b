"""What goes to the recorder. See parity/entry.h, which these mirror."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum


class Phase(IntEnum):
    BEFORE = 0
    RECORDED = 1
    GRADIENT = 2
    AFTER = 3


class Role(IntEnum):
    NAMED = 0
    ANONYMOUS = 1
    BYSTANDER = 2


@dataclass(frozen=True)
class Part:
    dim: int = -1
    place: int = 0
    parts: int = 1
    length: int = -1


@dataclass(frozen=True)
class Term:
    place: int = 0
    terms: int = 1
    mean: bool = False


@dataclass(frozen=True)
class Layout:
    shape: Sequence[int]
    spans: Sequence[Sequence[range]] = ()
    first: int = 0
    part: Part = field(default_factory=Part)
    term: Term = field(default_factory=Term)
    obstacle: str = ""


@dataclass
class Feed:
    samples: int = 0
    elements: int = 0
    digests: list[int] = field(default_factory=list)
    randomness: str = ""
    batch_statistics: str = ""


@dataclass(frozen=True)
class Entry:
    name: bytes
    model: int
    phase: Phase
    role: Role
    layout: Layout
    file: bytes
    line: int
    feed: Feed
