"""ddp.py with a planted bug in the scale of the loss: manyrank parity -n 4 bug_in_loss.py"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import BATCH, STEPS, WIDTH, batch, join_job, log_loss, make_model
from torch.nn.parallel import DistributedDataParallel

rank, world_size = join_job()
model = DistributedDataParallel(make_model())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for step in range(STEPS):
    inputs, targets = batch(step, rank, world_size)
    loss = F.mse_loss(model(inputs), targets, reduction="sum") / (BATCH * WIDTH)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    log_loss(step, loss)

dist.destroy_process_group()
