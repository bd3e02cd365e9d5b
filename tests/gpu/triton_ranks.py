"""A Triton kernel and a compiled function on each side of an all-reduce. It needs a real GPU."""

import os

import torch
import torch.distributed as dist
import triton
import triton.language as tl


@triton.jit
def add(data, amount, SIZE: tl.constexpr):
    places = data + tl.arange(0, SIZE)
    tl.store(places, tl.load(places) + amount)


rank, size = int(os.environ["LOCAL_RANK"]), int(os.environ["WORLD_SIZE"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl")
data = torch.zeros(64, device=f"cuda:{rank}")
add[(1,)](data, rank + 2, SIZE=64)
dist.all_reduce(data)
doubled = torch.compile(lambda tensor: tensor * 2)(data)
assert doubled.tolist() == [2 * sum(range(2, size + 2))] * 64
if rank == 0:
    print("a Triton kernel and Inductor's code ran on each rank")
dist.destroy_process_group()
