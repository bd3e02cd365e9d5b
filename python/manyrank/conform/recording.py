"""The file that `manyrank conform` writes. docs/gpu.md describes its format."""

import dataclasses
import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from manyrank.conform.cases import Case

KIND = "manyrank conform"
FORMAT = 1
MOST_RANKS = 32  # NCCL's log cuts longer rings short


class BadRecording(Exception):
    """The text names the file and the reason."""


@dataclass(frozen=True)
class World:
    ranks: int
    ring: list[int]
    digests: dict[str, str]  # by the name of the case


@dataclass(frozen=True)
class Recording:
    source: str  # "nccl", or "manyrank" if the fake was in its place
    nccl: str
    gpu: str
    architecture: int
    buffer_bytes: int
    worlds: list[World]

    def write(self, path: Path) -> None:
        """An older file stays whole until the new one is."""
        content = {"kind": KIND, "format": FORMAT} | dataclasses.asdict(self)
        draft = path.with_name(f".{path.name}.{os.getpid()}")
        try:
            draft.write_text(
                json.dumps(content | {"checksum": _checksum(content)}, indent=0) + "\n"
            )
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    @classmethod
    def read(cls, path: Path) -> "Recording":
        try:
            content = json.loads(path.read_bytes())
        except OSError as error:
            raise BadRecording(f"cannot read {path}: {error.strerror}") from None
        except (ValueError, RecursionError) as error:
            raise BadRecording(f"{path} is damaged, or no recording: {error}") from None
        if not isinstance(content, dict) or content.get("kind") != KIND:
            raise BadRecording(f"{path} is no recording of `manyrank conform`")
        if isinstance(content.get("format"), int) and content["format"] > FORMAT:
            raise BadRecording(
                f"{path} has format {content['format']}, but this manyrank reads up to {FORMAT}:"
                " upgrade it"
            )
        if content.pop("checksum", None) != _checksum(content):
            raise BadRecording(f"{path} is damaged: its checksum does not match")
        try:
            return _checked(content)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise BadRecording(f"{path} is damaged: {error}") from None


def _checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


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
    return Recording(
        source, nccl, gpu, int(content["architecture"]), int(content["buffer_bytes"]), worlds
    )
