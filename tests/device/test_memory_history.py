"""Memory snapshots, their history, and pools."""

import inspect
import pickle

import pytest
import torch
from torch.cuda import _memory_viz, memory
from torch.utils.flop_counter import FlopCounterMode


@pytest.fixture
def record():
    yield memory._record_memory_history
    memory._record_memory_history(None)
    assert torch._C._len_torch_dispatch_stack() == 0


def this_line():
    return inspect.currentframe().f_back.f_lineno


def changes(snapshot, device=1):
    """The sizes that were allocated, and minus those that were freed."""
    signs = {"alloc": 1, "free_completed": -1}
    trace = snapshot["device_traces"][device]
    return [signs[entry["action"]] * entry["size"] for entry in trace if entry["action"] in signs]


def byte_tensor(size):
    return torch.zeros(size, dtype=torch.uint8, device="cuda:1")


def test_the_history_has_each_allocation_and_free_with_its_line(record):
    earlier = byte_tensor(10)
    record()
    x, line = byte_tensor(1000), this_line()
    earlier.add_(x[:10])  # neither a view nor a change in place allocates
    y = x.float()
    del x, earlier
    y.untyped_storage().resize_(0)
    constant = torch.tensor([1, 2, 3], device="cuda:1")
    snapshot = memory._snapshot()
    assert changes(snapshot) == [1000, 4000, -1000, -10, -4000, constant.nbytes]
    first = next(one for one in snapshot["device_traces"][1] if one["action"] == "alloc")
    assert first["frames"][0]["name"] == "byte_tensor"
    assert (first["frames"][1]["filename"], first["frames"][1]["line"]) == (__file__, line)


def test_the_history_of_a_training_step_agrees_with_the_allocator(record):
    model = torch.nn.Sequential(torch.nn.Linear(128, 256), torch.nn.Tanh()).to("cuda:1")
    x = torch.ones(64, 128, device="cuda:1")
    record()
    before = torch.cuda.memory_stats(1)
    model(x).square().sum().backward()
    after, sizes = torch.cuda.memory_stats(1), changes(memory._snapshot())
    for key, ours in (
        ("allocated", sum(size for size in sizes if size > 0)),
        ("current", sum(sizes)),
    ):
        assert ours == after[f"requested_bytes.all.{key}"] - before[f"requested_bytes.all.{key}"]


def test_a_snapshot_needs_no_history_and_adds_up_to_the_statistics():
    x = torch.ones(1000, device="cuda:1", requires_grad=True)
    loss = x.exp().sum()  # only autograd holds the result of exp
    segments = [one for one in torch.cuda.memory_snapshot() if one["device"] == 1]
    assert sum(one["total_size"] for one in segments) == torch.cuda.memory_allocated(1)
    sizes = {one["address"]: (one["requested_size"], one["total_size"]) for one in segments}
    assert (sizes[x.data_ptr()], sizes[loss.data_ptr()]) == ((4000, 4096), (4, 512))


def test_pytorchs_viewer_reads_a_snapshot(record, tmp_path):
    record()
    kept = byte_tensor(3 << 20)
    byte_tensor(2048)
    with pytest.raises(torch.OutOfMemoryError):
        byte_tensor(81 << 30)
    memory._dump_snapshot(tmp_path / "snapshot.pickle")
    snapshot = pickle.loads((tmp_path / "snapshot.pickle").read_bytes())
    trace = _memory_viz.trace(snapshot)
    assert f"cudaMalloc({kept.data_ptr()}, 3.0MiB)" in trace
    assert "# 2.0KiB" in trace and "raise OutOfMemoryError # 81.0GiB requested" in trace
    total = _memory_viz.Bytes(torch.cuda.memory_allocated(0) + torch.cuda.memory_allocated(1))
    assert f"total_reserved: {total}" in _memory_viz.segsum(snapshot)
    assert f":byte_tensor {3 << 20}\n" in _memory_viz.memory(snapshot, format_flamegraph=str)
    assert "Active Memory Timeline" in _memory_viz.trace_plot(snapshot)


def test_the_options_bound_the_history(record):
    record(context=None, max_entries=2)
    kept = [byte_tensor(size) for size in (1, 2, 3)]
    snapshot = memory._snapshot()
    assert changes(snapshot) == [3] and snapshot["device_traces"][1][-1]["frames"] == []
    record("state", clear_history=True)
    kept.append(byte_tensor(4))
    snapshot = memory._snapshot()
    (segment,) = (one for one in snapshot["segments"] if one["address"] == kept[-1].data_ptr())
    assert changes(snapshot) == [] and segment["blocks"][0]["frames"][0]["name"] == "byte_tensor"
    with pytest.raises(RuntimeError, match=r"context.*'everything'"):
        record(context="everything")


def test_recording_can_begin_inside_another_mode_and_outlast_it(record):
    x = torch.ones(2, 2, device="cuda:1")
    with FlopCounterMode(display=False) as counter:
        record()
        kept = [x @ x]
    kept.append(x @ x)
    assert (counter.get_total_flops(), changes(memory._snapshot())) == (16, [16, 16])


def test_a_pool_has_the_blocks_that_were_allocated_in_it():
    outer, inner = torch.cuda.MemPool(), torch.cuda.MemPool()
    outside = byte_tensor(1)
    with torch.cuda.use_mem_pool(outer, 1):
        kept = [byte_tensor(2), outside.add_(1), torch.ones(1, device="cuda:0")]
        with torch.cuda.use_mem_pool(inner, 1):
            kept.append(byte_tensor(3))
            byte_tensor(4)
            assert outer.use_count() == inner.use_count() == 2
    kept.append(byte_tensor(5))
    assert [one["requested_size"] for one in outer.snapshot()] == [2]
    assert [one["requested_size"] for one in inner.snapshot()] == [3]
    assert outer.use_count() == 1 and torch._C._len_torch_dispatch_stack() == 0
