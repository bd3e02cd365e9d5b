"""All that only a GPU can show, on a machine with CUDA, CMake and PyTorch but no network.

With MANYRANK_CARD=virtual it rehearses on the emulated GPU, with the fake in NCCL's place.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "python"))

from manyrank.gpu import (  # noqa: E402
    card,
    processes,
    schedule,
)

KIT = ROOT / ".gpu-kit"
LOG = "gpu-check.log"
SECONDS_IN_ALL = 570
SECONDS_TO_SAVE = 10  # what the recorder gets beyond its own limit
LEAST_SHARE_OF_COPY = 0.85
MANYRANK = (sys.executable, "-m", "manyrank")
# The steps in order, each with its part of SECONDS_IN_ALL. What comes last is worth least.
SHARES = {
    "recording": 240,
    "build": 110,
    "replay": 10,
    "C++ ranks": 15,
    "kernel bandwidth": 10,
    "Python ranks": 50,
    "3D example": 35,
    "parity with NCCL": 35,
    "compute-sanitizer": 25,
    "Triton": 20,
    "NCCL's bandwidth": 20,
}

Word = str | int | float | Path


class Failure(Exception):
    """One line, for the table."""


@dataclass(frozen=True)
class Row:
    step: str
    passed: bool
    seconds: float
    text: str

    def __str__(self) -> str:
        verdict = "ok" if self.passed else "FAILED"
        return f"  {self.step:18} {verdict:6} {self.seconds:4.0f} s  {self.text}"


class Commands:
    """Runs commands until a deadline, and appends all their output to one log."""

    def __init__(self, log: Path) -> None:
        self._log = log
        self.environment = dict(os.environ)
        self.deadline = 0.0

    def note(self, text: str) -> None:
        print(text, flush=True)
        self._append(f"{text}\n".encode())

    def call(self, *words: Word) -> str:
        """Returns the last line of standard output, and shows the output's end on a failure."""
        command, seconds = list(map(str, words)), self.deadline - time.monotonic()
        if seconds <= 0:
            raise Failure("no time was left for it")
        self._append(os.fsencode(f"$ {shlex.join(command)}\n"))
        with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
            try:
                with processes.running(command, out, err, self.environment, ROOT) as process:
                    trouble = f"status {status}" if (status := process.wait(seconds)) else ""
            except subprocess.TimeoutExpired:
                trouble = f"it has not ended in {seconds:.0f} s"
            finally:
                out.seek(0)
                err.seek(0)
                texts = [processes.excerpt(file.read()) for file in (out, err)]
                self._append(b"".join(texts))
        lines, errors = (text.decode(errors="replace").splitlines() for text in texts)
        if trouble:
            print(*lines[-15:], *errors[-15:], sep="\n", flush=True)
            raise Failure(f"{trouble}; see {self._log.name}")
        return lines[-1] if lines else ""

    def _append(self, data: bytes) -> None:
        with open(self._log, "ab") as log:
            log.write(data)


class Check:
    def __init__(self, commands: Commands, out: Path, kept: Path, is_rehearsal: bool) -> None:
        self._commands, self._call = commands, commands.call
        self._out, self._kept, self._is_rehearsal = out, kept, is_rehearsal
        self._build = kept / "native"
        self._recorded: set[Path] = set()
        self._is_installed = False
        self._steps: dict[str, Callable[[], str]] = {
            "recording": self.record,
            "build": self.build,
            "replay": self.replay,
            "C++ ranks": lambda: self._call(self._test_program()),
            "kernel bandwidth": self.bandwidth,
            "Python ranks": self.python_ranks,
            "3D example": self.example,
            "parity with NCCL": self.parity,
            "compute-sanitizer": self.sanitize,
            "Triton": self.triton,
            "NCCL's bandwidth": self.nccl_bandwidth,
        }

    def run(self, chosen: set[str], seconds: float) -> Iterator[Row]:
        """The steps after the build need it, so it may take their time too."""
        end = time.monotonic() + seconds
        shares = {name: share for name, share in SHARES.items() if name in chosen}
        for name, limit in schedule.limits(shares, end):
            self._commands.note(f"== {name}")
            start = time.monotonic()
            self._commands.deadline = end if name == "build" else start + limit
            try:
                if name not in ("recording", "build") and not self._is_installed:
                    raise Failure("it needs the build")
                passed, text = True, self._steps[name]()
            except (Failure, OSError, ValueError) as error:
                passed, text = False, str(error)
            yield Row(name, passed, time.monotonic() - start, text)

    def record(self) -> str:
        seconds = self._commands.deadline - time.monotonic() - SECONDS_TO_SAVE
        script, older = ROOT / "scripts/record_gpu.py", set(self._out.glob("*.nccl.json"))
        try:
            return self._call(sys.executable, script, "--seconds", round(seconds), self._out)
        finally:
            self._recorded = set(self._out.glob("*.nccl.json")) - older

    def build(self) -> str:
        environment, site = self._commands.environment, self._kept / "site"
        environment["MANYRANK_CACHE"] = str(self._kept / "cache")
        for name, folder in {"PYTHONPATH": site, "CMAKE_PREFIX_PATH": KIT}.items():
            environment[name] = os.pathsep.join(filter(None, [str(folder), os.getenv(name)]))
        settings = [f"build-dir={self._build}", "cmake.define.MANYRANK_TESTING=ON"]
        settings += ["cmake.define.MANYRANK_FIBERS=OFF", "cmake.define.MANYRANK_CUDA=ON"]
        # The torch module is compiled apart, so that its failure leaves the C++ steps standing.
        settings += ["cmake.define.MANYRANK_PREBUILT=OFF"]
        pip = "-m pip install --verbose --upgrade --no-index --no-deps --no-build-isolation".split()
        pip += [f"--config-settings={setting}" for setting in settings]
        self._call(sys.executable, *pip, "--target", site, ROOT)
        self._is_installed = True
        programs = self._test_program(), self._bandwidth_program()
        for program in programs:  # so that no step runs one from an earlier try
            program.unlink(missing_ok=True)
        try:
            self._call("cmake", "--build", self._build, "--target", *(p.name for p in programs))
        finally:  # the Python steps need only this
            self._call(
                sys.executable, "-c", "import manyrank.build.extension as e; e.ensure_built()"
            )
        return f"the package, its kernels and the tests, in {self._kept}"

    def replay(self) -> str:
        recordings = sorted(self._recorded or self._out.glob("*.nccl.json"))
        if not recordings:
            raise Failure("there is no recording of NCCL")
        for recording in recordings:
            self._call(*MANYRANK, "conform", "--replay", "--all", recording)
        return f"the fake equals {', '.join(path.name for path in recordings)}"

    def bandwidth(self) -> str:
        kernel, copy = map(float, self._call(self._bandwidth_program(), self._mebibytes()).split())
        text = f"{kernel * 1e3:.3f} ms at 8 x {self._mebibytes()} MiB"
        text += f", {copy / kernel:.0%} of a copy's speed"
        if copy / kernel < LEAST_SHARE_OF_COPY and not self._is_rehearsal:
            raise Failure(f"{text}; the target is {LEAST_SHARE_OF_COPY:.0%}")
        return text

    def nccl_bandwidth(self) -> str:
        words = ["run", "-n", "8", "--comm", "nccl", "bench/all_reduce.py"]
        seconds = float(self._call(*MANYRANK, *words, self._mebibytes() << 20))
        return f"{seconds * 1e3:.3f} ms for the same all-reduce, with 8 processes taking turns"

    def python_ranks(self) -> str:
        words = ["-q", "-p", "no:cacheprovider", "--manyrank-on=gpu", "tests/gpu/test_ranks.py"]
        return self._call(sys.executable, "-m", "pytest", *words)

    def example(self) -> str:
        words = ["run", "-n", "8", "--on", "gpu", "examples/parallel3d.py", "--dtype", "float64"]
        return self._call(*MANYRANK, *words).rpartition(": ")[2]

    def parity(self) -> str:
        words = ["parity", "-n", "3", "--against", "nccl", "tests/gpu/train.py"]
        self._call(*MANYRANK, *words)
        return "DDP on 3 ranks is equal, bit for bit"

    def sanitize(self) -> str:
        self._require_gpu()
        tool = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
        return self._call(tool, "--error-exitcode=1", self._test_program(), "short")

    def triton(self) -> str:
        self._require_gpu()
        return self._call(*MANYRANK, "run", "-n", 2, "--on", "gpu", "tests/gpu/triton_ranks.py")

    def _require_gpu(self) -> None:
        if self._is_rehearsal:
            raise Failure("it cannot be rehearsed")

    def _mebibytes(self) -> int:
        return 1 if self._is_rehearsal else 64

    def _bandwidth_program(self) -> Path:
        return self._build / "bench/manyrank_gpu_bandwidth"

    def _test_program(self) -> Path:
        return self._build / f"tests/gpu/manyrank_{'played_' * self._is_rehearsal}gpu_test"


def pack() -> None:
    tool = shutil.which("micromamba") or shutil.which("mamba") or shutil.which("conda")
    if tool is None:
        sys.exit("--pack needs micromamba, mamba or conda")
    shutil.rmtree(KIT, ignore_errors=True)
    words = "create --yes --quiet --no-deps --override-channels --channel conda-forge"
    subprocess.run(
        [tool, *words.split(), "--prefix", KIT, "libhwy", "fmt", "nlohmann_json"], check=True
    )
    print(f"Take {KIT.name} along with the checkout.")


def main() -> int:
    parser = argparse.ArgumentParser("./dev gpu-check", description=__doc__)
    parser.add_argument("--out", type=Path, help="for the recordings and all logs (recordings/)")
    parser.add_argument(
        "--build", type=Path, default=ROOT / "build/gpu-check", help="kept for the next try"
    )
    parser.add_argument("--only", action="append", metavar="STEP", help="this step, and the build")
    parser.add_argument(
        "--pack", action="store_true", help="where there is a network: fetch the C++ libraries"
    )
    asked = parser.parse_args()
    if asked.pack:
        pack()
        return 0
    chosen = {"build", *(asked.only or SHARES)}
    if unknown := chosen - SHARES.keys():
        parser.error(f"there is no step {min(unknown)!r}. The steps are: {', '.join(SHARES)}")
    if "recording" in chosen:
        chosen.add("replay")
    try:
        gpu = card.find()
    except ValueError as error:
        print(str(error).removeprefix("there is "))
        return 1

    is_rehearsal, kept = card.is_played(), asked.build.absolute()
    out = (asked.out or (kept / "rehearsal" if is_rehearsal else ROOT / "recordings")).absolute()
    commands = Commands(out / LOG)
    try:
        out.mkdir(parents=True, exist_ok=True)
        commands.note(f"Checking {gpu.name} (sm_{gpu.architecture}), with the results in {out}")
    except OSError as error:
        parser.error(f"cannot write to the folder {out}: {error.strerror}")
    processes.exit_on_stop_signals()
    seconds = SECONDS_IN_ALL * (3 if is_rehearsal else 1)
    rows = list(Check(commands, out, kept, is_rehearsal).run(chosen, seconds))
    commands.note("\n".join([f"\nOn {gpu.name} (sm_{gpu.architecture}):", *map(str, rows)]))
    return 0 if all(row.passed for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
