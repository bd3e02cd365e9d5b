"""ddp.py with a planted bug, in which only rank 0 logs: manyrank run -n 4 bug_in_logging.py"""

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
    if rank == 0:
        log_loss(step, loss)

dist.destroy_process_group()
