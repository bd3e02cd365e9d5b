"""Data parallelism: manyrank run -n 4 ddp.py"""

from harness import Run, whole_parameters
from torch.nn.parallel import DistributedDataParallel

run = Run(__doc__)
# Each rank starts from other weights, so the check covers DDP's first broadcast too.
model = run.model(seed=run.rank)
run.train(DistributedDataParallel(model), run.rank, run.size)
run.check("DDP", whole_parameters(model))
