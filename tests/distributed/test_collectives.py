import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.distributed import _functional_collectives as functional


def cuda(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device="cuda")


def empty(*shape):
    return torch.empty(shape, device="cuda")


def lists(tensors):
    return [tensor.tolist() for tensor in tensors]


@pytest.mark.parametrize(
    "dtype", ["int8", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64"]
)
def test_all_reduce(rank, dtype):
    dtype = getattr(torch, dtype)
    mean = 2.5 if dtype.is_floating_point else 2
    for op, expected in {"SUM": 10, "PRODUCT": 24, "MIN": 1, "MAX": 4, "AVG": mean}.items():
        x = cuda([rank + 1] * 3, dtype)
        dist.all_reduce(x, getattr(ReduceOp, op))
        assert x.tolist() == [expected] * 3


def test_all_reduce_of_bool_complex_and_float8(rank):
    flags = cuda([rank == 2, False], torch.bool)
    numbers = cuda([rank + 1j], torch.complex64)
    tiny = cuda([1, 256]).to(torch.float8_e4m3fn)
    for x in (flags, numbers, tiny):
        dist.all_reduce(x)
    assert lists([flags, numbers, tiny.float()]) == [[True, False], [6 + 4j], [4, 448]]


def test_a_sum_rounds_at_every_hop_of_the_ring(rank):
    # Chunk j ends at rank j. 256 absorbs each 1 that comes after it, and rounds an odd sum to even.
    x = cuda([256 if rank == 0 else 1] * 32, torch.bfloat16)
    dist.all_reduce(x)
    assert x[::8].tolist() == [260, 260, 256, 256]


def test_premul_sum_takes_each_ranks_own_factor(rank):
    for factor in (float(rank), cuda([rank])):
        x = cuda([2])
        dist.all_reduce(x, dist._make_nccl_premul_sum(factor))
        assert x.item() == 12


def test_broadcast_and_reduce(rank):
    x, y = cuda([rank]), cuda([rank])
    dist.broadcast(x, 2)
    dist.reduce(y, 1)
    assert (x.item(), y.item()) == (2, 6 if rank == 1 else rank)


def test_all_gather_forms(rank):
    flat, items = empty(4), [empty(1) for _ in range(4)]
    dist.all_gather_into_tensor(flat, cuda([rank]))
    dist.all_gather(items, cuda([rank]))
    assert flat.tolist() == torch.cat(items).tolist() == [0, 1, 2, 3]

    uneven = [empty(size) for size in range(4)]
    dist.all_gather(uneven, cuda([rank] * rank))
    assert lists(uneven) == [[], [1], [2, 2], [3, 3, 3]]

    aliased = [cuda([rank]) for _ in range(4)]
    dist.all_gather(aliased, aliased[0])
    assert lists(aliased) == [[0], [1], [2], [3]]


def test_the_classic_backend_gathers_into_any_strides(rank):
    classic = dist.new_group(backend="nccl-legacy" if torch.__version__ >= "2.14" else "nccl")
    columns = empty(2, 4)
    dist.all_gather(list(columns.unbind(1)), cuda([rank, -rank]), classic)
    assert columns.tolist() == [[0, 1, 2, 3], [0, -1, -2, -3]]


def test_reduce_scatter_forms(rank):
    whole = cuda([rank + 10 * block for block in range(4)])
    from_flat, from_list, uneven = empty(1), empty(1), empty(rank)
    dist.reduce_scatter_tensor(from_flat, whole)
    dist.reduce_scatter(from_list, list(whole.split(1)))
    assert from_flat.item() == from_list.item() == 6 + 40 * rank
    dist.reduce_scatter(uneven, [cuda([rank] * size) for size in range(4)])
    assert uneven.tolist() == [6] * rank


def test_gather_and_scatter(rank):
    items = [empty(1) for _ in range(4)] if rank == 3 else None
    dist.gather(cuda([10 * rank]), items, 3)
    x = empty(1)
    dist.scatter(x, items and items[::-1], 3)
    assert x.item() == 30 - 10 * rank


def test_all_to_all_forms(rank):
    whole = cuda([10 * rank + peer for peer in range(4)])
    flat, items = empty(4), [empty(1) for _ in range(4)]
    dist.all_to_all_single(flat, whole)
    dist.all_to_all(items, list(whole.split(1)))
    assert flat.tolist() == torch.cat(items).tolist() == [10 * peer + rank for peer in range(4)]

    rows = empty(4 * rank, 2)
    dist.all_to_all_single(rows, cuda([[rank, -rank]] * 6), [rank] * 4, [0, 1, 2, 3])
    assert rows.tolist() == [[peer, -peer] for peer in range(4) for _ in range(rank)]


def test_coalescing(rank):
    small, large, gathered = cuda([rank]), cuda([1, 2]), [empty(4), empty(8)]
    with dist._coalescing_manager(async_ops=True) as manager:
        dist.all_reduce(small)
        dist.all_reduce(large)
    manager.wait()
    with dist._coalescing_manager(device=small.device):
        dist.all_gather_into_tensor(gathered[0], small)
        dist.all_gather_into_tensor(gathered[1], large)
    assert lists(gathered) == [[6] * 4, [4, 8] * 4]


def test_send_and_receive(rank):
    x = cuda([rank])
    if rank % 2 == 0:
        dist.send(x, rank + 1)
    else:
        assert dist.recv(x, rank - 1) == rank - 1
    assert x.item() == rank // 2 * 2


def test_batched_ring(rank):
    x = empty(1)
    sends = dist.P2POp(dist.isend, cuda([rank]), (rank + 1) % 4)
    for work in dist.batch_isend_irecv([sends, dist.P2POp(dist.irecv, x, (rank - 1) % 4)]):
        work.wait()
    assert x.item() == (rank - 1) % 4


def test_objects(rank):
    everyone, one, mine = [None] * 4, [{"from": rank}], [None]
    dist.all_gather_object(everyone, "x" * rank)
    dist.broadcast_object_list(one, 1)
    dist.scatter_object_list(mine, list("abcd"), 0)
    assert (everyone, one, mine) == (["", "x", "xx", "xxx"], [{"from": 1}], ["abcd"[rank]])
    gathered = [None] * 4 if rank == 0 else None
    dist.gather_object(rank, gathered)
    if rank == 0:
        dist.send_object_list(gathered, 3)
    if rank == 3:
        dist.recv_object_list(everyone, 0)
        assert everyone == [0, 1, 2, 3]


def test_functional_collectives(rank):
    world, x = dist.group.WORLD, cuda([rank] * 4)
    assert functional.all_reduce(x, "sum", world).tolist() == [6] * 4
    assert functional.all_gather_tensor(x[:1], 0, world).tolist() == [0, 1, 2, 3]
    assert functional.reduce_scatter_tensor(x, "max", 0, world).tolist() == [3]
    assert functional.all_to_all_single(x, None, None, world).tolist() == [0, 1, 2, 3]
    assert functional.broadcast(x, 2, world).tolist() == [2] * 4
    assert lists(functional.all_reduce_coalesced([x, x + 1], "sum", world)) == [[6] * 4, [10] * 4]


def test_work_and_its_future(rank):
    work = dist.all_reduce(cuda([rank]), async_op=True)
    assert not work.is_completed()
    halved = work.get_future().then(lambda future: future.value()[0] / 2)
    assert halved.wait().item() == 3
    assert work.is_completed()


def test_wait_does_not_hold_the_host(rank):
    """Rank 0 passes its wait() before any other rank has made the call."""
    store, x = dist.distributed_c10d._get_default_store(), cuda([1])
    if rank != 0:
        store.wait(["rank 0 has waited"])
    dist.all_reduce(x, async_op=True).wait()
    store.set("rank 0 has waited", "")
    assert x.item() == 4


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: dist.all_reduce(torch.ones(1)), RuntimeError, "device type cpu"),
        (lambda: dist.all_reduce(empty(2, 3).t()), ValueError, "contiguous"),
        (lambda: dist.all_reduce(cuda([1], torch.int16)), (TypeError, RuntimeError), "for NCCL"),
        (lambda: dist.all_reduce(cuda([1], torch.int32), ReduceOp.BAND), ValueError, "BAND"),
        (lambda: dist.all_gather_into_tensor(empty(3), empty(1)), ValueError, "world_size times"),
        (lambda: dist.all_gather_into_tensor(empty(4).half(), empty(1)), TypeError, "same type"),
        (lambda: dist.all_to_all_single(empty(5), empty(5)), RuntimeError, "divide equally"),
        (lambda: dist.recv(empty(1)), NotImplementedError, "recvAnysource"),
        (
            lambda: dist.all_reduce(empty(1).to((dist.get_rank() + 1) % 4)),
            RuntimeError,
            "constrained to|Expected tensor on",
        ),
        (
            lambda: dist.all_gather([torch.ones(2)] * 4, torch.ones(2, device="cuda")),
            ValueError,
            "must be CUDA",
        ),
        (lambda: dist.reduce_scatter(empty(1), [torch.ones(1)] * 4), ValueError, "must be CUDA"),
    ],
)
def test_arguments_are_checked_as_nccl_checks_them(call, error, words):
    with pytest.raises(error, match=words):
        call()
