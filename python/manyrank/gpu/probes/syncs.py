"""Which ops make the host wait for the device."""

import functools
import warnings
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from manyrank.gpu.batch import Json
from manyrank.gpu.probes.common import Op, is_virtual, join_group_of_one, longs, rand

SYNC_WARNING = "called a synchronizing CUDA operation"
SLOW_KERNEL_CYCLES = 100_000_000


class Inputs:
    """Made beforehand, since a copy to the device waits too."""

    def __init__(self) -> None:
        self.x, self.pair = rand(4) + 0.5, rand(2)
        self.matrix = rand(4, 4) + 4 * torch.eye(4, device="cuda")
        self.index, self.counts = longs(0, 2), longs(1, 2, 0, 1)
        self.mask = longs(1, 0, 1, 0).bool()
        self.cpu, self.pinned = torch.ones(4), torch.ones(4).pin_memory()
        self.weight = nn.Parameter(rand(4, 4))
        self.weight.grad = rand(4, 4)


def _scaled_step(t: Inputs, **options: bool) -> None:
    scaler, optimizer = torch.amp.GradScaler("cuda"), torch.optim.AdamW([t.weight], **options)
    scaler.scale(t.weight.sum()).backward()
    scaler.step(optimizer)
    scaler.update()


OPS: dict[str, Callable[[Inputs], object]] = {
    "add": lambda t: t.x + 1,
    "matrix product": lambda t: t.matrix @ t.matrix,
    "item": lambda t: t.x.sum().item(),
    "bool": lambda t: bool(t.x[0]),
    "tolist": lambda t: t.x.tolist(),
    "repr": lambda t: repr(t.x),
    "stream synchronize": lambda t: torch.cuda.current_stream().synchronize(),
    "copy to the CPU": lambda t: t.x.cpu(),
    "copy to pinned memory": lambda t: t.pinned.copy_(t.x),
    "non-blocking copy to pinned memory": lambda t: t.pinned.copy_(t.x, non_blocking=True),
    "non-blocking copy to pageable memory": lambda t: t.cpu.copy_(t.x, non_blocking=True),
    "copy from the CPU": lambda t: t.cpu.cuda(),
    "copy from pinned memory": lambda t: t.pinned.cuda(),
    "non-blocking copy from pinned memory": lambda t: t.pinned.cuda(non_blocking=True),
    "non-blocking copy from pageable memory": lambda t: t.cpu.cuda(non_blocking=True),
    "tensor of a list": lambda t: torch.tensor([1.0, 2.0], device="cuda"),
    "full": lambda t: torch.full((2,), 1.0, device="cuda"),
    "multiply by a CPU scalar tensor": lambda t: t.x * torch.tensor(2.0),
    "fill_ with a device scalar": lambda t: t.pair.fill_(t.x[0]),
    "arange to a device scalar": lambda t: torch.arange(t.index[1], device="cuda"),
    "x[index]": lambda t: t.x[t.index],
    "x[list]": lambda t: t.x[[0, 2]],
    "x[device scalar]": lambda t: t.x[t.index[0]],
    "x[:device scalar]": lambda t: t.x[: t.index[1]],
    "x[mask]": lambda t: t.x[t.mask],
    "x[0] = number": lambda t: t.x.__setitem__(0, 1.0),
    "x[index] = number": lambda t: t.x.__setitem__(t.index, 1.0),
    "x[index] = tensor": lambda t: t.x.__setitem__(t.index, t.pair),
    "x[mask] = number": lambda t: t.x.__setitem__(t.mask, 1.0),
    "x[mask] = tensor": lambda t: t.x.__setitem__(t.mask, t.pair),
    "index_put_ that accumulates": lambda t: t.x.index_put_((t.index,), t.pair, accumulate=True),
    "index_add_": lambda t: t.x.index_add_(0, t.index, t.pair),
    "masked_fill": lambda t: t.x.masked_fill(t.mask, 0),
    "masked_scatter": lambda t: t.x.masked_scatter(t.mask, t.pair),
    "masked_select": lambda t: t.x.masked_select(t.mask),
    "where of three": lambda t: torch.where(t.mask, t.x, 0.0),
    "where of one": lambda t: torch.where(t.mask),
    "nonzero": lambda t: t.x.nonzero(),
    "unique": lambda t: t.counts.unique(),
    "unique_consecutive": lambda t: t.counts.unique_consecutive(),
    "bincount": lambda t: t.counts.bincount(),
    "histc": lambda t: t.x.histc(4),
    "histc with bounds": lambda t: t.x.histc(4, 0, 2),
    "repeat_interleave by a number": lambda t: t.x.repeat_interleave(2),
    "repeat_interleave by a tensor": lambda t: t.x.repeat_interleave(t.counts),
    "repeat_interleave with output_size": lambda t: t.x.repeat_interleave(t.counts, output_size=4),
    "one_hot": lambda t: F.one_hot(t.counts),
    "one_hot with num_classes": lambda t: F.one_hot(t.counts, 3),
    "equal": lambda t: torch.equal(t.x, t.x + 1),
    "allclose": lambda t: torch.allclose(t.x, t.x),
    "isin": lambda t: torch.isin(t.counts, t.index),
    "sort": lambda t: t.x.sort(),
    "topk": lambda t: t.x.topk(2),
    "median": lambda t: t.x.median(),
    "quantile": lambda t: t.x.quantile(0.5),
    "randperm": lambda t: torch.randperm(4, device="cuda"),
    "multinomial": lambda t: torch.multinomial(t.x, 2),
    "normal of tensors": lambda t: torch.normal(t.x, t.x),
    "cross_entropy": lambda t: F.cross_entropy(t.weight, t.counts).backward(),
    "embedding": lambda t: F.embedding(t.index, t.weight).sum().backward(),
    "clip_grad_norm_": lambda t: nn.utils.clip_grad_norm_([t.weight], 1.0),
    "AdamW": lambda t: torch.optim.AdamW([t.weight]).step(),
    "fused AdamW": lambda t: torch.optim.AdamW([t.weight], fused=True).step(),
    "GradScaler": _scaled_step,
    "GradScaler with fused AdamW": lambda t: _scaled_step(t, fused=True),
    "inverse": lambda t: torch.linalg.inv(t.matrix),
    "inverse without checks": lambda t: torch.linalg.inv_ex(t.matrix),
    "svd": lambda t: torch.linalg.svd(t.matrix),
}


def _is_flagged_by_torch(op: Op) -> bool:
    """By a warning, since torch's parsers of indices and arguments can swallow an error."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            op()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return any(SYNC_WARNING in str(warning.message) for warning in caught)


def _outlasts(queue_work: Op, op: Op) -> bool:
    """Whether work that was queued before the op is done when the op returns."""
    done = torch.cuda.Event()
    queue_work()
    done.record()
    op()
    has_waited = bool(done.query())
    torch.cuda.synchronize()
    return has_waited


def _queue_a_transfer() -> None:
    """On the current stream. Outside a batch, the call would also make that stream wait for it."""
    join_group_of_one()
    options = dist.AllreduceOptions()
    options.asyncOp = False
    tensor, backend = rand(1), dist.group.WORLD._get_backend(torch.device("cuda"))
    backend._group_start()
    dist.group.WORLD.allreduce([tensor], options)
    backend._group_end()


def _measure(op: Callable[[Inputs], object]) -> Json:
    def fresh() -> Op:
        return functools.partial(op, Inputs())

    fresh()()  # a first call also loads kernels and libraries, which may wait
    if is_virtual():
        # It calls a transfer unfinished until something has waited for it.
        return {"waits": _outlasts(_queue_a_transfer, fresh())}
    # The debug mode misses waits inside CUDA's libraries. This second opinion depends on timing.
    outlasts = _outlasts(lambda: torch.cuda._sleep(SLOW_KERNEL_CYCLES), fresh())
    return {"waits": _is_flagged_by_torch(fresh()), "notes": {"outlasts_a_slow_kernel": outlasts}}


PROBES = {name: functools.partial(_measure, op) for name, op in OPS.items()}
