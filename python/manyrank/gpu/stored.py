"""What both kinds of recording share: JSON with a kind, a format number and a checksum."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

NCCL_KIND = "manyrank conform"
TORCH_KIND = "manyrank torch"


class BadRecording(Exception):
    """The text names the file and the reason."""


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a draft to write. An older file stays whole until the new one is."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write(path: Path, content: dict[str, Any]) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps(content | {"checksum": _checksum(content)}, indent=0) + "\n")


def kind_of(path: Path) -> object:
    return _parsed(path).get("kind")


def read(path: Path, kind: str, newest_format: int) -> dict[str, Any]:
    content = _parsed(path)
    if content.get("kind") != kind:
        raise BadRecording(f"{path} is no recording of `{kind}`")
    if isinstance(content.get("format"), int) and content["format"] > newest_format:
        raise BadRecording(
            f"{path} has format {content['format']}, but this manyrank reads up to"
            f" {newest_format}: upgrade it"
        )
    if content.pop("checksum", None) != _checksum(content):
        raise BadRecording(f"{path} is damaged: its checksum does not match")
    return content


def _parsed(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise BadRecording(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise BadRecording(f"{path} is damaged, or no recording: {error}") from None
    return content if isinstance(content, dict) else {}


def _checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
