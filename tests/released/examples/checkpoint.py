"""A distributed checkpoint, saved by some ranks and resumed by another number of them.

manyrank run -n 4 checkpoint.py --save saved
manyrank run -n 2 checkpoint.py --load saved
"""

import torch.distributed.checkpoint as dcp
from harness import Run, whole_parameters
from model import optimizer_for
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

run = Run(__doc__, save={"metavar": "FOLDER"}, load={"metavar": "FOLDER"})
mesh = init_device_mesh(run.device.type, (run.size,))
# A resumed model starts from the wrong weights, so only a true load can pass the check.
model = run.model(seed=1 if run.args.load else 0)
for module in (*model.layers.values(), model):
    fully_shard(module, mesh=mesh)
optimizer = optimizer_for(model.parameters())


def state() -> dict[str, object]:
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


if run.args.load:
    loaded = state()
    dcp.load(loaded, checkpoint_id=run.args.load)
    set_state_dict(
        model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
    )
else:
    run.train(model, run.rank, run.size, optimizer, run.steps[:-1])
    if run.args.save:
        dcp.save(state(), checkpoint_id=run.args.save)
run.train(model, run.rank, run.size, optimizer, run.steps[-1:])
run.check("The resumed run" if run.args.load else "The saved run", whole_parameters(model))
