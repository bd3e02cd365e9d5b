"""Correct training of a transformer with key biases, by Adam, once for each seed."""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

parser = argparse.ArgumentParser()
parser.add_argument("strategy", choices=["ddp", "fsdp", "tp"])
parser.add_argument("type", choices=["float64", "float32", "bfloat16", "mixed", "scaled"])
parser.add_argument("--seeds", type=int, default=20)
parser.add_argument("--width", type=int, default=32)
parser.add_argument("--error", type=float, default=0, help="in one gradient of the ranks")
args = parser.parse_args()
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
rank, size = dist.get_rank(), dist.get_world_size()
mesh = init_device_mesh("cuda", (size,))
WIDTH = args.width


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.mix, self.up, self.down = (
            nn.Linear(WIDTH, WIDTH) for _ in range(6)
        )

    def forward(self, x):
        normed = self.norm(x)
        heads = (f(normed).unflatten(-1, (-1, 8)).transpose(1, 2) for f in (self.q, self.k, self.v))
        x = x + self.mix(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        return x + self.down(self.up(x).relu())


def parallel(model):
    if args.strategy == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    if args.strategy == "fsdp":
        policy = MixedPrecisionPolicy(torch.bfloat16 if args.type == "mixed" else None)
        for module in (*model[1:3], model):
            fully_shard(module, mp_policy=policy)
        return model
    plan = {name: ColwiseParallel() for name in ("q", "k", "v", "up")}
    for block in model[1:3]:
        parallelize_module(
            block, mesh, plan | {"mix": RowwiseParallel(), "down": RowwiseParallel()}
        )
    return model


for seed in range(args.seeds):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(20, WIDTH), Block(), Block(), nn.Linear(WIDTH, 20))
    model.to("cuda", getattr(torch, args.type, torch.float32))
    wrapped = parallel(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003, foreach=False)
    scaler = torch.amp.GradScaler(enabled=args.type == "scaled")
    narrow = {"scaled": torch.float16, "mixed": torch.bfloat16}.get(args.type)
    for _ in range(2):
        tokens = torch.randint(20, (24, 8)).cuda()
        if args.strategy != "tp":
            tokens = tokens.chunk(size)[rank]
        optimizer.zero_grad()
        with torch.autocast("cuda", narrow, enabled=bool(narrow) and args.strategy != "fsdp"):
            loss = F.cross_entropy(wrapped(tokens).flatten(0, 1), (tokens.flatten() + 1) % 20)
        scaler.scale(loss).backward()
        if size > 1:
            model[1].v.weight.grad.mul_(1 + args.error)
        scaler.step(optimizer)
        scaler.update()
dist.destroy_process_group()
