"""Lightning starts its own ranks. manyrank exec --devices 4 -- python with_lightning.py ddp|fsdp"""

import os
import sys

import lightning
import task
import torch


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = task.make_model("mlp")

    def training_step(self, batch):
        loss = self.model(**batch)["loss"]
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return task.make_optimizer(self.parameters())


trainer = lightning.Trainer(
    accelerator="gpu",
    num_nodes=int(os.environ.get("SLURM_NNODES", "1")),
    strategy=sys.argv[1],
    max_epochs=task.STEPS,
    barebones=True,
)
loader = torch.utils.data.DataLoader(
    task.samples(), task.BATCH // trainer.world_size, pin_memory=True
)
trainer.fit(Module(), loader)

state = trainer.strategy.lightning_module_state_dict()
if trainer.is_global_zero:
    trained = {name.removeprefix("model."): value for name, value in state.items()}
    task.check(
        f"Lightning's {type(trainer.strategy).__name__} on {trainer.world_size} ranks",
        "mlp",
        trained,
    )
