"""What PyTorch did on a GPU, and how the virtual device differs. See docs/recordings.md."""

import dataclasses
import math
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from manyrank.gpu import processes, stored
from manyrank.gpu.batch import Batch, Json

FORMAT = 1
# Each is a module of manyrank.gpu.probes, and runs in a process of its own.
SECTIONS = ("random_numbers", "peaks", "syncs", "op_rules", "collective_rules", "device_asserts")
WORKER = "manyrank.gpu.probes"
START_SECONDS = 600  # on the virtual device, the first start compiles
PROBE_SECONDS = 40
REPLAY_SECONDS = 1200


class ReplayError(Exception):
    """The virtual device could not be asked."""


@dataclass(frozen=True)
class TorchRecording:
    source: str  # "gpu", or "manyrank" if the virtual device was in its place
    machine: Json
    sections: dict[str, dict[str, Json]]  # by section and probe; a failed one has only "failure"

    def write(self, path: Path) -> None:
        stored.write(path, {"kind": stored.TORCH_KIND, "format": FORMAT} | dataclasses.asdict(self))

    @classmethod
    def read(cls, path: Path) -> "TorchRecording":
        content = stored.read(path, stored.TORCH_KIND, FORMAT)
        try:
            sections = {
                section: {name: dict(result) for name, result in probes.items()}
                for section, probes in content["sections"].items()
            }
            if not sections or not all(sections.values()):
                raise ValueError("it has no probes")
            if unknown := sections.keys() - set(SECTIONS):
                raise ValueError(f"there is no section {min(unknown)!r}")
            return cls(str(content["source"]), dict(content["machine"]), sections)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise stored.BadRecording(f"{path} is damaged: {error}") from None


def batch_for(section: str | None, is_virtual: bool) -> Batch:
    """With no section, the worker only describes the machine."""
    command = (
        processes.on_virtual_devices(1, [sys.executable, "-m", WORKER])
        if is_virtual
        else processes.from_this_package(WORKER)
    )
    return Batch(command, {"section": section}, START_SECONDS, PROBE_SECONDS)


def differences(recording: TorchRecording) -> Iterator[tuple[str, str]]:
    """Runs the recorded probes on the virtual device. Yields "section/probe" and what differs."""
    with tempfile.TemporaryDirectory(prefix="manyrank-replay-") as scratch:
        for section, probes in recording.sections.items():
            batch = batch_for(section, is_virtual=True)
            outcome = batch.run(Path(scratch, section), REPLAY_SECONDS, list(probes))
            if outcome.trouble:
                raise ReplayError(f"cannot replay {section}: {outcome.trouble}")
            for name, recorded in probes.items():
                if text := difference(
                    recorded, outcome.results.get(name), outcome.failures.get(name)
                ):
                    yield f"{section}/{name}", text


def difference(recorded: Json, ours: Json | None, our_failure: str | None) -> str:
    """Empty if the results agree. A probe that failed on either side agrees with nothing."""
    if "failure" in recorded:
        return f"it was not recorded ({recorded['failure']})"
    if ours is None:
        return f"it failed here ({our_failure})"
    tolerance = recorded.get("tolerance", 0)
    return "; ".join(
        f"{key} is {_shown(ours.get(key))} here, and {_shown(value)} in the recording"
        for key, value in recorded.items()
        if key not in ("notes", "tolerance") and not _agree(value, ours.get(key), tolerance)
    )


def _agree(recorded: Any, ours: Any, tolerance: float) -> bool:
    if isinstance(recorded, list) and isinstance(ours, list) and len(recorded) == len(ours):
        return all(_agree(*pair, tolerance) for pair in zip(recorded, ours, strict=True))
    if isinstance(recorded, float) and isinstance(ours, float):
        return math.isclose(recorded, ours, rel_tol=tolerance, abs_tol=tolerance)
    return bool(recorded == ours)


def _shown(value: Any) -> str:
    text = str(value)
    return text if len(text) <= 48 else f"{text[:45]}..."
