"""Prints the median seconds of a float32 all-reduce, for each size in bytes."""

import argparse
import os
import statistics
import time

import torch
import torch.distributed as dist

ROUNDS = 6


def seconds(size: int, device: str) -> float:
    calls, data, times = 100 if size <= 1 << 16 else 1, torch.empty(size // 4, device=device), []
    op = dist.ReduceOp.SUM if calls == 1 else dist.ReduceOp.MAX
    for _ in range(ROUNDS):
        data.fill_(1)
        dist.barrier()
        start = time.perf_counter()
        for _ in range(calls):
            dist.all_reduce(data, op)
        assert data[-1].item() == (dist.get_world_size() if calls == 1 else 1)
        dist.barrier()
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", type=int, nargs="+")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    asked = parser.parse_args()
    if asked.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if asked.device == "cuda" else "gloo")
    medians = [seconds(size, asked.device) for size in asked.sizes]
    if dist.get_rank() == 0:
        print(*medians)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
