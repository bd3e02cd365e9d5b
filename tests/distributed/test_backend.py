"""What a program can see of the backend itself. The expected values are from PyTorch's source."""

import copy
import json
import pickle
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

c10d = torch._C._distributed_c10d
CUDA = torch.device("cuda")
HAS_NCCL2 = torch.__version__ >= "2.14"
needs_nccl2 = pytest.mark.skipif(not HAS_NCCL2, reason="this torch has no nccl2")


def ones(*shape, **options):
    return torch.ones(shape, device="cuda", **options)


def new_classic(**options):
    return dist.new_group(backend="nccl-legacy" if HAS_NCCL2 else "nccl", **options)


@pytest.fixture
def classic():
    return new_classic(group_desc="ours")


@pytest.fixture
def nccl2():
    return dist.new_group(backend="nccl2")


def swap_with_neighbour(rank, group):
    calls = [dist.isend, dist.irecv]
    batch = [dist.P2POp(call, ones(5), rank ^ 1, group) for call in calls]
    for work in dist.batch_isend_irecv(batch):
        work.wait()


def make_some_calls(rank, group):
    dist.all_reduce(ones(2, 3), group=group)
    dist.all_gather([ones(2) for _ in range(4)], ones(2), group, async_op=True).wait()
    (dist.recv if rank % 2 else dist.send)(ones(7), rank ^ 1, group)
    swap_with_neighbour(rank, group)
    dist.barrier(group)


def recorded(group, **options):
    trace = pickle.loads(c10d._dump_nccl_trace(**options))
    return [one for one in trace["entries"] if one["process_group"][0] == group.group_name]


def test_the_profiler_has_each_call_with_its_shapes(rank, classic, tmp_path):
    with torch.profiler.profile(record_shapes=True) as profile:
        make_some_calls(rank, classic)
    events = [(e.name, e.input_shapes) for e in profile.events() if e.name.startswith("nccl:")]
    send, recv = f"nccl:send {rank}->{rank ^ 1}", f"nccl:recv {rank}<-{rank ^ 1}"
    assert events[:3] == [
        ("nccl:all_reduce", [[2, 3]]),
        ("nccl:all_gather", [[2]]),
        (recv if rank % 2 else send, [[7]]),
    ]
    assert [name for name, _ in events[-2:]] == ["nccl:coalesced", "nccl:all_reduce_barrier"]

    profile.export_chrome_trace(str(path := tmp_path / f"{rank}.json"))
    trace = json.loads(path.read_text())["traceEvents"]
    comms = [event["args"] for event in trace if event.get("name") == "record_param_comms"]
    assert [one["Collective name"] for one in comms[:3]] == ["allreduce", "all_gather", "wait"]
    fields = ["In msg nelems", "Out msg nelems", "Group size", "dtype", "Process Group Description"]
    assert [comms[1][field] for field in fields] == [2, 8, 4, "Float", "ours"]


def test_the_flight_recorder_numbers_the_calls(rank, classic):
    make_some_calls(rank, classic)
    send, recv = f"nccl:send {rank}->{rank ^ 1}", f"nccl:recv {rank}<-{rank ^ 1}"
    fields = "profiling_name collective_seq_id p2p_seq_id op_id output_sizes state".split()
    entries = recorded(classic)
    assert [[entry[field] for field in fields] for entry in entries] == [
        ["nccl:all_reduce", 1, 0, 1, [[2, 3]], "completed"],
        ["nccl:all_gather", 2, 0, 2, [[4, 2]], "completed"],
        [recv if rank % 2 else send, 2, 1, 3, [[7]], "completed"],
        [send, 2, 2, 4, [[5]], "scheduled"],
        [recv, 2, 2, 5, [[5]], "scheduled"],
        ["nccl:coalesced", 2, 2, 5, [], "completed"],
        ["nccl:all_reduce_barrier", 3, 2, 6, [[1]], "completed"],
    ]
    assert classic._get_sequence_number_for_group() == 3
    assert "make_some_calls" in [frame["name"] for frame in entries[0]["frames"]]
    assert "frames" not in recorded(classic, includeStackTraces=False)[0]

    trace = json.loads(c10d._dump_nccl_trace_json())
    assert trace["pg_config"][classic.group_name]["ranks"] == "[0, 1, 2, 3]"
    assert trace["pg_status"][str(entries[0]["pg_id"])]["last_completed_collective"] == "3"
    assert trace["entries"][-1]["process_group"] == [classic.group_name, "ours"]


def test_the_flight_recorder_shows_a_call_that_waits(rank, classic):
    store, x = dist.distributed_c10d._get_default_store(), ones(1)
    dist.barrier(classic)
    if rank != 0:
        store.wait(["rank 0 has dumped"])
    dist.all_reduce(x, group=classic)
    if rank == 0:
        active = recorded(classic, onlyActive=True)
        store.set("rank 0 has dumped", "")
        assert [(one["profiling_name"], one["retired"]) for one in active] == [
            ("nccl:all_reduce", False)
        ]
    assert x.item() == 4
    assert recorded(classic, onlyActive=True) == []


def test_torchs_analyzer_reads_the_dumps(rank, classic):
    from torch.distributed.flight_recorder.components.builder import build_db
    from torch.distributed.flight_recorder.components.config_manager import JobConfig

    c10d._reset_fr_recording_nccl()
    dist.all_reduce(ones(3), group=classic)
    dist.reduce_scatter(ones(2), [ones(2)] * 4, group=classic)
    dist.barrier(classic)
    dumps = [None] * 4
    dist.all_gather_object(dumps, pickle.loads(c10d._dump_nccl_trace()) | {"rank": rank})
    details = {str(dump["rank"]): dump for dump in dumps}
    found = build_db(details, JobConfig().parse_args([]), dumps[0]["version"]).collectives
    assert [(one.collective_name, one.pass_check) for one in found] == [
        (f"nccl:{name}", True) for name in ("all_reduce", "reduce_scatter", "all_reduce_barrier")
    ]


def test_the_classic_backend_has_no_handle_for_a_synchronous_call(classic):
    options = c10d.AllreduceOptions()
    options.asyncOp = False
    assert classic.allreduce([x := ones(1)], options) is None
    assert x.item() == 4


@pytest.mark.parametrize("dtype", [torch.uint32, torch.uint64])
def test_wide_unsigned_types_are_refused(classic, dtype):
    with pytest.raises(TypeError, match="not supported for NCCL process group"):
        dist.broadcast(torch.empty(1, dtype=dtype, device="cuda"), 0, classic)


def test_the_nan_check_looks_at_what_a_rank_gives(rank, classic, monkeypatch):
    dist.all_reduce(ones(1) * torch.nan, group=classic)
    monkeypatch.setenv("TORCH_NCCL_NAN_CHECK", "Yes")
    group = new_classic()
    dist.broadcast(x := ones(1) * (2 if rank == 1 else torch.nan), 1, group)
    dist.all_gather_into_tensor(ones(4) * torch.nan, x, group)
    with pytest.raises(RuntimeError, match="device-side assert"):
        dist.all_reduce(x * torch.nan, group=group)


def test_a_variable_that_is_no_boolean_is_refused(monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_BLOCKING_WAIT", "maybe")
    with pytest.raises(RuntimeError, match=r"Invalid value .* TORCH_NCCL_BLOCKING_WAIT"):
        dist.ProcessGroupNCCL(dist.HashStore(), 0, 1)


def test_a_backend_keeps_its_options(rank):
    given = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    given.config.max_ctas = 4
    minute = timedelta(minutes=1)
    group = dist.new_group([0, 1, 2, 3], minute, pg_options=given)
    half = dist.split_group(split_ranks=[[0, 1], [2, 3]], timeout=2 * minute, pg_options=given)
    for one, ranks, timeout in ((group, [0, 1, 2, 3], 1), (half, [rank & 2, rank | 1], 2)):
        options = one._get_backend(CUDA).options
        assert isinstance(options, dist.ProcessGroupNCCL.Options)
        assert (options.is_high_priority_stream, options.config.max_ctas) == (True, 4)
        assert (options.global_ranks_in_group, options._timeout) == (ranks, timeout * minute)

    backend = group._get_backend(CUDA)
    backend.options._timeout = 3 * minute
    copy.deepcopy(backend.options)._timeout = 4 * minute
    assert backend.options._timeout == 3 * minute


def test_an_extension_lasts_until_a_call_after_it_has_finished():
    minute = timedelta(minutes=1)
    backend = (group := new_classic(timeout=minute))._get_backend(CUDA)
    backend._add_ephemeral_timeout(2 * minute)
    for expected in (3 * minute, minute):
        assert backend._verify_work_timeout(group.allreduce([ones(1)]), expected)
        torch.cuda.synchronize()


@needs_nccl2
def test_nccl2_has_its_own_names_and_handles(rank, nccl2):
    with torch.profiler.profile() as profile:
        make_some_calls(rank, nccl2)
    assert "nccl:barrier" in [event.name for event in profile.events()]
    entries = recorded(nccl2)
    assert [entry["profiling_name"] for entry in entries[::5]] == [
        "nccl2:all_reduce",
        "nccl2:barrier",
    ]
    assert [entry["p2p_seq_id"] for entry in entries] == [0, 0, 1, 2, 3, 3]
    assert entries[1]["output_sizes"] == [[2]] * 4
    assert isinstance(nccl2._get_backend(CUDA), dist.ProcessGroupNCCL2)

    options = c10d.AllreduceOptions()
    options.asyncOp = False
    assert nccl2.allreduce([ones(1)], options).wait()


@needs_nccl2
@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda group: group.send([ones(2, 3).t()], 0, 0), ValueError, "contiguous"),
        (lambda group: dist.all_gather(list(ones(2, 4).t()), ones(2), group), ValueError, "contig"),
        (lambda group: group.reduce_scatter(ones(1), [ones(1).half()] * 4), TypeError, "identical"),
        (lambda group: group.allreduce(ones(1).short()), RuntimeError, "Unsupported tensor data"),
    ],
)
def test_nccl2_takes_less(nccl2, call, error, words):
    with pytest.raises(error, match=words):
        call(nccl2)
