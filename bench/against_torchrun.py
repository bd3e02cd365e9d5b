"""The 3D example on 8 ranks: manyrank against torchrun with Gloo, in turns on this machine.

Time is the median wall time of whole runs. Memory is the peak of the summed PSS of all processes,
sampled in a run of its own, because sampling takes time.
"""

import argparse
import contextlib
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil

SCRIPT = str(Path(__file__).parents[1] / "examples/parallel3d.py")
TORCHRUN = "torchrun --nproc-per-node 8 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
COMMANDS = {
    "torchrun + Gloo": [*TORCHRUN.split(), "--local-addr=127.0.0.1", SCRIPT, "--device", "cpu"],
    "manyrank": ["manyrank", "run", "-n", "8", SCRIPT],
}


def seconds(command: list[str]) -> float:
    start = time.perf_counter()
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        sys.exit(f"{command[0]} failed:\n{result.stderr}")
    return time.perf_counter() - start


def peak_mebibytes(command: list[str]) -> float:
    peak = 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as root:
        while root.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [root, *root.children(recursive=True)]
                peak = max(peak, sum(process.memory_full_info().pss for process in family))
            time.sleep(0.1)
    return peak / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    seconds(COMMANDS["manyrank"])  # compiles on first use, and warms the file cache
    times = [[seconds(command) for command in COMMANDS.values()] for _ in range(rounds)]
    medians = [statistics.median(column) for column in zip(*times, strict=True)]
    peaks = [peak_mebibytes(command) for command in COMMANDS.values()]
    for name, median, peak in zip(COMMANDS, medians, peaks, strict=True):
        print(f"{name:16} {median:6.1f} s {peak:7.0f} MiB")
    print(f"{'ratio':16} {medians[1] / medians[0]:6.2f}   {peaks[1] / peaks[0]:7.2f}")


if __name__ == "__main__":
    main()
