"""A tiny transformer and its data: small enough to train in a second on one core."""

from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

VOCAB, WIDTH, HEADS, LAYERS, LENGTH, BATCH = 32, 16, 4, 4, 8, 16


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.wq, self.wk, self.wv, self.wo = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        # The head count is inferred, because under tensor parallelism a rank has only some heads.
        q, k, v = (
            w(x).unflatten(-1, (-1, WIDTH // HEADS)).transpose(1, 2)
            for w in (self.wq, self.wk, self.wv)
        )
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.wo(mixed.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up = nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(x)))


class Block(nn.Module):
    def __init__(self, mlp: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.norm1, self.attention = nn.LayerNorm(WIDTH), Attention()
        self.norm2, self.mlp = nn.LayerNorm(WIDTH), mlp()

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Transformer(nn.Module):
    def __init__(self, mlp: Callable[[], nn.Module] = MLP) -> None:
        super().__init__()
        self.embed: nn.Module | None = nn.Embedding(VOCAB, WIDTH)
        self.layers = nn.ModuleDict({str(index): Block(mlp) for index in range(LAYERS)})
        self.norm: nn.Module | None = nn.LayerNorm(WIDTH)
        self.head: nn.Module | None = nn.Linear(WIDTH, VOCAB, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        if self.embed is not None:
            x = self.embed(x)
        for layer in self.layers.values():
            x = layer(x)
        return x if self.head is None else self.head(self.norm(x))

    def keep_stage(self, stage: int, stages: int) -> "Transformer":
        """Drops all but one pipeline stage. Parameter names stay the same."""
        if LAYERS % stages:
            raise ValueError(f"{LAYERS} layers do not divide into {stages} stages")
        for index in range(LAYERS):
            if index // (LAYERS // stages) != stage:
                del self.layers[str(index)]
        if stage != 0:
            self.embed = None
        if stage != stages - 1:
            self.norm = self.head = None
        return self


def batch(
    step: int, device: torch.device, shard: int = 0, shards: int = 1
) -> tuple[Tensor, Tensor]:
    """One data-parallel shard of a step's tokens, and their targets."""
    if BATCH % shards:
        raise ValueError(f"a batch of {BATCH} does not divide into {shards} shards")
    generator = torch.Generator().manual_seed(1000 + step)
    tokens = torch.randint(VOCAB, (BATCH, LENGTH), generator=generator)
    tokens = tokens.chunk(shards)[shard].to(device)
    return tokens, (tokens + 1) % VOCAB


def loss_of(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), target.flatten())


def optimizer_for(parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
    # One group for each tensor class, because CUDA's foreach optimizers cannot mix in DTensors.
    groups: dict[type, list[Tensor]] = {}
    for parameter in parameters:
        groups.setdefault(type(parameter), []).append(parameter)
    # Not Adam, which would hide a gradient that is wrong by a constant factor.
    return torch.optim.SGD([{"params": group} for group in groups.values()], lr=0.1, momentum=0.9)
