"""manyrank.run, with ranks as processes and as threads."""

import os
import random
import threading
import time
from datetime import timedelta

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist

import manyrank

either_host = pytest.mark.parametrize("threads", [False, True], ids=["processes", "threads"])


def total(value=1.0, group=None):
    x = torch.tensor([value], device="cuda")
    dist.all_reduce(x, group=group, async_op=True).wait(timedelta(seconds=60))
    return x


@either_host
def test_closures_go_in_and_values_come_back(threads, capsys):
    # The caller's own use of torch, backward included, is no obstacle.
    weight = torch.tensor(2.0, requires_grad=True)
    weight.square().backward()

    def body(rank):
        print("hello from", rank)
        return torch.cuda.current_device(), dist.get_backend(), total(rank * weight.item())

    results = manyrank.run(body, ranks=4, nodes=2, threads=threads)
    assert results == [(rank % 2, "nccl", torch.tensor([12.0])) for rank in range(4)]
    assert sorted(capsys.readouterr().out.splitlines()) == [f"hello from {n}" for n in range(4)]


@either_host
def test_an_exception_is_the_cause_of_the_finding(threads):
    def body(rank):
        if rank == 1:
            raise KeyError("lost")
        total().item()

    with pytest.raises(manyrank.FindingError, match=r"^rank-failed: rank 1 failed") as caught:
        manyrank.run(body, ranks=3, threads=threads)
    assert (caught.value.kind, caught.value.ranks) == ("rank-failed", [1])
    assert caught.value.sites[0]["line"] == body.__code__.co_firstlineno + 2
    assert isinstance(caught.value.__cause__, KeyError)


def test_a_warning_is_issued_and_the_values_still_return():
    with pytest.warns(manyrank.FindingWarning, match=r"^overflow"):
        assert manyrank.run(lambda rank: total(3e38).item(), ranks=2) == [torch.inf] * 2


def test_a_rank_that_vanishes_is_no_pass():
    with pytest.raises(RuntimeError, match="rank 1 ended before its function returned"):
        manyrank.run(lambda rank: rank and os._exit(0), ranks=2)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"ranks": 0}, "from 1 to 512"),
        ({"ranks": 2, "silence": "deadlock"}, "always fatal"),
        ({"ranks": 2, "faults": "kill:rank=2:at=1"}, "the last is 1"),
        ({"ranks": 2, "html": "no/such/page.html"}, "there is no folder"),
        ({"ranks": 2, "backend": "gloo", "serial": True}, "serial needs virtual devices"),
    ],
)
def test_nonsense_is_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        manyrank.run(print, **options)


def test_a_value_that_cannot_travel_is_named():
    lock = threading.Lock()
    with pytest.raises(TypeError, match=r"cannot be sent to the ranks.*lock"):
        manyrank.run(lambda rank: lock, ranks=2)


@either_host
def test_a_deadlock_of_64_ranks_reads_in_one_screen(threads):
    def body(rank):
        total()
        dist.send(torch.ones(4, device="cuda"), (rank + 1) % 64)

    with pytest.raises(manyrank.FindingError) as caught:
        manyrank.run(body, ranks=64, threads=threads)
    assert (caught.value.kind, caught.value.ranks) == ("deadlock", list(range(64)))
    assert "send(4 x float32, to rank r+1) waits for rank r+1" in str(caught.value)
    assert len(str(caught.value).splitlines()) <= 8


@either_host
def test_a_stall_shows_every_ranks_stack(threads):
    def never_comes():
        time.sleep(1000)

    with pytest.raises(manyrank.FindingError, match=r"^stall") as caught:
        manyrank.run(
            lambda rank: never_comes() if rank == 2 else total(), 3, timeout=1, threads=threads
        )
    waiting, absent = (
        str(caught.value).split("The stack of ranks 0-1")[1].split("The stack of rank 2")
    )
    assert "in total" in waiting
    assert "in never_comes" in absent


def test_a_hang_outside_nccl_is_a_stall_too():
    with pytest.raises(manyrank.FindingError, match=r"^stall") as caught:
        manyrank.run(lambda rank: rank and time.sleep(1000), ranks=2, timeout=1)
    assert caught.value.ranks == [1]


@either_host
def test_survivors_abort_regroup_and_go_on(threads):
    def body(rank):
        everyone, survivors = dist.new_group(), dist.new_group([0, 2])
        sums = [total(group=everyone).item()]
        with pytest.raises(dist.DistBackendError, match="remote process exited"):
            total(group=everyone)
        dist.distributed_c10d._abort_process_group(everyone)
        return [*sums, total(group=survivors).item()]

    results = manyrank.run(body, ranks=3, faults="kill:rank=1:at=2", threads=threads)
    assert results == [[3, 2], None, [3, 2]]


def test_a_fault_that_nobody_handles_is_the_first_finding():
    with pytest.raises(
        manyrank.FindingError, match=r"^rank-failed: a communicator of rank 1"
    ) as caught:
        manyrank.run(lambda rank: total(), ranks=3, faults="comm-error:rank=1:at=1")
    assert "DistBackendError" in caught.value.report["findings"][1]["message"]


@pytest.mark.manyrank(2)
def test_an_allocation_fails_on_demand(rank):
    manyrank.inject("oom", at=2)
    x = torch.empty(4, device="cuda")
    with pytest.raises(torch.OutOfMemoryError, match="on demand"):
        x.neg()
    assert total().item() == 2


@either_host
def test_exploring_finds_a_missing_barrier_and_its_seed_repeats_it(tmp_path, threads, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "0")  # which is faster

    def body(rank, barrier=False):
        file = tmp_path / os.environ["TORCHELASTIC_RUN_ID"]
        if rank == 0:
            file.write_text("weights")
        if barrier:
            dist.barrier()
        return file.read_text()

    options = {"ranks": 2, "threads": threads}
    assert manyrank.run(lambda rank: body(rank, True), explore=4, **options) == ["weights"] * 2
    options["silence"] = "file-race"
    with pytest.raises(manyrank.FindingError, match="FileNotFoundError") as caught:
        manyrank.run(body, explore=20, **options)
    seed = int(str(caught.value).rpartition("seed=")[2])
    for _ in range(5):
        with pytest.raises(manyrank.FindingError, match="FileNotFoundError"):
            manyrank.run(body, serial=True, seed=seed, **options)


def test_exploring_keeps_the_warnings_of_every_seed(monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "0")

    def body(rank):
        size = 3e38 if os.environ["MANYRANK_SEED"] == "1" else 1.0
        dist.all_reduce(torch.full((1,), size, device="cuda"))

    with pytest.warns(manyrank.FindingWarning, match=r"(?s)^overflow.*seen with seed 1\."):
        manyrank.run(body, ranks=2, explore=3)


def test_groups_are_still_compared_after_a_fault():
    def body(rank):
        everyone = dist.new_group()
        with pytest.raises(dist.DistBackendError, match="remote process exited"):
            total(group=everyone)
        dist.distributed_c10d._abort_process_group(everyone)
        dist.new_group([0, 1][rank:])

    with pytest.raises(manyrank.FindingError, match=r"^group-mismatch") as caught:
        manyrank.run(body, ranks=3, faults="kill:rank=2:at=1")
    assert (caught.value.ranks, caught.value.report["killed_ranks"]) == ([0, 1], [2])


def test_a_serial_rank_that_waits_outside_nccl_lets_the_others_run():
    def body(rank):
        store = dist.distributed_c10d._get_default_store()
        store.set(str(rank), "here")
        return store.get(str(1 - rank))

    assert manyrank.run(body, ranks=2, serial=True) == [b"here"] * 2


def test_threads_have_their_own_generators_environment_and_groups():
    def body(rank):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(rank)
        os.environ["OWN"] = str(rank)
        torch.set_default_dtype(torch.float64 if rank else torch.float32)
        dist.barrier()
        draws = [
            torch.rand(1).item(),
            torch.rand(1, device="cuda").item(),
            random.random(),
            np.random.rand(),
        ]
        return draws, os.environ["OWN"], os.environ["RANK"], dist.get_rank()

    assert manyrank.run(body, ranks=3, threads=True) == manyrank.run(body, ranks=3)
    assert len(set(manyrank.run(lambda rank: os.getpid(), ranks=3, threads=True))) == 1


def in_background(function):
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor().submit(function).result()


@pytest.mark.parametrize(
    "body",
    [
        lambda rank: dist.new_group(backend="gloo"),
        lambda rank: in_background(dist.get_rank),
        lambda rank: in_background(lambda: torch.ones(1, device="cuda")),
        lambda rank: torch.profiler.profile().start(),
    ],
    ids=["gloo", "a group in a thread", "a device in a thread", "profiler"],
)
def test_what_threads_cannot_keep_apart_fails_loudly(body):
    with pytest.raises(manyrank.FindingError, match="hen ranks are threads"):
        manyrank.run(body, ranks=2, threads=True)


@pytest.mark.slow
def test_memory_stays_flat_over_100_000_collectives():
    def body(rank):
        flat, side, sizes = torch.ones(64, device="cuda"), torch.cuda.Stream(), []
        for step in range(100_000):
            work = dist.all_reduce(flat[step % 8 :][:8], dist.ReduceOp.MAX, async_op=True)
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                flat[32:].neg()
            work.wait()
            if step in (10_000, 99_999):
                sizes.append(
                    [one.memory_info().rss for one in (psutil.Process(), psutil.Process().parent())]
                )
        return np.subtract(sizes[1], sizes[0]).tolist()

    growth = manyrank.run(body, ranks=2)
    print("bytes of growth in each rank and the host:", growth)
    assert np.max(growth) < 2 << 20


@pytest.mark.manyrank(3)
def test_large_reductions_are_shared_among_threads_and_keep_their_order(rank):
    count = 3 * 2**20
    inputs = [torch.randn(3, count, generator=torch.Generator().manual_seed(r)) for r in range(3)]
    output = torch.empty(count, device="cuda")
    dist.reduce_scatter_tensor(output, inputs[rank].cuda().view(-1))
    second, third, last = (inputs[(rank + step) % 3][rank] for step in (1, 2, 3))
    assert torch.equal(output.cpu(), second + third + last)


def test_a_compiled_class_that_torch_has_renamed():
    from torch.nn.attention import SDPBackend

    flash = SDPBackend.FLASH_ATTENTION
    assert manyrank.run(lambda rank: flash == SDPBackend.FLASH_ATTENTION, 2) == [True, True]
