import multiprocessing

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader


def test_each_priority_has_a_pool_of_streams():
    pools = [{torch.cuda.Stream(priority=level) for _ in range(40)} for level in (0, -1, -3)]
    assert [len(pool) for pool in pools] == [32] * 3
    assert len(set.union(*pools)) == 96
    with torch.cuda.stream(torch.cuda.Stream(priority=-100)):
        assert torch.cuda.current_stream().priority == -3
    assert torch.cuda.Stream(priority=5).priority == torch.cuda.current_stream().priority == 0


def test_streams_and_events():
    stream = torch.cuda.Stream(device=1)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    stream.wait_stream(torch.cuda.current_stream(1))
    with torch.cuda.stream(stream):
        assert torch.cuda.current_stream() == stream != torch.cuda.default_stream()
        start.record()
        torch.ones(4, device="cuda:1").record_stream(stream)
        end.record()
    assert torch.cuda.current_stream(1) == torch.cuda.default_stream(1)
    torch.cuda.current_stream().wait_event(end)
    end.synchronize()
    assert end.query() and stream.query()
    assert start.elapsed_time(end) > 0


def test_the_accelerator_api():
    assert torch.accelerator.device_count() == 2
    with torch.accelerator.device_index(1), torch.Stream() as stream:
        assert torch.accelerator.current_stream() == stream
        assert stream.device == torch.device("cuda:1")
        event = stream.record_event()
        torch.accelerator.synchronize()
        assert event.query()
        assert torch.accelerator.memory_allocated() == torch.cuda.memory_allocated(1)


def test_properties():
    assert "manyrank" in torch.cuda.get_device_name(1)
    assert torch.cuda.get_device_capability() == (9, 0)
    assert torch.cuda.is_bf16_supported()
    assert torch.cuda.get_device_properties(0).total_memory == 80 << 30
    assert torch.cuda.nccl.version() >= (2, 27)
    with torch.cuda.nvtx.range("anything"):
        torch.cuda.empty_cache()


def test_memory_statistics():
    before = torch.cuda.memory_allocated(1)
    torch.cuda.reset_peak_memory_stats(1)
    x = torch.ones(1000, device="cuda:1")
    y = x * 2
    del x
    assert torch.cuda.memory_allocated(1) == before + 4096
    assert torch.cuda.max_memory_allocated(1) == before + 8192
    assert torch.cuda.mem_get_info(1)[0] == (80 << 30) - torch.cuda.memory_reserved(1) < 80 << 30
    assert "Allocated memory" in torch.cuda.memory_summary(y.device)


def test_the_cap_holds_for_new_tensors_and_for_results():
    with pytest.raises(torch.OutOfMemoryError, match=r"CUDA out of memory.*81\.00 GiB"):
        torch.empty(81 << 30, dtype=torch.uint8, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        torch.ones(1, device="cuda").expand(1 << 36) + 1
    torch.cuda.set_per_process_memory_fraction(1 / 80 / 1024, 1)
    try:
        x = torch.ones(150_000, device="cuda:1")
        with pytest.raises(torch.OutOfMemoryError, match=r"allowed 1\.00 MiB"):
            x + 1
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, 1)


def test_random_state_is_per_device_and_apart_from_the_cpu():
    torch.manual_seed(3)
    cpu_state, state = torch.get_rng_state(), torch.cuda.get_rng_state(0)
    first = F.dropout(torch.rand(64, device="cuda:0"))
    assert first.isfinite().all()
    assert not torch.equal(first, F.dropout(torch.rand(64, device="cuda:0")))
    assert torch.equal(first.cpu(), F.dropout(torch.rand(64, device="cuda:1")).cpu())
    torch.cuda.set_rng_state(state, 0)
    assert torch.equal(first, F.dropout(torch.rand(64, device="cuda:0")))
    assert torch.equal(cpu_state, torch.get_rng_state())
    assert state.numel() == 16


def test_a_generator_must_be_of_the_device():
    draws = [
        torch.randn(4, device="cuda", generator=torch.Generator("cuda").manual_seed(1))
        for _ in range(2)
    ]
    assert torch.equal(*draws)
    with pytest.raises(RuntimeError, match="Expected a 'cuda' device type for generator"):
        torch.randn(4, device="cuda", generator=torch.Generator())


def test_activation_checkpointing_replays_dropout():
    x = torch.ones(64, device="cuda", requires_grad=True)
    y = checkpoint(F.dropout, x, use_reentrant=False)
    y.sum().backward()
    assert torch.equal(x.grad, y)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_follows_cudas_lists(dtype):
    x = torch.ones(2, 2, device="cuda")
    with torch.autocast("cuda", dtype):
        assert (x @ x).dtype == dtype
        assert (x @ x).softmax(0).dtype == torch.float32


def test_grad_scaler_skips_an_overflowing_step():
    weight = nn.Parameter(torch.ones(1, 1, device="cuda"))
    optimizer = torch.optim.SGD([weight], lr=0.25)
    scaler = torch.amp.GradScaler(init_scale=2.0**16)
    history = []
    for _ in range(2):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.float16):
            loss = (torch.ones(1, 1, device="cuda") @ weight).sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        history.append((weight.item(), scaler.get_scale()))
    assert history == [(1.0, 2.0**15), (0.75, 2.0**15)]


def test_pinned_memory_and_forked_loader_workers():
    kept = torch.ones(100, device="cuda") * 7
    loader = DataLoader(
        torch.arange(8.0), 4, num_workers=2, pin_memory=True, multiprocessing_context="fork"
    )
    batches = list(loader)
    assert all(batch.is_pinned() for batch in batches) and not torch.ones(1).is_pinned()
    assert [batch.cuda(non_blocking=True).sum().item() for batch in batches] == [6, 22]
    assert kept.sum().item() == 700


def test_a_forked_child_cannot_use_the_devices():
    def child(results):
        try:
            torch.ones(1, device="cuda")
        except RuntimeError as error:
            results.put(str(error))

    torch.ones(1, device="cuda")
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    process = context.Process(target=child, args=(results,))
    process.start()
    assert "Cannot re-initialize CUDA in forked subprocess" in results.get(timeout=60)
    process.join()


def test_compile_runs_forward_and_backward():
    def function(x):
        return F.scaled_dot_product_attention(x, x, x).sin().softmax(-1).square().sum()

    x = torch.randn(1, 2, 4, 8, device="cuda", requires_grad=True)
    compiled = torch.compile(function, fullgraph=True)
    torch.testing.assert_close(*(torch.autograd.grad(f(x), x) for f in (compiled, function)))


@pytest.mark.filterwarnings("ignore:The torch.cuda..DtypeTensor constructors")
def test_the_old_tensor_types():
    x = torch.cuda.LongTensor([1, 2])
    assert (x.is_cuda, x.dtype, x.tolist()) == (True, torch.int64, [1, 2])
    assert isinstance(x.cpu().type(torch.cuda.HalfTensor), torch.cuda.HalfTensor)
    assert torch.backends.cudnn.version() is None


def test_the_profiler_records_device_ops_as_cpu_activity(capfd):
    activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities) as profile:
        torch.ones(2, device="cuda").neg()
    assert "aten::neg" in {event.name for event in profile.events()}
    assert "Failed to record" not in capfd.readouterr().err


def load_cuda_extension():
    from torch.utils import cpp_extension

    cpp_extension.load("fast", ["fast.cu"])


def run_cuda_only_op():
    x = torch.ones(1, 1, 2, 2, device="cuda")
    torch.ops.aten.cudnn_convolution(x, x, [0, 0], [1, 1], [1, 1], 1, False, False, False)


@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        (lambda: torch.cuda.CUDAGraph().raw_cuda_graph(), "raw_cuda_graph"),
        (lambda: torch.ones(2, device="cuda").to_sparse(), "dense tensors only"),
        (lambda: torch.ones(2).to_sparse().cuda(), "dense tensors only"),
        (lambda: nn.DataParallel(nn.Linear(2, 2).cuda())(torch.ones(2, 2)), "nn.DataParallel"),
        (load_cuda_extension, "CUDA extension 'fast'"),
        (run_cuda_only_op, "cudnn_convolution"),
    ],
)
def test_what_cannot_run_says_why(attempt, words):
    with pytest.raises(NotImplementedError, match=f"manyrank.*{words}"):
        attempt()
