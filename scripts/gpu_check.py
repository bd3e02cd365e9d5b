"""All that only a GPU can show, on a machine with CUDA, CMake and PyTorch but no network.

With MANYRANK_CARD=virtual it rehearses: a virtual device plays the card, and the fake plays NCCL.
"""

import argparse
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
KIT = ROOT / ".gpu-kit"
SECONDS_IN_ALL = 570
LEAST_SHARE_OF_COPY = 0.85
MANYRANK = (sys.executable, "-m", "manyrank")

Word = str | int | Path


class Failure(Exception):
    """One line, for the table."""


class Check:
    def __init__(self, scratch: Path, out: Path, is_rehearsal: bool) -> None:
        self._scratch, self._is_rehearsal = scratch, is_rehearsal
        self._out = scratch if is_rehearsal else out
        self._build = scratch / "build"
        self._deadline = time.monotonic() + SECONDS_IN_ALL * (3 if is_rehearsal else 1)
        self._environment = os.environ | {"MANYRANK_CACHE": str(scratch / "cache")}
        for name, folder in {"PYTHONPATH": scratch / "site", "CMAKE_PREFIX_PATH": KIT}.items():
            self._environment[name] = os.pathsep.join(filter(None, [str(folder), os.getenv(name)]))

    def steps(self) -> dict[str, Callable[[], str]]:
        """Each needs only the first. If time runs out, what is missing is worth least."""
        return {
            "build": self.build,
            "C++ ranks": lambda: self._call(40, self._test_program()),
            "kernel bandwidth": self.bandwidth,
            "recording": self.record,
            "Python ranks": self.python_ranks,
            "3D example": self.example,
            "parity with NCCL": self.parity,
            "compute-sanitizer": self.sanitize,
            "Triton": self.triton,
            "NCCL's bandwidth": self.nccl_bandwidth,
        }

    def build(self) -> str:
        settings = [f"build-dir={self._build}", "cmake.define.MANYRANK_TESTING=ON"]
        settings += ["cmake.define.MANYRANK_FIBERS=OFF"]
        pip = [
            sys.executable,
            "-m",
            "pip",
            "install",
            "--no-index",
            "--no-deps",
            "--no-build-isolation",
        ]
        pip += [f"--config-settings={setting}" for setting in settings]
        self._call(600, *pip, "--target", self._scratch / "site", ROOT)
        targets = ["manyrank_gpu_test", "manyrank_played_gpu_test", "manyrank_gpu_bandwidth"]
        self._call(600, "cmake", "--build", self._build, "--target", *targets)
        self._call(
            600, sys.executable, "-c", "from manyrank import extension as e; e.ensure_built()"
        )
        return "the package, its kernels and the tests"

    def bandwidth(self) -> str:
        program = self._build / "bench/manyrank_gpu_bandwidth"
        kernel, copy = map(float, self._call(30, program, self._mebibytes()).split())
        text = f"{kernel * 1e3:.3f} ms at 8 x {self._mebibytes()} MiB"
        text += f", {copy / kernel:.0%} of a copy's speed"
        if copy / kernel < LEAST_SHARE_OF_COPY and not self._is_rehearsal:
            raise Failure(f"{text}; the target is {LEAST_SHARE_OF_COPY:.0%}")
        return text

    def nccl_bandwidth(self) -> str:
        words = ["run", "-n", "8", "--comm", "nccl", "--timeout", "50", "bench/all_reduce.py"]
        seconds = float(self._call(60, *MANYRANK, *words, self._mebibytes() << 20))
        return f"{seconds * 1e3:.3f} ms for the same all-reduce, with 8 processes taking turns"

    def record(self) -> str:
        draft = self._scratch / "recording.json"
        try:
            self._call(200, *MANYRANK, "conform", "--timeout", 100, draft)
        finally:  # the worlds that have finished are worth keeping
            kept = self._keep(draft) if draft.exists() else draft
        self._call(30, *MANYRANK, "conform", "--replay", kept)
        return f"the fake equals {kept.name}"

    def python_ranks(self) -> str:
        words = ["-q", "-p", "no:cacheprovider", "--manyrank-on=gpu", "tests/gpu/test_ranks.py"]
        return self._call(150, sys.executable, "-m", "pytest", *words)

    def example(self) -> str:
        words = ["run", "-n", "8", "--on", "gpu", "examples/parallel3d.py", "--dtype", "float64"]
        return self._call(100, *MANYRANK, *words).rpartition(": ")[2]

    def parity(self) -> str:
        words = ["parity", "-n", "3", "--against", "nccl", "--timeout", "60", "tests/gpu/train.py"]
        self._call(100, *MANYRANK, *words)
        return "DDP on 3 ranks is equal, bit for bit"

    def sanitize(self) -> str:
        self._require_gpu()
        tool = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
        return self._call(60, tool, "--error-exitcode=1", self._test_program(), "short")

    def triton(self) -> str:
        self._require_gpu()
        return self._call(60, *MANYRANK, "run", "-n", 2, "--on", "gpu", "tests/gpu/triton_ranks.py")

    def _require_gpu(self) -> None:
        if self._is_rehearsal:
            raise Failure("it cannot be rehearsed")

    def _mebibytes(self) -> int:
        return 1 if self._is_rehearsal else 64

    def _test_program(self) -> Path:
        return self._build / f"tests/gpu/manyrank_{'played_' * self._is_rehearsal}gpu_test"

    def _keep(self, draft: Path) -> Path:
        recording = json.loads(draft.read_text())
        if recording["source"] != "nccl" and not self._is_rehearsal:
            raise Failure("the library that answered is manyrank's own: clear LD_LIBRARY_PATH")
        name = re.sub(r"[^a-z0-9.]+", "-", f"{recording['gpu']} nccl {recording['nccl']}".lower())
        self._out.mkdir(parents=True, exist_ok=True)
        kept, number = self._out / f"{name}.json", 1
        while kept.exists() and kept.read_bytes() != draft.read_bytes():
            number += 1
            kept = self._out / f"{name}-{number}.json"
        return Path(shutil.copy(draft, kept))

    def _call(self, seconds: float, *words: Word) -> str:
        """Returns the last line of standard output, and shows everything on a failure."""
        seconds = min(seconds, self._deadline - time.monotonic())
        if seconds <= 0:
            raise Failure("no time was left for it")
        with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
            command = list(map(str, words))
            process = subprocess.Popen(
                command, cwd=ROOT, env=self._environment, stdout=out, stderr=err
            )
            try:
                trouble = f"status {status}" if (status := process.wait(seconds)) else ""
            except subprocess.TimeoutExpired:
                trouble = f"it has not ended in {seconds:.0f} s"
            finally:
                _end(process)
            out.seek(0)
            err.seek(0)
            lines = out.read().splitlines()
            if trouble:
                print(*lines[-40:], *err.read().splitlines()[-40:], sep="\n", flush=True)
                raise Failure(f"{trouble}; see above")
            return lines[-1] if lines else ""


def _end(process: "subprocess.Popen[bytes]") -> None:
    process.terminate()
    try:
        process.wait(10)
    except subprocess.TimeoutExpired:
        process.kill()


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
    parser.add_argument("--out", type=Path, default=ROOT / "recordings", help="for the recording")
    parser.add_argument("--only", action="append", metavar="STEP", help="after the build")
    parser.add_argument(
        "--pack", action="store_true", help="where there is a network: fetch the C++ libraries"
    )
    asked = parser.parse_args()
    if asked.pack:
        pack()
        return 0
    card = runpy.run_path(str(ROOT / "python/manyrank/card.py"))
    try:
        gpu = card["find"]()
    except ValueError as error:
        print(str(error).removeprefix("there is "))
        return 1

    rows = []
    with tempfile.TemporaryDirectory(prefix="manyrank-gpu-check-") as scratch:
        steps = Check(Path(scratch), asked.out.absolute(), card["is_played"]()).steps()
        if unknown := set(asked.only or ()) - steps.keys():
            parser.error(f"there is no step {min(unknown)!r}. The steps are: {', '.join(steps)}")
        for name, step in steps.items():
            if asked.only and name not in ("build", *asked.only):
                continue
            print(f"== {name}", flush=True)
            start = time.monotonic()
            try:
                passed, text = True, step()
            except (Failure, OSError, ValueError) as error:
                passed, text = False, str(error)
            rows.append((name, passed, time.monotonic() - start, text))
    print(f"\nOn {gpu.name} (sm_{gpu.architecture}):")
    for name, passed, seconds, text in rows:
        print(f"  {name:18} {'ok' if passed else 'FAILED':6} {seconds:4.0f} s  {text}")
    return 0 if all(passed for _, passed, _, _ in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
