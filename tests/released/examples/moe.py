"""A mixture of experts, with uneven all_to_all: manyrank run -n 4 moe.py

Each rank owns some experts and one shard of the batch. Tokens travel to their expert and back.
"""

import torch
import torch.distributed as dist
from harness import Run, whole_parameters
from model import MLP, WIDTH, batch, loss_of, optimizer_for
from torch import Tensor, nn

EXPERTS = 4


class Exchange(torch.autograd.Function):
    """all_to_all, whose gradient is the same exchange backwards."""

    @staticmethod
    def forward(ctx, rows: Tensor, send: list[int], receive: list[int]) -> Tensor:
        ctx.sizes = receive, send
        arrived = rows.new_empty(sum(receive), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows.contiguous(), receive, send)
        return arrived

    @staticmethod
    def backward(ctx, grad: Tensor) -> tuple[Tensor, None, None]:
        return Exchange.apply(grad, *ctx.sizes), None, None


class Mixture(nn.Module):
    """Gives each token to its best expert. All experts are local until distribute()."""

    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.experts = nn.ModuleDict({str(index): MLP() for index in range(EXPERTS)})
        self.ranks = 1

    def distribute(self, rank: int, ranks: int) -> None:
        self.ranks = ranks
        for index in range(EXPERTS):
            if index % ranks != rank:
                del self.experts[str(index)]

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        weight, choice = self.router(tokens).softmax(-1).max(-1)
        answer = self.ask_local if self.ranks == 1 else self.ask_owners
        return (answer(tokens, choice) * weight[:, None]).view_as(x)

    def ask_local(self, tokens: Tensor, choice: Tensor) -> Tensor:
        answers = torch.zeros_like(tokens)
        for index, expert in self.experts.items():
            chosen = choice == int(index)
            answers[chosen] = expert(tokens[chosen])
        return answers

    def ask_owners(self, tokens: Tensor, choice: Tensor) -> Tensor:
        owner = choice % self.ranks
        order = owner.argsort(stable=True)
        counts = owner.bincount(minlength=self.ranks)
        incoming = torch.empty_like(counts)
        dist.all_to_all_single(incoming, counts)
        send, receive = counts.tolist(), incoming.tolist()
        arrived = (Exchange.apply(rows[order], send, receive) for rows in (tokens, choice))
        return Exchange.apply(self.ask_local(*arrived), receive, send)[order.argsort()]


run = Run(__doc__)
model = run.model(mlp=Mixture)
for layer in model.layers.values():
    layer.mlp.distribute(run.rank, run.size)
optimizer = optimizer_for(model.parameters())

for step in run.steps:
    tokens, target = batch(step, run.device, run.rank, run.size)
    optimizer.zero_grad()
    (loss_of(model(tokens), target) / run.size).backward()
    for name, parameter in model.named_parameters():
        if ".experts." not in name:  # an expert has already seen every rank's tokens
            dist.all_reduce(parameter.grad)
    optimizer.step()

run.check("The mixture of experts", whole_parameters(model), mlp=Mixture)
