"""Pipeline x FSDP x tensor parallelism: manyrank run -n 8 parallel3d.py"""

import argparse

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import BLOCKS, STEPS, batch, join_job, log_loss, make_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--pp", type=int, default=2, help="pipeline stages")
parser.add_argument("--tp", type=int, default=2, help="tensor-parallel shards")
args = parser.parse_args()

_, world_size = join_job()
if world_size % (args.pp * args.tp):
    parser.error(f"{world_size} ranks do not divide into {args.pp} stages of {args.tp} shards")
pp, dp, tp = args.pp, world_size // (args.pp * args.tp), args.tp
mesh = init_device_mesh("cuda", (pp, dp, tp), mesh_dim_names=("pp", "dp", "tp"))
pp_rank, dp_rank, tp_rank = mesh.get_coordinate()

model = make_model()[BLOCKS * pp_rank // pp : BLOCKS * (pp_rank + 1) // pp]
for block in model:
    parallelize_module(block, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    fully_shard(block, mesh=mesh["dp"])
fully_shard(model, mesh=mesh["dp"])
stage = PipelineStage(model, pp_rank, pp, torch.device("cuda"), group=mesh.get_group("pp"))
schedule = Schedule1F1B(stage, n_microbatches=4, loss_fn=F.mse_loss)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for step in range(STEPS):
    inputs, targets = batch(step, dp_rank, dp)
    losses: list[torch.Tensor] = []
    optimizer.zero_grad()
    schedule.step(*([inputs] if stage.is_first else []), target=targets, losses=losses)
    optimizer.step()
    if stage.is_last and tp_rank == 0:
        log_loss(step, torch.stack(losses).mean(), mesh.get_group("dp"))

dist.destroy_process_group()
