"""ZeRO. manyrank exec --devices 4 -- deepspeed with_deepspeed.py --stage 3"""

import argparse

import deepspeed
import task
import torch

parser = argparse.ArgumentParser()
parser.add_argument("--stage", type=int, default=2)
parser.add_argument("--model", default="mlp")
parser.add_argument("--port", type=int, default=29500, help="where ranks of mpirun meet")
parser.add_argument("--local_rank")
args = parser.parse_args()


def make_optimizer(parameters):
    # With a large epsilon, the step still depends on the gradient's scale.
    return torch.optim.AdamW(parameters, lr=task.RATE, eps=0.1)


deepspeed.init_distributed("nccl", distributed_port=args.port)
model = task.make_model(args.model)
config = {
    "train_batch_size": task.BATCH,
    "gradient_accumulation_steps": 1,
    "gradient_clipping": 0,
    "zero_optimization": {
        "stage": args.stage,
        "reduce_bucket_size": 2000,
        "allgather_bucket_size": 2000,
        "overlap_comm": True,
        "stage3_param_persistence_threshold": 0,
    },
}
engine, *_ = deepspeed.initialize(
    model=model, optimizer=make_optimizer(model.parameters()), config=config
)
for _ in range(task.STEPS):
    engine.backward(
        engine(**task.share(engine.global_rank, engine.world_size, engine.device))["loss"]
    )
    engine.step()

with deepspeed.zero.GatheredParameters(list(model.parameters()), enabled=args.stage == 3):
    trained = {name: value.detach().cpu() for name, value in model.named_parameters()}
if engine.global_rank == 0:
    task.check(
        f"ZeRO-{args.stage} on {engine.world_size} ranks", args.model, trained, make_optimizer
    )
torch.distributed.destroy_process_group()
