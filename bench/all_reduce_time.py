"""Prints the median seconds of a float32 all-reduce. The argument is each rank's size in MiB."""

import os
import statistics
import sys
import time

import torch
import torch.distributed as dist

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
data = torch.zeros(int(sys.argv[1]) << 18, device="cuda")
times = []
for _ in range(4):
    start = time.perf_counter()
    dist.all_reduce(data)
    torch.cuda.synchronize()
    times.append(time.perf_counter() - start)
if dist.get_rank() == 0:
    print(statistics.median(times[1:]))
dist.destroy_process_group()
