"""The file that `manyrank conform` writes. docs/recordings.md describes its format."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from manyrank.gpu import stored
from manyrank.gpu.conform.cases import Case
from manyrank.gpu.stored import BadRecording

__all__ = ["FORMAT", "KIND", "MOST_RANKS", "BadRecording", "Recording", "World"]

KIND = stored.NCCL_KIND
FORMAT = 2
MOST_RANKS = 32  # NCCL's log cuts longer rings short


@dataclass(frozen=True)
class World:
    ranks: int
    ring: list[int]
    digests: dict[str, str]  # by the name of the case
    problems: str = ""  # why it is not complete
    failures: dict[str, str] = field(default_factory=dict)  # why a case has no digest


@dataclass(frozen=True)
class Recording:
    source: str  # "nccl", or "manyrank" if the fake was in its place
    nccl: str
    gpu: str
    architecture: int
    buffer_bytes: int
    worlds: list[World]
    format: int = FORMAT  # in format 1, digests cover the payloads of float64 NaNs

    def write(self, path: Path) -> None:
        stored.write(path, {"kind": KIND, "format": self.format} | dataclasses.asdict(self))

    @classmethod
    def read(cls, path: Path) -> "Recording":
        content = stored.read(path, KIND, FORMAT)
        try:
            return _checked(content)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise BadRecording(f"{path} is damaged: {error}") from None


def _checked(content: dict[str, Any]) -> Recording:
    worlds = [World(**world) for world in content["worlds"]]
    if not worlds or not all(world.digests for world in worlds):
        raise ValueError("it has no cases")
    for world in worlds:
        if not 2 <= world.ranks <= MOST_RANKS or sorted(world.ring) != list(range(world.ranks)):
            raise ValueError(f"{world.ring} is no ring of {world.ranks} ranks")
        for name in world.digests:
            Case.named(name)
    source, nccl, gpu = (str(content[name]) for name in ("source", "nccl", "gpu"))
    architecture, buffer_bytes, format = (
        int(content[name]) for name in ("architecture", "buffer_bytes", "format")
    )
    return Recording(source, nccl, gpu, architecture, buffer_bytes, worlds, format)
