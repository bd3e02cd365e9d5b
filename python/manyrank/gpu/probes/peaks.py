"""The allocated and reserved peaks of a few allocations and small training steps, in bytes."""

import functools
import gc
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn

from manyrank.gpu.batch import Json
from manyrank.gpu.probes.common import Op, rand

MEBIBYTE = 1 << 20


def _hold(*sizes: int) -> list[torch.Tensor]:
    return [torch.empty(size, dtype=torch.uint8, device="cuda") for size in sizes]


def _grow() -> None:
    for mebibytes in (12, 14, 16, 30):
        _hold(mebibytes * MEBIBYTE)


def _reuse_on_another_stream() -> None:
    _hold(12 * MEBIBYTE)
    with torch.cuda.stream(torch.cuda.Stream()):
        _hold(12 * MEBIBYTE)


def _train(
    model: nn.Module, batch: torch.Tensor, make: Callable[..., torch.optim.Optimizer], mixed: bool
) -> None:
    optimizer = make(model.cuda().parameters(), lr=0.01)
    for _ in range(2):  # the second step has the optimizer's state
        with torch.autocast("cuda", torch.bfloat16, enabled=mixed):
            loss = model(batch).float().square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def _mlp(make: Callable[..., torch.optim.Optimizer], mixed: bool = False) -> None:
    model = nn.Sequential(nn.Linear(256, 2048), nn.GELU(), nn.Linear(2048, 256))
    _train(model, rand(64, 256), make, mixed)


def _transformer(mixed: bool) -> None:
    layer = nn.TransformerEncoderLayer(128, 4, 256, batch_first=True)
    model = nn.Sequential(nn.Embedding(500, 128), layer, nn.Linear(128, 500))
    _train(model, torch.randint(500, (2, 128), device="cuda"), torch.optim.AdamW, mixed)


def _convolutions() -> None:
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3))
    _train(model, rand(8, 3, 32, 32), torch.optim.SGD, mixed=False)


def _attention() -> None:
    query = rand(1, 2, 512, 64, dtype=torch.bfloat16).requires_grad_()
    F.scaled_dot_product_attention(query, query, query, is_causal=True).sum().backward()


def _measure(work: Op) -> Json:
    """Starts from an empty cache, so that no result depends on the probes before it."""
    gc.collect()
    torch.cuda.synchronize()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    work()
    gc.collect()
    torch.cuda.synchronize()
    return {
        "allocated": torch.cuda.max_memory_allocated() - before[0],
        "reserved": torch.cuda.max_memory_reserved() - before[1],
        # What stays allocated afterwards is a library's workspace.
        "notes": {"before": before, "after": torch.cuda.memory_allocated()},
    }


WORK: dict[str, Op] = {
    "one byte": lambda: _hold(1),
    "small blocks": lambda: _hold(513, 70_000, MEBIBYTE, MEBIBYTE),
    "middle blocks": lambda: _hold(MEBIBYTE + 1, 9 * MEBIBYTE, 9 * MEBIBYTE + 1),
    "large blocks": lambda: _hold(10 * MEBIBYTE, 21 * MEBIBYTE + 1),
    "growing blocks, each freed": _grow,
    "a freed block and another stream": _reuse_on_another_stream,
    "one matrix product": lambda: rand(64, 64) @ rand(64, 64),
    "MLP with SGD": lambda: _mlp(torch.optim.SGD),
    "MLP with AdamW": lambda: _mlp(torch.optim.AdamW),
    "MLP with fused AdamW": lambda: _mlp(functools.partial(torch.optim.AdamW, fused=True)),
    "MLP with AdamW under autocast": lambda: _mlp(torch.optim.AdamW, mixed=True),
    "causal attention": _attention,
    "transformer": lambda: _transformer(mixed=False),
    "transformer under autocast": lambda: _transformer(mixed=True),
    "convolutions": _convolutions,
}
PROBES = {name: functools.partial(_measure, work) for name, work in WORK.items()}
