"""Tensor parallelism: manyrank run -n 4 tensor_parallel.py"""

from harness import Run, whole_parameters
from model import Transformer
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def split_layers(model: Transformer, mesh: DeviceMesh) -> None:
    """Columns going in and rows coming out, so that each half of a block needs one all-reduce."""
    for layer in model.layers.values():
        inward = ("attention.wq", "attention.wk", "attention.wv", "mlp.up")
        plan = {name: ColwiseParallel() for name in inward}
        plan |= {name: RowwiseParallel() for name in ("attention.wo", "mlp.down")}
        parallelize_module(layer, mesh, plan)


if __name__ == "__main__":
    run = Run(__doc__)
    model = run.model()
    split_layers(model, init_device_mesh(run.device.type, (run.size,)))
    run.train(model)
    run.check("Tensor parallelism", whole_parameters(model))
