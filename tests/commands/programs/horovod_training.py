"""One training for real Horovod and for the stand-in. Rank 0 writes all its numbers to a file."""

import json
import sys

import horovod.torch as hvd
import torch

hvd.init()
rank, size = hvd.rank(), hvd.size()
device = torch.device("cuda", hvd.local_rank()) if torch.cuda.is_available() else "cpu"
numbers = {}


def wave(seed, *shape):
    """The same in every release of torch, which random numbers need not be."""
    count = torch.Size(shape).numel()
    return (
        (torch.arange(count, dtype=torch.float64) * 1.7 + seed).sin().float().view(shape).to(device)
    )


def train(title, steps, passes=1, **options):
    model = torch.nn.Sequential(torch.nn.Linear(6, 9), torch.nn.Tanh(), torch.nn.Linear(9, 2)).to(
        device
    )
    for index, parameter in enumerate(model.parameters()):
        parameter.data.copy_(wave(index + rank, *parameter.shape) / 2)
    optimizer = torch.optim.SGD(
        model.parameters(), 0.05 * (rank + 1), momentum=0.9, weight_decay=0.1
    )
    optimizer = hvd.DistributedOptimizer(
        optimizer, model.named_parameters(), backward_passes_per_step=passes, **options
    )
    hvd.broadcast_optimizer_state(optimizer, root_rank=1)
    hvd.broadcast_parameters(model.state_dict(), root_rank=1)
    for step in range(steps):
        optimizer.zero_grad()
        for index in range(passes):
            model(wave(step + 10 * rank + 100 * index, 4, 6)).square().mean().backward()
        optimizer.step()
    hvd.join(-1 if device == "cpu" else device.index)
    numbers[title] = torch.cat([parameter.flatten() for parameter in model.parameters()])


train("average", 3)
train("sum", 3, op=hvd.Sum)
train("accumulated", 3, passes=2, gradient_predivide_factor=4.0)
train("fp16", 3, compression=hvd.Compression.fp16)

leaf = wave(rank, 2 * size + 1, 2).requires_grad_()
splits = [2 + (other == rank) for other in range(size)]
for title, call in {
    "scaled": lambda: hvd.allreduce(
        leaf, name="s", op=hvd.Sum, prescale_factor=0.3, postscale_factor=7
    ),
    "largest": lambda: hvd.allreduce(leaf, name="l", op=hvd.Max),
    "gathered": lambda: hvd.allgather(leaf[: rank + 1], name="g"),
    "broadcast": lambda: hvd.broadcast(leaf, 0, name="b"),
    "exchanged": lambda: hvd.alltoall(leaf, splits, name="e")[0],
    "scattered": lambda: hvd.reducescatter(leaf, name="r"),
    "grouped": lambda: torch.cat(hvd.grouped_allreduce([leaf, leaf * leaf], name="p")),
}.items():
    numbers[title] = call()
    numbers[f"{title} gradient"] = torch.autograd.grad(numbers[title].square().sum(), leaf)[0]
numbers["integers"] = hvd.allreduce(
    torch.tensor([rank + 2, -5 * rank - 1], device=device), name="i"
)
numbers["objects"] = torch.tensor(hvd.allgather_object(hvd.broadcast_object(rank + 5, 2) + rank))
numbers["place"] = torch.tensor([hvd.local_size(), hvd.cross_rank(), hvd.cross_size()])
# Last, since the ranks then disagree on the numbers of calls without a name.
train("uneven", 4 - rank)

if rank == 0:
    with open(sys.argv[1], "w") as file:
        json.dump({title: value.flatten().tolist() for title, value in numbers.items()}, file)
