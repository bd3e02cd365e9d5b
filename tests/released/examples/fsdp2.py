"""Fully sharded data parallelism: manyrank run -n 4 fsdp2.py"""

from harness import Run, whole_parameters
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

run = Run(__doc__)
mesh = init_device_mesh(run.device.type, (run.size,))
model = run.model()
for module in (*model.layers.values(), model):
    fully_shard(module, mesh=mesh)
run.train(model, run.rank, run.size)
run.check("FSDP2", whole_parameters(model))
