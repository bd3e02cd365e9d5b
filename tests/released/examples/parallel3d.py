"""Pipeline x FSDP2 x tensor parallelism: manyrank run -n 8 parallel3d.py"""

import logging

from harness import Run, whole_parameters
from model import batch, loss_of, optimizer_for
from tensor_parallel import split_layers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

run = Run(__doc__, pp={"type": int, "default": 2}, tp={"type": int, "default": 2})
pp, tp = run.args.pp, run.args.tp
dp = run.size // (pp * tp)
mesh = init_device_mesh(run.device.type, (pp, dp, tp), mesh_dim_names=("pp", "dp", "tp"))
pp_rank, dp_rank = mesh.get_local_rank("pp"), mesh.get_local_rank("dp")

model = run.model().keep_stage(pp_rank, pp)
split_layers(model, mesh["tp"])
for module in (*model.layers.values(), model):
    fully_shard(module, mesh=mesh["dp"])
stage = PipelineStage(model, pp_rank, pp, run.device, group=mesh.get_group("pp"))
schedule = Schedule1F1B(stage, n_microbatches=4, loss_fn=loss_of)
optimizer = optimizer_for(model.parameters())

for step in run.steps:
    tokens, target = batch(step, run.device, dp_rank, dp)
    optimizer.zero_grad()
    inputs = [tokens] if stage.is_first else []
    schedule.step(*inputs, target=target if stage.is_last else None)
    optimizer.step()

# Gathering over two mesh dimensions draws advice on speed, which the check does not need.
logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)
run.check(f"{pp} stages x {dp} FSDP2 shards x {tp} tensor shards", whole_parameters(model))
