"""Programs that finish, and train the wrong model. `manyrank parity` finds these."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP

from corpus.case import case, device


def mlp() -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 7, bias=False)).to(device())


def batch(step: int, shard: int | None = None) -> Tensor:
    """A share of the step's 12 samples; all of them with no shard."""
    x = torch.randn(12, 5, generator=torch.Generator().manual_seed(step)).to(device())
    return x if shard is None else x.chunk(dist.get_world_size())[shard]


@case("replica-divergence", 4, says="the gradient of 0.weight differs between ranks at step 1")
def forward_bypasses_ddp(rank: int, fixed: bool) -> None:
    model = DDP(mlp())
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(2):
        optimizer.zero_grad()
        (model if fixed else model.module)(batch(step, rank)).square().mean().backward()
        optimizer.step()  # <-


class WithSpareLayer(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.used, self.spare = mlp(), mlp()

    def forward(self, x: Tensor) -> Tensor:
        return self.used(x)


@case("replica-divergence", 2, says="at step 1")
def layer_that_forward_never_uses(rank: int, fixed: bool) -> None:
    model = DDP(WithSpareLayer(), find_unused_parameters=fixed)
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(2):
        optimizer.zero_grad()
        model(batch(step, rank)).square().mean().backward()
        optimizer.step()  # <-


@case("parity-mismatch", 2, says="times the reference on rank 0")
def clipping_counts_one_shard(rank: int, fixed: bool) -> None:
    mesh = init_device_mesh(device(), (dist.get_world_size(),))
    model = parallelize_module(mlp(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(2):
        optimizer.zero_grad()
        model(batch(step)).square().mean().backward()
        shards = [parameter.grad.to_local() for parameter in model.parameters()]
        squares = sum(shard.square().sum() for shard in shards)
        if fixed:
            dist.all_reduce(squares)
        for shard in shards:
            shard.mul_((0.01 / squares.sqrt()).clamp(max=1))
        optimizer.step()  # <-


@case("parity-mismatch", 3, says="at step 1")
def mean_of_unequal_token_counts(rank: int, fixed: bool) -> None:
    model, size = DDP(mlp()), dist.get_world_size()
    optimizer = torch.optim.Adam(model.parameters())
    target = torch.tensor([1, -100, -100, -100, 2, 3, -100, 4, 5, 6, 0, 1], device=device())
    own = target.chunk(size)[rank]
    for step in range(2):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(batch(step, rank)), own, reduction="sum")
        tokens = (target >= 0).sum() / size if fixed else (own >= 0).sum()
        (loss / tokens).backward()
        optimizer.step()  # <-


@case("parity-mismatch", 4, nodes=2, says="were given the same samples")
def sampler_gets_the_local_rank(rank: int, fixed: bool) -> None:
    model = DDP(mlp())
    optimizer = torch.optim.Adam(model.parameters())
    shard = rank if fixed else int(os.environ["LOCAL_RANK"])
    for step in range(2):
        optimizer.zero_grad()
        model(batch(step, shard)).square().mean().backward()
        optimizer.step()  # <-


@case("parity-mismatch", 3, says="padding was kept or stripped in the wrong place")
def padding_stripped_from_the_wrong_end(rank: int, fixed: bool) -> None:
    model, size = DDP(mlp()), dist.get_world_size()
    optimizer = torch.optim.Adam(model.parameters())
    weight = model.module[0].weight.detach().view(-1)
    padding = -len(weight) % size
    for step in range(2):
        optimizer.zero_grad()
        model(batch(step, rank)).square().mean().backward()
        optimizer.step()  # <-
        whole = weight.new_empty(len(weight) + padding)
        dist.all_gather_into_tensor(whole, F.pad(weight, (0, padding)).chunk(size)[rank])
        weight.copy_(whole[: len(weight)] if fixed else whole[padding:])


@case("parity-mismatch", 4, says="the world size: a sum where a mean was meant")
def gradients_are_summed_and_never_divided(rank: int, fixed: bool) -> None:
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    model(batch(0, rank)).square().mean().backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
        parameter.grad /= dist.get_world_size() if fixed else 1
    optimizer.step()  # <-
