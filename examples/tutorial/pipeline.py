"""Pipeline parallelism: manyrank run -n 4 pipeline.py"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import BLOCKS, STEPS, batch, join_job, make_model
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

rank, world_size = join_job()
# A slice of nn.Sequential keeps the names of its parameters.
model = make_model()[BLOCKS * rank // world_size : BLOCKS * (rank + 1) // world_size]
stage = PipelineStage(model, rank, world_size, torch.device("cuda"))
schedule = Schedule1F1B(stage, n_microbatches=4, loss_fn=F.mse_loss)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for step in range(STEPS):
    inputs, targets = batch(step)
    losses: list[torch.Tensor] = []
    optimizer.zero_grad()
    schedule.step(*([inputs] if stage.is_first else []), target=targets, losses=losses)
    optimizer.step()
    if stage.is_last:
        print(f"step {step}: loss {torch.stack(losses).mean().item():.4f}")

dist.destroy_process_group()
