"""Runs commands, and takes their time, their memory or the numbers that they print."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

Command = Sequence[str | int | Path]
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}


def _run(command: Command) -> tuple[str, float]:
    """Its output, and the peak MiB of its largest process."""
    with tempfile.TemporaryFile("w+") as errors:
        words = list(map(str, command))
        process = subprocess.Popen(words, stdout=subprocess.PIPE, stderr=errors, env=ENVIRONMENT)
        assert process.stdout
        output = process.stdout.read().decode()
        _, process.returncode, usage = os.wait4(process.pid, 0)
        if process.returncode != 0:
            errors.seek(0)
            sys.exit(f"{words[0]} failed:\n{output}{errors.read()}")
    return output, usage.ru_maxrss / 1024


def printed(*command: str | int | Path) -> list[float]:
    return list(map(float, _run(command)[0].split()))


def labelled(*command: str | int | Path) -> dict[str, float]:
    """The numbers of a command that prints lines like `label: 1.5`."""
    lines = (line.rpartition(":") for line in _run(command)[0].splitlines())
    return {label: float(number) for label, _, number in lines}


def seconds(*command: str | int | Path) -> list[float]:
    start = time.perf_counter()
    _run(command)
    return [time.perf_counter() - start]


def benchmark(program: Path, name: str) -> list[float]:
    """The seconds of one of Google Benchmark's, and the peak MiB of its process."""
    output, peak = _run([program, f"--benchmark_filter=^{name}/", "--benchmark_format=json"])
    (result,) = json.loads(output)["benchmarks"]
    if result.get("error_occurred"):
        sys.exit(f"{name} failed:\n{result['error_message']}")
    return [result["real_time"] / 1e6, peak]


def peak_mebibytes(*command: str | int | Path) -> float:
    """The summed PSS of all its processes. Sampling takes time, so this run is not timed."""
    peak, null = 0, subprocess.DEVNULL
    with psutil.Popen(list(map(str, command)), stdout=null, stderr=null, env=ENVIRONMENT) as root:
        while root.poll() is None:
            start = time.perf_counter()
            with contextlib.suppress(psutil.Error):
                family = [root, *root.children(recursive=True)]
                peak = max(peak, sum(process.memory_full_info().pss for process in family))
            time.sleep(max(0.1, time.perf_counter() - start))
    if root.returncode != 0:
        sys.exit(f"{command[0]} failed")
    return peak / 2**20


def in_turns(rounds: int, *ways: Callable[[], list[float]]) -> list[list[float]]:
    """For each way, the median of each of its numbers."""
    turns = [[way() for way in ways] for _ in range(rounds)]
    return [
        [statistics.median(numbers) for numbers in zip(*results, strict=True)]
        for results in zip(*turns, strict=True)
    ]
