"""A transformer layer's training step: the median seconds on the CPU, then on a virtual device.

The argument is the width. The two take turns.
"""

import copy
import statistics
import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

BATCH, LENGTH, HEADS, ROUNDS = 8, 64, 4, 60


class Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList([nn.LayerNorm(width), nn.LayerNorm(width)])
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (
            self.qkv(self.norms[0](x)).view(BATCH, LENGTH, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        )
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norms[1](x))


def timer_for(layer: Layer, batch: Tensor, device: str) -> Callable[[], float]:
    layer, batch = copy.deepcopy(layer).to(device), batch.to(device)
    optimizer = torch.optim.AdamW(layer.parameters(), lr=1e-5)

    def step() -> float:
        start = time.perf_counter()
        optimizer.zero_grad()
        layer(batch).square().mean().backward()
        optimizer.step()
        return time.perf_counter() - start

    return step


def main() -> None:
    width = int(sys.argv[1])
    layer, batch = Layer(width), torch.randn(BATCH, LENGTH, width)
    steps = [timer_for(layer, batch, device) for device in ("cpu", "cuda")]
    times = [[step() for step in steps] for _ in range(ROUNDS)]
    print(*map(statistics.median, zip(*times, strict=True)))


if __name__ == "__main__":
    main()
