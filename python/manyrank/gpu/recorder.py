"""Records what real NCCL computes, and what PyTorch does on a real GPU, into three files in OUT.

It needs only this checkout, Python, torch and the GPU. With MANYRANK_CARD=virtual it rehearses on
the emulated GPU, which an installed manyrank supplies.
"""

import argparse
import itertools
import math
import os
import re
import tempfile
import time
import traceback
import zipfile
from pathlib import Path
from typing import get_args

from manyrank.gpu import card, processes, schedule, stored, torch_recording
from manyrank.gpu.batch import Json, Outcome
from manyrank.gpu.conform import one_card
from manyrank.gpu.real_nccl import Recipe

SECONDS_IN_ALL = 540
# The steps, each with its share of the time. The least valuable come last, in case time runs out.
SHARES = {
    "machine": 4,
    "nccl_3": 5,
    "random_numbers": 3,
    "peaks": 3,
    "syncs": 3,
    "op_rules": 5,
    "collective_rules": 2,
    "device_asserts": 3,
    "nccl_4": 2,
    "nccl_5": 2,
    "nccl_8": 3,
}
ENDINGS = (".nccl.json", ".torch.json", ".logs.zip")


class Recorder:
    """Saves what each step has got as soon as it ends, however it ends."""

    def __init__(self, stem: Path, scratch: Path, recipe: Recipe) -> None:
        self._nccl_file, self._torch_file, self._archive = (Path(f"{stem}{e}") for e in ENDINGS)
        self._scratch, self._recipe = scratch, recipe
        self._worlds = one_card.Worlds(self._nccl_file)
        self._machine: Json = {}
        self._sections: dict[str, dict[str, Json]] = {}

    def step(self, name: str, seconds: float) -> bool:
        """Prints a row of the table, and returns whether all was recorded."""
        start, folder = time.monotonic(), self._scratch / name
        try:
            text, problems = self._record(name, folder, seconds)
        except Exception as error:  # a fault of ours must not cost the later steps their chance
            traceback.print_exc()
            text, problems = "", f"the recorder failed: {error!r}"
        row = f"  {name:17} {'FAILED' if problems else 'ok':6} {time.monotonic() - start:4.0f} s  "
        row += "; ".join(filter(None, [text, problems]))
        print(row, flush=True)
        with open(self._scratch / "summary.txt", "a") as summary:
            print(row, file=summary)
        self._save_logs()
        return not problems

    def _record(self, name: str, folder: Path, seconds: float) -> tuple[str, str]:
        if name.startswith("nccl_"):
            ranks, library = int(name.removeprefix("nccl_")), self._machine.get("nccl_library")
            outcome = self._worlds.record(ranks, self._recipe, library, folder, seconds)
            text = f"{len(outcome.results)} cases"
        else:
            section = None if name == "machine" else name
            outcome = torch_recording.batch_for(section, card.is_emulated()).run(folder, seconds)
            self._machine = self._machine or outcome.about.get("machine", {})
            self._save_section(name, outcome)
            text = f"{len(outcome.results)} probes" if section else self._versions()
        if outcome.about.get("source") == "manyrank" and not card.is_emulated():
            return text, "manyrank answered, not the GPU: run this outside any job of manyrank's"
        return text, outcome.problems()

    def _versions(self) -> str:
        names = ("torch", "cuda", "nccl_library")
        return ", ".join(f"{n} {self._machine[n]}" for n in names if self._machine.get(n))

    def _save_section(self, name: str, outcome: Outcome) -> None:
        failed = {probe: {"failure": why} for probe, why in outcome.failures.items()}
        if outcome.results or failed:
            self._sections[name] = outcome.results | failed
            torch_recording.TorchRecording(
                outcome.about["source"], self._machine, self._sections
            ).write(self._torch_file)

    def _save_logs(self) -> None:
        """One archive, since a borrowed machine may return only a few files."""
        with (
            stored.replacing(self._archive) as draft,
            zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        ):
            for path in sorted(self._scratch.rglob("*")):
                name = str(path.relative_to(self._scratch))
                if path.suffix == ".log":
                    archive.writestr(name, processes.excerpt(path.read_bytes()))
                elif path.suffix in (".json", ".jsonl", ".txt"):
                    archive.writestr(name, path.read_bytes())


def free_stem(out: Path, gpu: str) -> Path:
    """The start of three file names that `out` does not have, so that no file is ever replaced."""
    name = re.sub(r"[^a-z0-9]+", "-", gpu.lower()).strip("-")
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(out / n for n in names if not any(os.path.lexists(out / (n + e)) for e in ENDINGS))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python3 scripts/record_gpu.py", description=__doc__)
    parser.add_argument("out", type=Path, metavar="OUT", help="a folder, which is made if need be")
    parser.add_argument(
        "--only",
        action="append",
        choices=list(SHARES),
        metavar="STEP",
        help=f"run this step, of {', '.join(SHARES)}; may be repeated",
    )
    parser.add_argument(
        "--seconds", type=float, default=SECONDS_IN_ALL, help="the limit in all (%(default)s)"
    )
    parser.add_argument(
        "--recipe",
        choices=get_args(Recipe),
        default="hosts",
        help="how NCCL's ranks share the GPU (%(default)s)",
    )
    return parser


def main() -> int:
    parser = _parser()
    asked = parser.parse_args()
    if not 0 < asked.seconds < math.inf:
        parser.error(f"--seconds must be a positive number, not {asked.seconds:g}")
    deadline = time.monotonic() + asked.seconds
    try:
        gpu = card.find()
    except ValueError as error:
        print(str(error).removeprefix("there is "))
        return 1
    try:
        asked.out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=asked.out).close()
    except OSError as error:
        parser.error(f"cannot write to the folder {asked.out}: {error.strerror}")

    card.hide_others()
    processes.exit_on_stop_signals()
    stem = free_stem(asked.out.absolute(), gpu.name)
    chosen = ("machine", *(asked.only or SHARES))
    shares = {name: share for name, share in SHARES.items() if name in chosen}
    print(f"Recording {gpu.name} (sm_{gpu.architecture}) in {stem}.*", flush=True)
    with tempfile.TemporaryDirectory(prefix="manyrank-record-") as scratch:
        recorder = Recorder(stem, Path(scratch), asked.recipe)
        passed = [recorder.step(*step) for step in schedule.limits(shares, deadline)]
    print(f"{sum(passed)} of {len(passed)} steps are complete, in {stem.name}.*")
    return 0 if all(passed) else 1
