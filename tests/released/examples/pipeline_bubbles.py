"""A pipeline with work enough to see its bubbles, and a warning to go with them:

manyrank run -n 4 --html bubbles.html pipeline_bubbles.py
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

MICROBATCHES, ROWS, WIDTH = 8, 512, 768

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl", device_id=device)
rank, size = dist.get_rank(), dist.get_world_size()

layers = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH)).to(device)
shape = torch.empty(ROWS, WIDTH, device="meta", requires_grad=True)
stage = PipelineStage(layers, rank, size, device, input_args=shape, output_args=shape)
schedule = Schedule1F1B(stage, MICROBATCHES, loss_fn=nn.functional.mse_loss)

x = torch.ones(MICROBATCHES * ROWS, WIDTH, device=device) if rank in (0, size - 1) else None
for _ in range(2):
    schedule.step(*[x] * stage.is_first, target=x if stage.is_last else None)
    tokens = torch.tensor(20000.0, dtype=torch.float16, device=device)
    dist.all_reduce(tokens)  # float16 ends at 65,504
dist.destroy_process_group()
