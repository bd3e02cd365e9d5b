"""Triton kernels on a virtual device, against PyTorch's CPU ops. These need Triton and a job.

./dev test-all runs them through tests/commands/test_triton.py, and ./dev test-wheel directly.
"""

import pytest
import torch
import triton
import triton.language as tl
from torch.testing import assert_close
from triton.language import exp, static_range
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.language.extra.libdevice import rsqrt

from manyrank.torch_compat import native


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@triton.jit
def scale(x, out, n, factor, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, mask=i < n) * factor.to(tl.float32), mask=i < n)


@triton.jit
def apply(x, out, FUNCTION: tl.constexpr, N: tl.constexpr):
    i = tl.arange(0, N)
    tl.store(out + i, FUNCTION(tl.load(x + i)))


def applied(function, x, dtype=None):
    out = torch.empty(x.shape, dtype=dtype or x.dtype, device="cuda")
    apply[(1,)](x.cuda(), out, function, x.numel())
    return out.cpu()


def test_the_race_checker_hears_of_exactly_the_lanes_that_are_used():
    x, out = torch.rand(100, device="cuda"), torch.zeros(100, device="cuda")
    side = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        heard = native().accesses_during(lambda: scale[(2,)](x[10:], out, 40, 2.0, 32))
    torch.cuda.synchronize()
    assert [row[2:] for row in heard] == [
        (x.data_ptr() + 40, 128, False),
        (out.data_ptr(), 128, True),
        (x.data_ptr() + 168, 32, False),
        (out.data_ptr() + 128, 32, True),
    ]
    assert {row[0] for row in heard} == {"the Triton kernel scale"}
    assert 0 not in {row[1] for row in heard}
    assert torch.equal(out.cpu(), torch.cat([2 * x.cpu()[10:50], torch.zeros(60)]))


def test_the_autotuner_runs_its_first_configuration_once():
    @triton.autotune([triton.Config({"STEP": n}) for n in (3, 5)], key=[], cache_results=True)
    @triton.heuristics({"TWICE": lambda args: True})
    @triton.jit
    def count(total, STEP: tl.constexpr, TWICE: tl.constexpr):
        tl.atomic_add(total, STEP.value * (2 if TWICE else 1))

    total = torch.zeros(1, dtype=torch.int32, device="cuda")
    count[lambda meta: [meta["STEP"]]](total)
    assert total.item() == 3 * 3 * 2


LIBDEVICE = {
    **{name: getattr(torch, name) for name in "rsqrt tanh expm1 log1p erf erfinv asin".split()},
    "fast_expf": torch.exp,
    "floor": torch.floor,
    "lgamma": torch.lgamma,
    "tgamma": lambda x: x.lgamma().exp(),
    "normcdf": lambda x: (1 + torch.erf(x / 2**0.5)) / 2,
    "erfcinv": lambda x: torch.erfinv(1 - x.double()).float(),
    "rcp_rn": torch.reciprocal,
    "float_as_int": lambda x: x.view(torch.int32),
    "float2int_ru": lambda x: x.ceil().int(),
}


@pytest.mark.parametrize("name", LIBDEVICE)
@pytest.mark.parametrize("module", [libdevice, cuda_libdevice])
def test_libdevice(module, name):
    imported = getattr(module, name)

    @triton.jit
    def function(x):
        return imported(x)

    x = torch.rand(64) * 0.9 + 0.05
    expected = LIBDEVICE[name](x)
    assert_close(applied(function, x, expected.dtype), expected)


def test_functions_are_found_however_they_were_imported():
    @triton.jit
    def function(x):
        for _ in static_range(2):
            x = rsqrt(x) + libdevice.pow(x, 2.0) + tl.extra.cuda.libdevice.tanh(x)
        return exp(-x) + x.sum(0)

    x = y = torch.rand(8) + 1
    for _ in range(2):
        y = y.rsqrt() + y**2 + y.tanh()
    assert_close(applied(function, x), (-y).exp() + y.sum())
    assert "np" not in globals()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_narrow_floats_round_as_pytorchs_do(dtype):
    @triton.jit
    def same(x):
        return x

    # Every bfloat16 has the ties of the 8-bit floats, and the last row has those of bfloat16.
    bits = torch.arange(1 << 16, dtype=torch.int32) << 16
    x = torch.cat([bits, bits + 0x7FFF, bits + 0x8001, bits + 0x8000]).view(torch.float32)
    limit = torch.inf if dtype == torch.bfloat16 else torch.finfo(dtype).max
    expected = x.clamp(-limit, limit).to(dtype)
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    assert_close(applied(same, x, dtype).float(), expected.float(), **exactly)
    assert_close(applied(same, expected, torch.float32), expected.float(), **exactly)


def test_bfloat16_arithmetic_comparisons_and_reductions():
    @triton.jit
    def function(x):
        y = tl.where(x < -0.5, -x * x, x + 1.5) + (x > 0).to(tl.bfloat16)
        return tl.cumsum(y, 0).to(x.dtype) - tl.sum(x) + tl.argmax(x, 0).to(tl.bfloat16)

    x = torch.randn(16).bfloat16()
    y = torch.where(x < -0.5, -x * x, x + 1.5) + (x > 0)
    assert torch.equal(applied(function, x), y.cumsum(0) - x.sum() + x.argmax())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_tiled_product(dtype):
    @triton.jit
    def product(a, b, out, K, N: tl.constexpr):
        rows, total = tl.arange(0, N), tl.zeros((N, N), tl.float32)
        for start in range(0, K, N):
            k = start.to(tl.int64) + rows
            left = tl.load(a + rows[:, None] * K + k[None, :], mask=k[None, :] < K, other=0.0)
            right = tl.load(b + k[:, None] * N + rows[None, :], mask=k[:, None] < K, other=0.0)
            total = tl.dot(left, right, total)
        tl.store(out + rows[:, None] * N + rows[None, :], total)

    a, b = torch.randn(16, 40).to(dtype), torch.randn(40, 16).to(dtype)
    out = torch.empty(16, 16, device="cuda")
    product[(1,)](a.cuda(), b.cuda(), out, 40, 16, num_warps=8)
    assert_close(out.cpu(), (a.double() @ b.double()).float())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_atomic_adds_to_one_address_all_count(dtype):
    @triton.jit
    def tally(counts):
        i = tl.arange(0, 8)
        tl.atomic_add(counts + i % 2, i.to(counts.dtype.element_ty), mask=i < 7)

    counts = torch.zeros(2, dtype=dtype, device="cuda")
    tally[(1, 3)](counts)
    assert counts.tolist() == [3 * (0 + 2 + 4 + 6), 3 * (1 + 3 + 5)]


def test_pythons_own_words_work_lane_by_lane():
    @triton.jit
    def function(x):
        return tl.where((x > 1 and x < 5) or not (x < 7), min(x, 3), max(-x, -5))

    assert applied(function, torch.arange(8)).tolist() == [0, -1, 2, 3, 3, -5, -5, 3]


def test_tritons_own_sort_and_random_numbers_run():
    @triton.jit
    def ordered(x):
        return tl.sort(x)

    @triton.jit
    def first_word(x):
        return tl.randint(0, x).to(tl.uint32, bitcast=True).to(tl.int64)

    x = torch.randn(8)
    assert torch.equal(applied(ordered, x), x.sort().values)
    # The published answer of Philox4x32-10 for a key and a counter of zero.
    assert applied(first_word, torch.zeros(1, dtype=torch.int32), torch.int64) == 0x6627E8D5


def test_a_reduction_with_a_function_of_its_own():
    @triton.jit
    def larger_in_size(a, b):
        return tl.where(tl.abs(a) > tl.abs(b), a, b)

    @triton.jit
    def function(x):
        return x * 0 + tl.reduce(x, -1, larger_in_size)

    x = torch.tensor([1, -7, 3, 5], dtype=torch.bfloat16)
    assert applied(function, x).tolist() == [-7] * 4


def test_pointers_may_be_chosen_or_loaded():
    @triton.jit
    def gather(a, b, table, out):
        i = tl.arange(0, 2)
        loaded = tl.load(table + i).to(tl.pointer_type(tl.float32))
        tl.store(out + i, tl.load(tl.where(i == 0, a + i, b + i)) + tl.load(loaded))

    a, b, out = (torch.tensor(pair, device="cuda") for pair in ([1.0, 2], [10.0, 20], [0.0, 0]))
    gather[(1,)](a, b, torch.tensor([b.data_ptr(), a.data_ptr()], device="cuda"), out)
    assert out.tolist() == [1 + 10, 20 + 1]


def test_a_descriptor_pads_what_lies_outside():
    from triton.tools.tensor_descriptor import TensorDescriptor

    @triton.jit
    def total(tiles, out):
        tl.store(out, tl.sum(tiles.load([2, 0])))

    x, out = torch.rand(4, 8, device="cuda"), torch.empty(1, device="cuda")
    total[(1,)](TensorDescriptor.from_tensor(x, [4, 8]), out)
    assert_close(out.cpu()[0], x.cpu()[2:].sum())


@torch.library.triton_op("manyrank_test::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    torch.library.wrap_triton(scale)[(triton.cdiv(x.numel(), 16),)](x, out, x.numel(), 3.0, 16)
    return out


triple.register_autograd(lambda context, grad: triple(grad))


@pytest.mark.parametrize("prepare", [lambda function: function, torch.compile])
def test_a_triton_op_has_values_and_gradients(prepare):
    x = torch.randn(20, device="cuda", requires_grad=True)
    y = prepare(lambda x: triple(x).square())(x)
    y.sum().backward()
    assert_close((y, x.grad), (9 * x * x, 18 * x))


def test_a_cuda_graph_records_a_launch_and_replays_it():
    x, graph = torch.zeros(8, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = torch.empty_like(x)
        scale[(1,)](x + 1, out, 8, 2.0, BLOCK=8)
    assert out.isnan().all()
    for value in (1, 5):
        x.fill_(value)
        graph.replay()
        assert out.tolist() == [2 * (value + 1)] * 8


def test_a_plain_launch_compiles_into_one_graph():
    @torch.compile(fullgraph=True)
    def function(x):
        out = torch.empty_like(x)
        scale[(1,)](x, out, 8, 2.0, BLOCK=8)
        return out + 1

    x = torch.randn(8, device="cuda")
    assert_close(function(x), 2 * x + 1)


def test_the_driver_describes_the_virtual_device():
    driver = triton.runtime.driver.active
    properties = torch.cuda.get_device_properties(0)
    assert (driver.get_current_target().backend, driver.get_current_target().arch) == ("cuda", 90)
    count = driver.utils.get_device_properties(0)["multiprocessor_count"]
    assert count == properties.multi_processor_count


def test_mistakes_in_a_launch_are_named():
    x = torch.ones(8, device="cuda")
    with pytest.raises(ValueError, match=r"argument x cannot be accessed.*cpu tensor"):
        scale[(1,)](x.cpu(), x, 8, 2.0, 8)
    with pytest.raises(KeyError, match="num_wraps"):
        scale[(1,)](x, x, 8, 2.0, 8, num_wraps=4)
    with pytest.raises(RuntimeError, match="grid"):
        scale[(1, 65536)](x, x, 8, 2.0, 8)
    with pytest.raises(RuntimeError, match="outside of the scope of a kernel"):
        scale(x, x, 8, 2.0, 8)


def test_what_needs_compiled_code_says_so():
    @triton.jit
    def assembly(x):
        return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.float32, True, 1)

    @triton.jit
    def rounded_down(x):
        return libdevice.add_rd(x, x)

    for function, words in [(assembly, "inline assembly"), (rounded_down, "libdevice's fadd_rd")]:
        with pytest.raises(NotImplementedError, match=f"manyrank cannot run {words}"):
            applied(function, torch.ones(2))
    with pytest.raises(NotImplementedError, match="compiled Triton kernel's 'n_regs'"):
        _ = scale.warmup(torch.float32, torch.float32, 8, 2.0, 8, grid=(1,)).n_regs
