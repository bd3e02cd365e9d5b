"""A test with one all-reduce on 4 ranks. Prints each way's median seconds, once it is warm."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

import manyrank

RANKS, ROUNDS = 4, 3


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
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    times = [[seconds(way) for way in WAYS.values()] for _ in range(ROUNDS + 1)][1:]
    print(*map(statistics.median, zip(*times, strict=True)))


if __name__ == "__main__":
    main()
