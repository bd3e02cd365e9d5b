"""A test with one all-reduce on 4 ranks: manyrank.run against mp.spawn with Gloo, in turns.

Times are medians, after a first run of each.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

import manyrank

RANKS = 4


def check_sum(device: str) -> None:
    x = torch.ones(1, device=device)
    dist.all_reduce(x)
    assert x.item() == RANKS


def gloo_rank(rank: int, folder: str) -> None:
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    check_sum("cpu")
    dist.destroy_process_group()


def spawn() -> None:
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(gloo_rank, (folder,), RANKS)


WAYS: dict[str, Callable[[], object]] = {
    "mp.spawn + Gloo": spawn,
    "manyrank.run": lambda: manyrank.run(lambda rank: check_sum("cuda"), RANKS),
    "with threads": lambda: manyrank.run(lambda rank: check_sum("cuda"), RANKS, threads=True),
}


def seconds(way: Callable[[], object]) -> float:
    start = time.perf_counter()
    way()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    times = [[seconds(way) for way in WAYS.values()] for _ in range(rounds + 1)][1:]
    medians = [statistics.median(column) for column in zip(*times, strict=True)]
    for name, median in zip(WAYS, medians, strict=True):
        print(f"{name:16} {median:7.3f} s   ratio {median / medians[0]:.3f}")


if __name__ == "__main__":
    main()
