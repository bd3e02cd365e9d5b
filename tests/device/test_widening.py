"""Products of 16-bit floats accumulate in float32 and round once, as tensor cores do."""

import pytest
import torch
import torch.nn.functional as F

# Small whole numbers: every partial sum is exact in float32, but most are not in 16 bits.
PRODUCTS = {
    "mm": (torch.mm, (8, 600), (600, 5)),
    "mm, large": (torch.mm, (64, 600), (600, 48)),
    "linear, large": (F.linear, (64, 600), (48, 600), (48,)),
    "mm, transposed": (lambda a, b: a.t() @ b.t(), (600, 8), (5, 600)),
    "mm with out=": (lambda a, b: torch.mm(a, b, out=a.new_empty(0)), (8, 600), (600, 5)),
    "linear": (F.linear, (2, 8, 600), (5, 600), (5,)),
    "addmm_": (lambda c, a, b: c.addmm_(a, b, beta=2, alpha=3), (8, 5), (8, 600), (600, 5)),
    "bmm": (torch.bmm, (2, 8, 600), (2, 600, 5)),
    "baddbmm": (torch.baddbmm, (2, 8, 5), (2, 8, 600), (2, 600, 5)),
    "addbmm": (torch.addbmm, (8, 5), (6, 8, 100), (6, 100, 5)),
    "mv": (torch.mv, (8, 600), (600,)),
    "dot": (torch.dot, (600,), (600,)),
    "conv2d": (F.conv2d, (2, 64, 6, 6), (4, 64, 3, 3), (4,)),
}


def whole_numbers(shapes):
    draws = torch.Generator().manual_seed(0)
    return [torch.randint(0, 8, shape, generator=draws).double() for shape in shapes]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", PRODUCTS)
def test_the_result_is_the_exact_one_rounded_once(name, dtype):
    product, *shapes = PRODUCTS[name]
    exact = whole_numbers(shapes)
    result = product(*(operand.to("cuda", dtype) for operand in exact))
    assert result.dtype == dtype
    assert torch.equal(result.cpu(), product(*exact).to(dtype))


def test_a_convolutions_gradients_are_too():
    exact = [x.requires_grad_() for x in whole_numbers([(8, 4, 12, 12), (4, 4, 3, 3), (4,)])]
    narrow = [x.detach().to("cuda", torch.bfloat16).requires_grad_() for x in exact]
    for operands in (exact, narrow):
        F.conv2d(*operands).sum().backward()
    for ours, reference in zip(narrow, exact, strict=True):
        assert torch.equal(ours.grad.cpu(), reference.grad.bfloat16())


def test_operands_of_two_types_are_still_refused():
    square = torch.ones(2, 2, device="cuda")
    with pytest.raises(RuntimeError, match="same dtype"):
        square.bfloat16() @ square


def test_the_widened_copies_do_not_count_as_device_memory():
    square = torch.ones(256, 256, device="cuda", dtype=torch.bfloat16)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    square @ square
    assert torch.cuda.max_memory_allocated() - before == square.nbytes


@pytest.mark.parametrize(
    "norm",
    [
        torch.linalg.vector_norm,
        lambda x: torch.nn.utils.get_total_norm([x]),
        lambda x: torch.ops.aten.norm(x.view(1, -1), 2, [1]),
        lambda x: torch.linalg.vector_norm(x.bfloat16(), dtype=torch.float32),
    ],
)
def test_a_long_norm_is_the_exact_one_rounded_once(norm):
    values = torch.randint(200, (500_000,), generator=torch.Generator().manual_seed(0))
    result = norm(values.to("cuda", torch.float32))
    assert result.dtype == torch.float32
    assert result.item() == torch.tensor(int(values.square().sum()) ** 0.5).item()
