"""manyrank exec --devices 4 -- accelerate launch --multi_gpu with_accelerate.py ddp|fsdp|fsdp2"""

import sys

import task
from accelerate import Accelerator, FullyShardedDataParallelPlugin

strategy, plugin = sys.argv[1], None
if strategy != "ddp":
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2 if strategy == "fsdp2" else 1,
        auto_wrap_policy="size_based_wrap",
        min_num_params=500,
        state_dict_type="FULL_STATE_DICT",
        use_orig_params=True if strategy == "fsdp" else None,
    )
accelerator = Accelerator(fsdp_plugin=plugin)
model = task.make_model("mlp")
model, optimizer = accelerator.prepare(model, task.make_optimizer(model.parameters()))
rank, ranks = accelerator.process_index, accelerator.num_processes
for _ in range(task.STEPS):
    optimizer.zero_grad()
    accelerator.backward(model(**task.share(rank, ranks, accelerator.device))["loss"])
    optimizer.step()

trained = accelerator.get_state_dict(model)
if accelerator.is_main_process:
    task.check(f"Accelerate's {type(model).__name__} on {ranks} ranks", "mlp", trained)
accelerator.end_training()
