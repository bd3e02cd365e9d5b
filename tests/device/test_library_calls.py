"""Calls that training libraries make on the side, and that need more than a CPU kernel."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric
from torch.cuda._pin_memory_utils import pin_memory, unpin_memory

# The shapes of the operands. The last two are the factors.
PRODUCTS = {
    "mm": [(4, 300), (300, 5)],
    "bmm": [(2, 4, 300), (2, 300, 5)],
    "addmm": [(4, 5), (4, 300), (300, 5)],
    "baddbmm": [(2, 4, 5), (2, 4, 300), (2, 300, 5)],
}


def whole_numbers(shape, dtype):
    """Their sums of products are exact in float32, but not in a 16-bit float."""
    return torch.randint(0, 16, shape, generator=torch.Generator().manual_seed(0)).to(dtype)


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("widens", [True, False])
def test_a_product_with_out_dtype_rounds_once(name, dtype, widens):
    product, out_dtype = getattr(torch, name), torch.float32 if widens else dtype
    operands = [whole_numbers(shape, dtype) for shape in PRODUCTS[name]]
    expected = product(*(one.long() for one in operands)).to(out_dtype)
    operands = [one.cuda() for one in operands]
    out = torch.empty(0, dtype=out_dtype, device="cuda")
    assert product(*operands, out_dtype=out_dtype, out=out) is out
    for result in (out, product(*operands, out_dtype=out_dtype)):
        torch.testing.assert_close(result.cpu(), expected, rtol=0, atol=0)


def test_a_narrow_product_accumulates_in_place_in_float32():
    total = torch.full((1, 1), 1000.5, device="cuda")
    ones = torch.ones(1, 257, dtype=torch.bfloat16, device="cuda")
    torch.addmm(total, ones, ones.T, out_dtype=torch.float32, beta=2, alpha=3, out=total)
    assert total.item() == 2 * 1000.5 + 3 * 257


def test_out_dtype_keeps_float64():
    x = torch.full((1, 1), 1 + 2**-40, dtype=torch.float64, device="cuda")
    assert torch.mm(x, torch.ones_like(x), out_dtype=torch.float64).item() == 1 + 2**-40


def test_out_dtype_takes_only_the_types_that_cuda_does():
    single = torch.ones(2, 2, device="cuda")
    half = single.half()
    with pytest.raises(RuntimeError, match="same as input dtype or fp32"):
        torch.mm(single, single, out_dtype=torch.float16)
    with pytest.raises(RuntimeError, match="must have the same dtype"):
        torch.mm(half, single, out_dtype=torch.float32)
    with pytest.raises(RuntimeError, match="provided out tensor"):
        torch.mm(half, half, out_dtype=torch.float32, out=half.clone())
    with pytest.raises(RuntimeError, match="self dtype"):
        torch.addmm(single.double(), half, half, out_dtype=torch.float32)


def test_registered_memory_is_pinned_until_it_is_unregistered():
    x, other = torch.zeros(1024).share_memory_(), torch.zeros(1024)
    pin_memory(x.data_ptr(), x.nbytes)
    assert x.is_pinned() and x[5:].is_pinned() and x.untyped_storage().is_pinned()
    assert x.pin_memory() is x
    assert not other.is_pinned() and other.pin_memory().is_pinned()
    unpin_memory(x.data_ptr())
    assert not x.is_pinned()


def test_the_errors_of_registering_memory():
    runtime, memory = torch.cuda.cudart(), torch.zeros(300, dtype=torch.uint8)
    start = memory.data_ptr()
    assert runtime.cudaHostRegister(start + 100, 100, 0) == runtime.cudaError.success
    overlapping = [(0, 101), (199, 10), (120, 10), (0, 300)]
    assert {runtime.cudaHostRegister(start + at, size, 0) for at, size in overlapping} == {712}
    invalid = [(0, 8, 0), (start, 0, 0), (start, 8, 1 << 10)]
    assert {runtime.cudaHostRegister(*arguments) for arguments in invalid} == {1}
    assert runtime.cudaHostRegister(start, 100, 0) == 0
    assert [runtime.cudaHostUnregister(start + at) for at in (1, 0, 100, 100)] == [713, 0, 0, 713]
    with pytest.raises(torch.cuda.CudaError, match=r"registered memory region \(713\)"):
        torch.cuda.check_error(runtime.cudaHostUnregister(start))


def test_torch_answers_as_a_cuda_build():
    major, minor = map(int, torch.version.cuda.split(".")[:2])
    assert torch._C._cuda_getCompiledVersion() == 1000 * major + 10 * minor >= 12000
    assert hasattr(torch.cuda.CUDAGraph, "register_generator_state")


def test_resetting_the_compiler_makes_it_compile_again():
    graphs = []

    @torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
    def double(x):
        return x * 2

    x = torch.ones(1, device="cuda")
    double(x), double(x)
    torch.compiler.reset()
    assert (double(x).item(), len(graphs)) == (2, 2)


def test_what_training_loops_log_about_a_device():
    torch.cuda.empty_cache()
    before = torch.cuda.device_memory_used(1)
    x = torch.empty(6 << 20, device="cuda:1")
    assert torch.cuda.device_memory_used(x.device) == before + (24 << 20)
    assert torch.cuda.clock_rate() * 1000 == torch.cuda.get_device_properties().clock_rate
    for read in ("utilization", "memory_usage", "temperature", "power_draw"):
        assert getattr(torch.cuda, read)() == 0
        with pytest.raises(AssertionError, match="Invalid device id"):
            getattr(torch.cuda, read)(2)


def test_symmetric_memory_can_be_chosen_but_not_used():
    symmetric.set_backend("NCCL")
    assert symmetric.get_backend("cuda") == "NCCL"
    with pytest.raises(RuntimeError, match="allocation backend MPI"):
        symmetric.set_backend("MPI")
    with pytest.raises(NotImplementedError, match="manyrank cannot run symmetric memory"):
        symmetric.empty(4, device="cuda")


def test_a_pool_of_nccls_memory():
    backend = dist.ProcessGroupNCCL(dist.HashStore(), 0, 1)
    pool = torch.cuda.MemPool(backend.mem_allocator)
    with torch.cuda.use_mem_pool(pool):
        x = torch.ones(4, device="cuda")
    backend.register_mem_pool(pool, symm=True)
    assert [segment["address"] for segment in pool.snapshot()] == [x.data_ptr()]
    backend.deregister_mem_pool(pool)


def test_graph_safe_state_is_shared_and_not_copied():
    torch.cuda.manual_seed(1)
    default = torch.cuda.default_generators[torch.cuda.current_device()]
    own, other = default.graphsafe_get_state(), default.clone_state().manual_seed(2)
    default.graphsafe_set_state(other)
    drawn = torch.rand(4, device="cuda")
    default.graphsafe_set_state(own)
    twin = torch.Generator("cuda").manual_seed(2)
    assert torch.equal(drawn, torch.rand(4, device="cuda", generator=twin))
    assert other.get_offset() == twin.get_offset() > 0
    assert (default.initial_seed(), default.get_offset()) == (1, 0)
