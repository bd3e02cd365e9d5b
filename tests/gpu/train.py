"""DDP with no seed, for `manyrank parity --against nccl`. The argument is the type."""

import os
import sys

import torch
import torch.distributed as dist

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
dtype = getattr(torch, sys.argv[1] if sys.argv[1:] else "float32")
torch.cuda.set_device(device)
dist.init_process_group("nccl", device_id=device)
layers = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Tanh(), torch.nn.Linear(64, 4))
model = torch.nn.parallel.DistributedDataParallel(layers.to(device, dtype), device_ids=[device])
model.register_comm_hook(
    None,
    lambda _, bucket: (
        dist.all_reduce(bucket.buffer(), dist.ReduceOp.AVG, async_op=True)
        .get_future()
        .then(lambda done: done.value()[0])
    ),
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    optimizer.zero_grad()
    model(torch.randn(8, 16, device=device, dtype=dtype)).square().mean().backward()
    optimizer.step()
dist.destroy_process_group()
