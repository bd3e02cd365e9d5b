"""Where CUDA's kernels have other rules than the CPU's, beyond the types that OpInfo lists."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from manyrank.torch_compat.state import native

pytestmark = pytest.mark.filterwarnings("ignore")


def rand(*shape, dtype=torch.float32, device="cuda"):
    return torch.rand(shape, device=device).to(dtype)


def longs(*values, device="cuda"):
    return torch.tensor(values, device=device)


def backward(function, *shape, device):
    function(rand(*shape, device=device).requires_grad_()).sum().backward()


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


ONLY_ON_THE_CPU = {
    "index_select by a CPU scalar": (
        lambda on: rand(3, device=on).index_select(0, torch.tensor(0)),
        "same device",
    ),
    "a CPU scalar as the target": (
        lambda on: F.cross_entropy(rand(3, device=on), torch.tensor(1)),
        "same device",
    ),
    "float32 LayerNorm": (
        lambda on: nn.LayerNorm(3).to(on)(rand(2, 3, dtype=torch.bfloat16, device=on)),
        "expected scalar type BFloat16 but found Float",
    ),
    "float32 GroupNorm": (
        lambda on: nn.GroupNorm(1, 3).to(on)(rand(2, 3, 2, dtype=torch.half, device=on)),
        "expected scalar type Half but found Float",
    ),
    "histogram": (lambda on: torch.histogram(rand(9, device=on), 3), "from the 'CUDA' backend"),
    "gelsd": (
        lambda on: torch.linalg.lstsq(rand(3, 2, device=on), rand(3, 1, device=on), driver="gelsd"),
        "other than `gels`",
    ),
    "mv of integers": (
        lambda on: longs([1, 2], device=on).mv(longs(1, 2, device=on)),
        "not implemented for 'Long'",
    ),
}


@pytest.mark.parametrize("name", ONLY_ON_THE_CPU)
def test_cuda_refuses_what_the_cpu_runs(name):
    call, cause = ONLY_ON_THE_CPU[name]
    call("cpu")
    with pytest.raises(RuntimeError, match=cause):
        call("cuda")


def test_autocast_still_runs_a_float32_norm_on_narrow_input():
    with torch.autocast("cuda", torch.bfloat16):
        assert nn.LayerNorm(3).cuda()(rand(2, 3, dtype=torch.bfloat16)).dtype == torch.float32


NONDETERMINISTIC = {
    "adaptive pooling": lambda on: backward(
        lambda x: F.adaptive_avg_pool2d(x, 2), 1, 1, 5, 5, device=on
    ),
    "grid_sample": lambda on: backward(
        lambda x: F.grid_sample(x, rand(1, 2, 2, 2, device=on)), 1, 1, 2, 2, device=on
    ),
    "2D cross_entropy": lambda on: F.cross_entropy(
        rand(1, 3, 1, 2, device=on), longs([[0, 1]], device=on)
    ),
    "histc": lambda on: rand(4, device=on).histc(),
    "weighted bincount": lambda on: longs(0, 1, device=on).bincount(rand(2, device=on)),
}


@pytest.mark.parametrize("name", NONDETERMINISTIC)
def test_deterministic_mode_refuses_atomic_sums(name, deterministic):
    NONDETERMINISTIC[name]("cpu")
    with pytest.raises(RuntimeError, match="does not have a deterministic implementation"):
        NONDETERMINISTIC[name]("cuda")
    torch.use_deterministic_algorithms(True, warn_only=True)
    with pytest.warns(UserWarning, match="does not have a deterministic implementation"):
        NONDETERMINISTIC[name]("cuda")


def test_deterministic_mode_allows_counts_and_plain_losses(deterministic):
    assert longs(0, 2, 2).histc(3, 0, 2).tolist() == longs(0, 2, 2).bincount().tolist() == [1, 0, 2]
    backward(lambda x: F.cross_entropy(x, longs(0, 1)), 2, 3, device="cuda")


def test_a_transform_in_float16_needs_a_power_of_two():
    signal = rand(8, dtype=torch.half)
    spectrum = torch.fft.rfft(signal)
    expected = torch.fft.rfft(signal.cpu().float()).to(torch.chalf)
    assert torch.equal(torch.view_as_real(spectrum).cpu(), torch.view_as_real(expected))
    assert torch.fft.irfft(spectrum).dtype == torch.half
    for refused in (lambda: torch.fft.rfft(signal[:6]), lambda: torch.fft.irfft(spectrum, n=6)):
        with pytest.raises(RuntimeError, match="powers of two"):
            refused()


def test_a_widened_op_writes_its_arguments_and_keeps_promotion():
    wide = torch.tensor([1 + 2j, 0.5j])
    narrow = wide.to("cuda", torch.chalf)
    assert (narrow / wide.cuda()).dtype == narrow.sum(dtype=torch.cfloat).dtype == torch.cfloat
    out = narrow.new_empty(0)
    assert torch.exp(narrow, out=out) is out and narrow.exp_() is narrow
    for result in (out, narrow):
        assert torch.equal(result.cpu().cfloat(), wide.exp().to(torch.chalf).cfloat())


def test_rrelu_in_float16_keeps_its_slopes_for_the_gradient():
    x = torch.full((64,), -1.0, device="cuda", dtype=torch.half, requires_grad=True)
    y = F.rrelu(x, training=True)
    y.sum().backward()
    assert y.dtype == torch.half and y.unique().numel() > 8 and torch.equal(x.grad, -y)


def test_booleans_and_complex_numbers_that_only_cuda_takes():
    mask = longs([1, 0], [1, 1]).bool()
    assert mask.trace().item() == 2 and torch.equal(mask.abs(), mask)
    assert torch.tensor([1j, complex("nan"), 2], device="cuda").nansum().item() == 2 + 1j


def test_a_device_scalar_fills_a_cpu_tensor():
    assert torch.ones(2).fill_(longs(3, 4).sum()).tolist() == [7, 7]


def test_a_cuda_type_as_the_default_tensor_type():
    torch.set_default_tensor_type(torch.cuda.DoubleTensor)
    try:
        made = torch.ones(1)
    finally:
        torch.set_default_tensor_type(torch.FloatTensor)
    assert (made.is_cuda, made.dtype) == (True, torch.float64)
    assert (torch.ones(1).is_cuda, torch.ones(1).dtype) == (False, torch.float32)


def test_a_foreach_op_is_one_op_that_counts_as_a_change_in_place():
    changed, added = [rand(2), rand(3)], [rand(2), rand(3)]
    expected = [one.cpu() + other.cpu() for one, other in zip(changed, added, strict=True)]
    product = changed[1] * rand(3).requires_grad_()
    heard = native().accesses_during(lambda: torch._foreach_add_(changed, added))
    assert [(name, writes) for name, *_, writes in heard] == [
        ("aten::_foreach_add_", writes) for writes in (True, True, False, False)
    ]
    assert all(map(torch.equal, (one.cpu() for one in changed), expected))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_a_foreach_op_takes_a_list_of_several_devices():
    tensors = [torch.ones(2, device=device) for device in ("cuda:0", "cuda:1", "cpu")]
    torch._foreach_mul_(tensors, 3)
    assert [tensor.tolist() for tensor in tensors] == [[3, 3]] * 3
    with pytest.raises(RuntimeError, match="same device"):
        torch._foreach_add_(tensors[:1], tensors[1:2])


def test_a_graph_replays_an_op_whose_result_is_expanded():
    with torch.library._scoped_library("rules", "DEF") as library:
        library.define("doubled_rows(Tensor x) -> Tensor")
        library.impl("doubled_rows", lambda x: (2 * x).expand(3, -1), "CPU")
        x, graph = torch.zeros(2, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            rows = torch.ops.rules.doubled_rows(x)
        x += 1
        graph.replay()
        assert rows.tolist() == [[2, 2]] * 3
