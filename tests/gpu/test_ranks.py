"""Python ranks that share a card, real or played. Run with --manyrank-on=gpu."""

import threading

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

CARD = torch.device("cuda", 0)


def filled(value, count=5):
    return torch.full((count,), float(value), device="cuda")


@pytest.mark.manyrank(3)
def test_every_way_to_name_a_device_gives_the_card(rank):
    assert torch.cuda.device_count() == torch.accelerator.device_count() == 3
    host = torch.ones(2)
    made = [
        torch.ones(2, device=f"cuda:{rank}"),
        torch.ones(2, device=rank),
        host.to(rank),
        host.to(f"cuda:{rank}", torch.float64, True),
        host.cuda(rank),
        host.to(device=torch.device("cuda", rank)),
        torch.nn.Linear(1, 1).to(f"cuda:{rank}").weight,
    ]
    thread = threading.Thread(target=lambda: made.append(host.to(f"cuda:{rank}")))
    thread.start()
    thread.join()
    assert [tensor.device for tensor in made] == [CARD] * 8

    leaf = filled(2).requires_grad_()
    again_in_backward = lambda x: x * torch.full((), 3.0, device=f"cuda:{rank}") * x  # noqa: E731
    checkpoint(again_in_backward, leaf, use_reentrant=False).sum().backward()
    assert leaf.grad.tolist() == [12] * 5

    torch.cuda.manual_seed_all(1)
    torch.cuda.set_rng_state(torch.cuda.get_rng_state(rank), rank)
    with torch.cuda.device(rank), torch.cuda.stream(torch.cuda.Stream(rank)):
        dist.barrier(device_ids=[rank])
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.ones(1, device="cuda:3")


@pytest.mark.manyrank(3)
def test_each_collective_passes_through_the_host(rank):
    data = filled(rank + 1)
    dist.all_reduce(data)
    assert data.tolist() == [6] * 5

    whole = torch.arange(6.0, device="cuda") * (rank + 1)
    dist.reduce_scatter_tensor(whole[2 * rank : 2 * rank + 2], whole)
    assert whole[2 * rank : 2 * rank + 2].tolist() == [12 * rank, 12 * rank + 6]
    dist.all_gather_into_tensor(whole, whole[2 * rank : 2 * rank + 2])
    assert whole.tolist() == [0, 6, 12, 18, 24, 30]

    columns = torch.zeros(5, 3, device="cuda")
    dist.all_gather(list(columns.unbind(1)), filled(rank))
    assert columns.tolist() == [[0, 1, 2]] * 5

    got = torch.empty(3, device="cuda")
    dist.all_to_all_single(got, torch.arange(3.0, device="cuda") + 10 * rank)
    assert got.tolist() == [rank, 10 + rank, 20 + rank]

    data = filled(rank)
    dist.reduce(data, 1, dist._make_nccl_premul_sum(filled(2, 1)))
    assert data.tolist() == [6 if rank == 1 else rank] * 5

    gathered = [None] * 3
    dist.all_gather_object(gathered, {"rank": rank})
    assert gathered == [{"rank": 0}, {"rank": 1}, {"rank": 2}]


@pytest.mark.manyrank(2)
def test_results_land_however_the_program_waits(rank):
    def polled(work):
        while not work.is_completed():
            pass

    for wait in (
        lambda work: work.wait(),
        lambda work: work.get_future().wait(),
        lambda work: torch.cuda.synchronize(),
        lambda work: dist.all_reduce(filled(0), async_op=True).wait(),
        lambda work: dist.barrier(),
        polled,
    ):
        data = filled(rank + 1)
        wait(dist.all_reduce(data, async_op=True))
        assert data.tolist() == [3] * 5

    data = filled(rank + 1)
    dist.all_reduce(data, async_op=True)
    dist.all_reduce(data, async_op=True).wait()
    assert data.tolist() == [6] * 5


@pytest.mark.manyrank(3)
def test_ranks_may_start_calls_in_different_orders(rank):
    groups = [dist.new_group(), dist.new_group()]
    for group in groups:
        dist.barrier(group)
    data = [filled(1), filled(2)]
    order = (1, 0) if rank else (0, 1)
    for work in [dist.all_reduce(data[i], group=groups[i], async_op=True) for i in order]:
        work.wait()
    assert [one[0].item() for one in data] == [3, 6]

    for step in range(20):
        got = filled(-1)
        ring = [
            dist.P2POp(dist.isend, filled(step + rank), (rank + 1) % 3),
            dist.P2POp(dist.irecv, got, (rank - 1) % 3),
        ]
        for work in dist.batch_isend_irecv(ring):
            work.wait()
        assert got.tolist() == [step + (rank - 1) % 3] * 5


@pytest.mark.manyrank(2, finds="deadlock")
def test_two_sends_that_face_each_other_are_a_deadlock(rank):
    dist.send(filled(1), 1 - rank)
    dist.recv(filled(0), 1 - rank)


@pytest.mark.manyrank(2, finds="collective-mismatch")
def test_a_mismatch_is_named(rank):
    dist.all_reduce(filled(1, 4 + rank))


@pytest.mark.manyrank(2, memory="64MiB", finds="out-of-memory")
def test_each_rank_has_a_quota(rank):
    kept = torch.empty(40 << 20, dtype=torch.uint8, device="cuda")
    dist.barrier()
    kept.clone()
