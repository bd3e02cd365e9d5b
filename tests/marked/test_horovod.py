"""The stand-in for Horovod. tests/commands compares it with the real one."""

import importlib

import pytest
import torch

import manyrank

pytestmark = pytest.mark.filterwarnings("error::manyrank.FindingWarning")


def start():
    hvd = importlib.import_module("horovod.torch")
    hvd.init()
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
        "horovod.torch.SyncBatchNorm": lambda: hvd.SyncBatchNorm,
        "horovod.tensorflow": lambda: importlib.import_module("horovod.tensorflow"),
        "horovod.run": lambda: importlib.import_module("horovod").run,
    }.items():
        with pytest.raises((NotImplementedError, ImportError), match=f"has no {name}"):
            use()


def clips_too_early(hvd, rank):
    weight, optimizer = optimizer_after_backward(hvd)
    torch.nn.utils.clip_grad_norm_([weight], 1)
    optimizer.step()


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
        (clips_too_early, "stream-race", "submits hvd.allreduce('w')"),
    ],
)
def test_mistakes_are_named(body, kind, words):
    with pytest.raises(manyrank.FindingError, match=f"^{kind}") as caught:
        manyrank.run(lambda rank: body(start(), rank), 2)
    assert words in str(caught.value)
    assert "test_horovod.py:" in str(caught.value)
