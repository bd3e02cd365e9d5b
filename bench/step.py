"""A Llama-style block's training step on one device and one thread, beside float32 CPU tensors.

Prints the median seconds of each case on both, and the system's share of the device's CPU time.
"""

import resource
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn

Work = Callable[[], object]

HEADS, KEY_HEADS = 8, 2
TINY, SHORT, LONG = (2, 16, 32), (4, 128, 256), (1, 2048, 256)  # batch, length and width
CASES = {
    "float32": (torch.float32, SHORT, 15),
    "bfloat16": (torch.bfloat16, SHORT, 15),
    "float16": (torch.float16, SHORT, 15),
    "2,048 tokens": (torch.float32, LONG, 5),
    "tiny tensors": (torch.float32, TINY, 201),
}


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(width) for _ in range(2))
        self.query, self.out = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.key_value = nn.Linear(width, 2 * width * KEY_HEADS // HEADS, bias=False)
        self.up = nn.Linear(width, 6 * width, bias=False)
        self.down = nn.Linear(3 * width, width, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        h = self.norms[0](x)
        q = self.query(h).unflatten(-1, (HEADS, -1)).transpose(1, 2)
        k, v = self.key_value(h).unflatten(-1, (2 * KEY_HEADS, -1)).transpose(1, 2).chunk(2, 1)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        gate, up = self.up(self.norms[1](x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


def training(device: str, dtype: torch.dtype, batch: int, length: int, width: int) -> Work:
    block = Block(width).to(device, dtype)
    optimizer = torch.optim.AdamW(block.parameters())
    x = torch.randn(batch, length, width).to(device, dtype)

    def step() -> None:
        optimizer.zero_grad()
        block(x).float().square().mean().backward()
        optimizer.step()

    return step


def streaming(device: str) -> Work:
    """Large temporaries and little arithmetic: the allocator's cost shows."""
    x = torch.ones(16 << 20, device=device)
    return lambda: [((x * 2).relu() + x).sum().item() for _ in range(3)]


def measure(work: Work) -> tuple[float, float, float]:
    """Its seconds, and its CPU seconds in the program and in the system."""
    start, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF)
    work()
    after = resource.getrusage(resource.RUSAGE_SELF)
    return time.perf_counter() - start, after[0] - before[0], after[1] - before[1]


def main() -> None:
    torch.set_num_threads(1)
    pairs = {
        name: (training("cuda", dtype, *shape), training("cpu", torch.float32, *shape), rounds)
        for name, (dtype, shape, rounds) in CASES.items()
    }
    pairs["large temporaries"] = streaming("cuda"), streaming("cpu"), 3
    user = system = 0.0
    for name, (ours, theirs, rounds) in pairs.items():
        turns = [(measure(ours), measure(theirs)) for _ in range(1 + rounds)]
        print(f"{name}: {statistics.median(device[0] for device, _ in turns[1:])}")
        print(f"{name} on the CPU: {statistics.median(cpu[0] for _, cpu in turns[1:])}")
        user += sum(device[1] for device, _ in turns)
        system += sum(device[2] for device, _ in turns)
    print(f"system: {system}\nall: {user + system}")


if __name__ == "__main__":
    main()
