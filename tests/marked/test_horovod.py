"""The stand-in for Horovod. tests/commands compares it with the real one."""

import importlib
import threading

import numpy as np
import pytest
import torch

import manyrank

pytestmark = pytest.mark.filterwarnings("error::manyrank.FindingWarning")


def start(**options):
    hvd = importlib.import_module("horovod.torch")
    hvd.init(**options)
    return hvd


def test_it_exists_only_in_a_job():
    assert importlib.util.find_spec("horovod") is None


@pytest.mark.manyrank(4, nodes=2)
def test_places(rank):
    hvd = start()
    assert (hvd.rank(), hvd.size(), hvd.local_size(), hvd.cross_size()) == (rank, 4, 2, 2)
    assert (hvd.cross_rank(), hvd.local_rank()) == divmod(rank, 2)
    hvd.shutdown()
    with pytest.raises(ValueError, match="not been initialized"):
        hvd.rank()
    assert start().allgather_object(rank) == [0, 1, 2, 3]


@pytest.mark.manyrank(3)
@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_collectives(rank, device):
    hvd = start()
    own = torch.full((4,), rank + 1.0, device=device)
    assert hvd.allreduce(own).tolist() == [2] * 4
    assert hvd.allreduce(own, average=False, compression=hvd.Compression.fp16).tolist() == [6] * 4
    assert (
        hvd.allreduce(own, op=hvd.Sum, prescale_factor=2, postscale_factor=0.25).tolist() == [3] * 4
    )
    assert hvd.allreduce(own[0], op=hvd.Min).item() == 1
    assert hvd.allgather(own[:rank]).tolist() == [2, 3, 3]
    assert hvd.broadcast(own, 2).tolist() == [3] * 4
    assert hvd.reducescatter(own, op=hvd.Sum).tolist() == [6] * (2 if rank == 0 else 1)
    got, rows = hvd.alltoall(own, [0, 1, 3])
    assert (got.tolist(), rows.tolist()) == (
        [[], [1, 2, 3], [1, 1, 1, 2, 2, 2, 3, 3, 3]][rank],
        [[0, 1, 3][rank]] * 3,
    )
    assert hvd.allgather(own[:1].short() - 300).tolist() == [-299, -298, -297]
    got, rows = hvd.alltoall(own, torch.ones(3, dtype=torch.int32, device=device))
    assert (got.tolist(), rows.device.type) == ([1, 2, 3], device)
    sums = hvd.grouped_allreduce([own, own[:1] * 2], op=hvd.Sum)
    assert [one.tolist() for one in sums] == [[6] * 4, [12]]
    sparse = hvd.sparse_allreduce_async(torch.eye(3)[rank].to_sparse() * 3, "s", hvd.Average)
    assert sparse().to_dense().tolist() == [1, 1, 1]
    assert own.tolist() == [rank + 1] * 4
    assert hvd.allreduce_(own, op=hvd.Product) is own and own.tolist() == [6] * 4
    hvd.barrier()


@pytest.mark.parametrize(
    "threads", [pytest.param(on, marks=pytest.mark.manyrank(3, threads=on)) for on in (False, True)]
)
def test_calls_match_by_name_in_any_order(rank, threads):
    hvd = start()
    names = ["a", "b", "c"][rank:] + ["a", "b", "c"][:rank]
    handles = {
        name: hvd.allreduce_async(
            torch.full((ord(name),), float(ord(name)), device="cuda"), name=name
        )
        for name in names
    }
    while not hvd.poll(handles[names[-1]]):
        pass
    assert {name: hvd.synchronize(handles[name])[0].item() for name in names} == {
        "a": 97,
        "b": 98,
        "c": 99,
    }


@pytest.mark.manyrank(3)
def test_ranks_that_have_joined_add_zeros(rank):
    hvd = start()
    sums = [
        hvd.allreduce(torch.ones(1, device="cuda") * 3, name="x").item() for _ in range(3 - rank)
    ]
    assert sums == [3, 2, 1][: 3 - rank]
    assert hvd.join(rank) == 0


@pytest.mark.manyrank(2)
def test_a_gpu_rounds_the_factor_to_float16(rank):
    hvd, values, factor = start(), np.arange(100, dtype=np.float16), 0.19151945
    on_gpu, on_cpu = (
        hvd.allreduce(torch.tensor(values, device=device), op=hvd.Max, prescale_factor=factor)
        for device in ("cuda", "cpu")
    )
    assert on_gpu.tolist() == (values * np.float16(factor)).tolist() != on_cpu.tolist()
    assert on_cpu.tolist() == np.float16(np.float32(values) * np.float32(factor)).tolist()


@pytest.mark.manyrank(3)
@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_static_process_sets(rank, device):
    hvd = importlib.import_module("horovod.torch")
    ends, middle, repeated = hvd.ProcessSet([2, 0]), hvd.ProcessSet([1]), hvd.ProcessSet([1])
    hvd.init(process_sets=[ends, middle, repeated])
    assert [one.process_set_id for one in (ends, middle, repeated)] == [1, 2, None]
    assert (ends.size(), ends.included(), ends.ranks) == (2, rank != 1, [0, 2])
    with pytest.raises(ValueError, match="dynamic"):
        hvd.add_process_set([0, 1])
    own = torch.full((2,), rank + 1.0, device=device, requires_grad=True)
    if rank == 1:
        with pytest.raises(ValueError, match=r"rank 1 is not in the process set \[0, 2\]"):
            hvd.allreduce(own, process_set=ends)
        assert hvd.allreduce(own, process_set=middle).tolist() == [2, 2]
        return  # and the others go on without it
    assert ends.rank() == rank // 2
    assert hvd.allreduce(own, process_set=ends).tolist() == [2, 2]
    assert hvd.broadcast(own, 2, process_set=ends).tolist() == [3, 3]
    assert hvd.alltoall(own, process_set=ends).tolist() == [1, 3]
    assert hvd.reducescatter(own, op=hvd.Sum, process_set=ends).tolist() == [4]
    assert hvd.broadcast_object(rank, 2, process_set=ends) == 2
    [gathered] = hvd.grouped_allgather([own], process_set=ends)
    (gathered * torch.arange(4, device=device)).sum().backward()
    assert own.grad.tolist() == [rank, rank + 1]
    with pytest.raises(ValueError, match="root rank 1"):
        hvd.broadcast(own, 1, process_set=ends)
    hvd.barrier(ends)


@pytest.mark.manyrank(3)
def test_dynamic_process_sets(rank):
    hvd = start(process_sets="dynamic")
    for members, expected in (([0, 1], [-1.5, -1.5, -3]), ([1, 2], [-1, -2.5, -2.5])):
        pair = hvd.add_process_set(members)
        with pytest.raises(ValueError, match="already a process set"):
            hvd.add_process_set(members)
        weight, optimizer = optimizer_after_backward(hvd, process_set=pair)
        optimizer.step()
        assert weight.tolist() == [expected[rank]] * 2
        assert hvd.remove_process_set(pair) and not hvd.remove_process_set(pair)
        with pytest.raises(ValueError, match="not registered"):
            hvd.barrier(pair)
    with pytest.raises(ValueError, match="different ranks below 3"):
        hvd.add_process_set([1, 3])


@pytest.mark.manyrank(2)
def test_sync_batch_norm_equals_batch_norm_on_the_whole_batch(rank):
    torch.manual_seed(0)
    whole, weights = torch.randn(5, 3, 4, requires_grad=True), torch.randn(5, 3, 4)
    plain, rows = torch.nn.BatchNorm1d(3), slice(0, 2) if rank == 0 else slice(2, 5)
    expected = plain(whole)
    (expected * weights).sum().backward()

    hvd = start()
    layer, own = hvd.SyncBatchNorm(3).cuda(), whole[rows].detach().cuda().requires_grad_()
    output = layer(own)
    (output * weights[rows].cuda()).sum().backward()
    torch.testing.assert_close(
        [output, own.grad, hvd.allreduce(layer.weight.grad, op=hvd.Sum), layer.state_dict()],
        [expected[rows], whole.grad[rows], plain.weight.grad, plain.state_dict()],
        check_device=False,
    )
    if rank == 0:  # which needs no other rank
        torch.testing.assert_close(layer.eval()(own).cpu(), plain.eval()(whole[rows]))


@pytest.mark.manyrank(2)
def test_all_of_an_optimizers_state_is_broadcast(rank):
    weight = torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=rank + 1)
    optimizer.state[weight] = {"step": 7 * rank, "past": [rank], "sum": torch.tensor([rank + 2.0])}
    start().broadcast_optimizer_state(optimizer, root_rank=1)
    assert optimizer.state[weight] == {"step": 7, "past": [1], "sum": 3}
    assert optimizer.param_groups[0]["lr"] == 2


@pytest.mark.manyrank(2)
@pytest.mark.parametrize("sparse_as_dense", [False, True])
def test_the_optimizer_averages_sparse_gradients(rank, sparse_as_dense):
    table = torch.nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
    optimizer = start().DistributedOptimizer(
        torch.optim.SGD(table.parameters(), 1), sparse_as_dense=sparse_as_dense, groups=1
    )
    table(torch.tensor([0, rank + 1])).sum().backward()
    optimizer.step()
    assert table.weight.flatten().tolist() == [-1, -0.5, -0.5]


@pytest.mark.manyrank(2)
def test_a_mismatch_that_is_caught_is_no_finding(rank):
    hvd = start()
    with pytest.raises(hvd.HorovodInternalError, match=r"rank 1: shape \[2\]"):
        hvd.grouped_allreduce([torch.ones(rank + 1)] * 2)
    assert hvd.allreduce(torch.tensor(rank * 2.0)).item() == 1
    hvd.shutdown()


def optimizer_after_backward(hvd, **options):
    weight = torch.zeros(2, device="cuda", requires_grad=True)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1), [("w", weight)], **options)
    (weight * (hvd.rank() + 1)).sum().backward()
    return weight, optimizer


@pytest.mark.manyrank(2)
def test_the_optimizer_accumulates_and_guards(rank):
    weight, optimizer = optimizer_after_backward(
        start(), backward_passes_per_step=2, gradient_predivide_factor=8
    )
    weight.sum().backward()
    with pytest.raises(AssertionError, match="before step"):
        optimizer.zero_grad()
    optimizer.step()
    assert weight.tolist() == [-2.5, -2.5]
    with pytest.raises(AssertionError, match="backward_passes_per_step"):
        for _ in range(3):
            weight.sum().backward()


@pytest.mark.manyrank(2)
def test_what_it_lacks_fails_by_name(rank):
    hvd = start()
    for name, use in {
        "Adasum": lambda: hvd.allreduce(torch.ones(1), op=hvd.Adasum),
        "horovod.torch.elastic": lambda: hvd.elastic,
        "horovod.mxnet": lambda: importlib.import_module("horovod.mxnet"),
        "hvd.init.. on some of the ranks": lambda: hvd.init([0]),
        "hvd.init.. with the ranks in another order": lambda: hvd.init([1, 0]),
        "horovod.run": lambda: importlib.import_module("horovod").run,
    }.items():
        with pytest.raises((NotImplementedError, ImportError), match=f"has no {name}"):
            use()


def clips_too_early(hvd, rank):
    weight, optimizer = optimizer_after_backward(hvd)
    torch.nn.utils.clip_grad_norm_([weight], 1)
    optimizer.step()


def never_waits_for_a_mismatch(hvd, rank):
    hvd.allreduce_async(torch.ones(rank + 1))
    hvd.barrier()
    hvd.shutdown()


def loses_a_thread_to_a_mismatch(hvd, rank):
    thread = threading.Thread(target=lambda: hvd.allreduce(torch.ones(rank + 1)))
    thread.start()
    thread.join()


def starts_again(hvd, process_sets):
    hvd.shutdown()
    hvd.init(process_sets=process_sets)
    return hvd


@pytest.mark.parametrize(
    ("body", "kind", "words"),
    [
        (
            lambda hvd, rank: hvd.allreduce(torch.ones(1), name=f"n{rank}"),
            "deadlock",
            "waits for hvd.allreduce('n1')",
        ),
        (
            lambda hvd, rank: rank or hvd.allreduce(torch.ones(1), name="x"),
            "deadlock",
            "hvd.allreduce('x') waits for rank 1",
        ),
        (
            lambda hvd, rank: hvd.allreduce(torch.ones(rank + 1), name="x"),
            "collective-mismatch",
            "shape [2]",
        ),
        (
            lambda hvd, rank: hvd.broadcast(torch.ones(1), rank),
            "collective-mismatch",
            "from rank 1",
        ),
        (
            lambda hvd, rank: hvd.join() if rank else hvd.allgather(torch.ones(1)),
            "collective-mismatch",
            "have joined",
        ),
        (never_waits_for_a_mismatch, "collective-mismatch", "shape [2]"),
        (loses_a_thread_to_a_mismatch, "collective-mismatch", "shape [2]"),
        (
            lambda hvd, rank: starts_again(hvd, [hvd.ProcessSet([rank])]),
            "collective-mismatch",
            "process sets [[1]]",
        ),
        (
            lambda hvd, rank: starts_again(hvd, "dynamic").add_process_set([rank]),
            "collective-mismatch",
            "ranks [1]",
        ),
        (clips_too_early, "stream-race", "submits hvd.allreduce('w')"),
    ],
)
def test_mistakes_are_named(body, kind, words):
    with pytest.raises(manyrank.FindingError, match=f"^{kind}") as caught:
        manyrank.run(lambda rank: body(start(), rank), 2)
    assert words in str(caught.value)
    assert "test_horovod.py:" in str(caught.value)


def test_a_wait_that_only_the_stand_in_cannot_end_says_so():
    def body(rank):
        hvd = start(process_sets="dynamic")
        pair = hvd.add_process_set([0, 1])
        if rank < 2:
            handle = hvd.allreduce_async(torch.ones(1), process_set=pair)
        if rank == 1:
            hvd.synchronize(handle)
        hvd.barrier()

    with pytest.raises(manyrank.FindingError, match="other process sets stand still here"):
        manyrank.run(body, 3)
