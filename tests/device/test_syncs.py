"""Which ops make the CPU wait for the GPU, as torch.cuda.set_sync_debug_mode shows it."""

import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

MESSAGE = "called a synchronizing CUDA operation"


@pytest.fixture
def t():
    """Made beforehand, since a copy to the device waits too."""
    on_cpu = {
        "x": torch.tensor([1.0, 2.0, 3.0, 4.0]),
        "pair": torch.tensor([5.0, 6.0]),
        "number": torch.tensor(7.0),
        "index": torch.tensor([0, 2]),
        "counts": torch.tensor([1, 2, 0, 1]),
        "mask": torch.tensor([True, False, True, False]),
        "matrix": torch.eye(4),
    }
    on_device = {name: tensor.cuda() for name, tensor in on_cpu.items()}
    yield SimpleNamespace(cpu=SimpleNamespace(**on_cpu), **on_device)
    torch.cuda.set_sync_debug_mode("default")


def assign(target, index, value):
    target[index] = value


WAITS = {
    "item": lambda t: t.number.item(),
    "copy to the CPU": lambda t: t.x.cpu(),
    "copy from the CPU": lambda t: t.cpu.x.cuda(),
    "stream synchronize": lambda t: torch.cuda.current_stream().synchronize(),
    "nonzero": lambda t: t.x.nonzero(),
    "x[mask]": lambda t: t.x[t.mask],
    "x[CPU index]": lambda t: t.x[t.cpu.index],
    "x[list]": lambda t: t.x[[0, 2]],
    "x[mask] = tensor": lambda t: assign(t.x, t.mask, t.pair),
    "x[mask] = device scalar": lambda t: assign(t.x, t.mask, t.number),
    "x[CPU index] = device scalar": lambda t: assign(t.x, t.cpu.index, t.number),
    "x[index] = CPU scalar": lambda t: assign(t.x, t.index, t.cpu.number),
    "masked_fill by a device scalar": lambda t: t.x.masked_fill(t.mask, t.number),
    "index_fill by a device scalar": lambda t: t.x.index_fill(0, t.index, t.number),
    "fill_ of a CPU tensor": lambda t: t.cpu.x.fill_(t.number),
    "repeat_interleave by a tensor": lambda t: t.x.repeat_interleave(t.counts),
    "one_hot": lambda t: F.one_hot(t.counts),
    "histc without a range": lambda t: t.x.histc(4),
    "inverse": lambda t: torch.linalg.inv(t.matrix),
    "svd": lambda t: torch.linalg.svdvals(t.matrix),
    "eigh": lambda t: torch.linalg.eigh(t.matrix),
}
DOES_NOT_WAIT = {
    "add": lambda t: t.x + t.cpu.number,
    "non-blocking copy": lambda t: t.cpu.x.cuda(non_blocking=True),
    "copy of nothing": lambda t: t.x[:0].cpu(),
    "copy between devices": lambda t: t.x.to("cuda:1"),
    "x[index]": lambda t: t.x[t.index],
    "x[CPU mask]": lambda t: t.x[t.cpu.mask],
    "x[mask] = number": lambda t: assign(t.x, t.mask, 1.0),
    "x[CPU mask] = device scalar": lambda t: assign(t.x, t.cpu.mask, t.number),
    "x[index] = device scalar": lambda t: assign(t.x, t.index, t.number),
    "masked_fill by a CPU scalar": lambda t: t.x.masked_fill(t.mask, t.cpu.number),
    "fill_ by a device scalar": lambda t: t.x.fill_(t.number),
    "repeat_interleave by a number": lambda t: t.x.repeat_interleave(2),
    "repeat_interleave with output_size": lambda t: t.x.repeat_interleave(t.counts, output_size=4),
    "one_hot with num_classes": lambda t: F.one_hot(t.counts, 3),
    "histc with a range": lambda t: t.counts.histc(3, 0, 2),
    "isin": lambda t: torch.isin(t.counts, t.index),
    "randperm": lambda t: torch.randperm(8, device="cuda"),
    "inverse without checks": lambda t: torch.linalg.inv_ex(t.matrix),
    "attention": lambda t: (
        F.scaled_dot_product_attention(
            *[t.matrix.repeat(1, 1, 1, 2).bfloat16().requires_grad_()] * 3, is_causal=True
        )
        .sum()
        .backward()
    ),
    # These two wait, but PyTorch's debug mode does not see them.
    "device synchronize": lambda t: torch.cuda.synchronize(),
    "event synchronize": lambda t: torch.cuda.current_stream().record_event().synchronize(),
}


@pytest.mark.parametrize("name", [*WAITS, *DOES_NOT_WAIT])
def test_the_debug_mode_warns_of_a_wait(name, t):
    torch.cuda.set_sync_debug_mode("warn")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        (WAITS | DOES_NOT_WAIT)[name](t)
    assert any(MESSAGE in str(warning.message) for warning in caught) == (name in WAITS)


def test_the_error_mode_stops_the_op_until_it_is_turned_off(t):
    torch.cuda.set_sync_debug_mode("error")
    assert torch.cuda.get_sync_debug_mode() == 2
    with pytest.raises(RuntimeError, match=MESSAGE):
        t.x[t.mask] = t.pair
    with pytest.raises(RuntimeError, match="invalid value of debug_mode"):
        torch.cuda.set_sync_debug_mode(3)
    torch.cuda.set_sync_debug_mode("default")
    assert t.x.tolist() == [1, 2, 3, 4]
