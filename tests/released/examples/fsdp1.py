"""FullyShardedDataParallel, the older FSDP: manyrank run -n 4 fsdp1.py"""

from harness import Run
from model import Block
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

run = Run(__doc__)
model = FullyShardedDataParallel(
    run.model(), auto_wrap_policy=ModuleWrapPolicy({Block}), device_id=run.device
)
run.train(model, run.rank, run.size)
with FullyShardedDataParallel.summon_full_params(model):
    parameters = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
run.check("FSDP1", parameters)
