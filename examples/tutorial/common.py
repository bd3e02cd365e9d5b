"""The model and the data of docs/tutorial.md. No script in this folder imports manyrank."""

import os

import torch
import torch.distributed as dist
from torch import Tensor, nn

WIDTH, BLOCKS, BATCH, STEPS = 8, 4, 16, 3


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up = nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(torch.tanh(self.up(x)))


def make_model() -> nn.Sequential:
    """The same initial weights on every rank."""
    torch.manual_seed(0)
    return nn.Sequential(*(Block() for _ in range(BLOCKS))).cuda()


def batch(step: int, shard: int = 0, shards: int = 1) -> tuple[Tensor, Tensor]:
    """One shard of a step's inputs, and their targets. The whole batch is the same in any job."""
    inputs = torch.randn(BATCH, WIDTH, generator=torch.Generator().manual_seed(step))
    inputs = inputs.chunk(shards)[shard].cuda()
    return inputs, inputs.sin()


def join_job() -> tuple[int, int]:
    """Selects this process's GPU and joins the others. Returns the rank and the world size."""
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    return dist.get_rank(), dist.get_world_size()


def log_loss(step: int, loss: Tensor, group: dist.ProcessGroup | None = None) -> None:
    """Prints the mean of the ranks' losses. Every rank of the group must call it."""
    mean = loss.detach().clone()
    dist.all_reduce(mean, dist.ReduceOp.AVG, group)
    if dist.get_rank(group) == 0:
        print(f"step {step}: loss {mean.item():.4f}")
