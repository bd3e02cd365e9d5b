"""Data parallelism: manyrank run -n 4 ddp.py"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import STEPS, batch, join_job, log_loss, make_model
from torch.nn.parallel import DistributedDataParallel

rank, world_size = join_job()
model = DistributedDataParallel(make_model())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for step in range(STEPS):
    inputs, targets = batch(step, rank, world_size)
    loss = F.mse_loss(model(inputs), targets)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    log_loss(step, loss)

dist.destroy_process_group()
