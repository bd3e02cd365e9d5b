"""A bug that hangs real NCCL: manyrank run -n 4 planted_bug.py

Only rank 0 validates, and it does so through the DDP wrapper, which broadcasts the model's buffers.
The other ranks are already in the barrier.
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl", device_id=device)

model = DistributedDataParallel(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).to(device))
model(torch.randn(4, 8, device=device)).sum().backward()

if dist.get_rank() == 0:
    with torch.no_grad():
        print("validation:", model(torch.randn(4, 8, device=device)).mean().item())
dist.barrier()
dist.destroy_process_group()
