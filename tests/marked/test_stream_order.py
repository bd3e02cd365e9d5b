"""What orders two uses of memory, and which bytes an op really touches."""

import pytest
import torch
import torch.distributed as dist

clean = pytest.mark.manyrank(2, fatal="warnings")
racy = pytest.mark.manyrank(2, finds="stream-race")


def at(*indices):
    return torch.tensor(indices, device="cuda")


# Each reads or writes the given row of a matrix, and no other.
ROW_OPS = {
    "slice": lambda x, row, index: x[row].add_(1),
    "index": lambda x, row, index: x[index],
    "index_put": lambda x, row, index: x.index_put_((index,), x.new_ones(())),
    "embedding": lambda x, row, index: torch.embedding(x, index),
    "gather": lambda x, row, index: x.gather(0, index.expand(1, 4)),
    "index_add": lambda x, row, index: x.index_add_(0, index, x.new_ones(1, 4)),
    "every other": lambda x, row, index: x[row % 2 :: 2].sum(),
}


@pytest.mark.parametrize("name", ROW_OPS)
@pytest.mark.parametrize("row", [pytest.param(2, marks=clean), pytest.param(1, marks=racy)])
def test_an_op_races_only_with_the_rows_that_it_touches(name, row):
    x, index = torch.ones(4, 4, device="cuda"), at(row)
    work = dist.all_reduce(x[1], async_op=True)
    ROW_OPS[name](x, row, index)
    work.wait()
    assert x[1].tolist() == [2] * 4


@pytest.mark.parametrize("column", [pytest.param(1, marks=clean), pytest.param(0, marks=racy)])
def test_two_streams_may_share_a_matrix_by_columns(column):
    x, side = torch.zeros(3, 2, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x[:, column].fill_(2)
    x[:, 0].fill_(1)
    side.synchronize()
    assert x.tolist() == [[1, 2]] * 3


def poll(work):
    while not work.is_completed():
        pass


ORDERS = {
    "wait": lambda work: work.wait(),
    "future": lambda work: work.get_future().wait(),
    "poll": poll,
    "device": lambda work: torch.cuda.synchronize(),
    "a later call of the communicator": lambda work: dist.barrier(),
}
NO_ORDERS = {
    "the current stream": lambda work: torch.cuda.current_stream().synchronize(),
    "one query": lambda work: work.is_completed(),
    "another communicator": lambda work: dist.barrier(dist.new_group()),
}


@pytest.mark.parametrize(
    "between",
    [
        *(pytest.param(one, marks=clean, id=name) for name, one in ORDERS.items()),
        *(pytest.param(one, marks=racy, id=name) for name, one in NO_ORDERS.items()),
    ],
)
def test_what_orders_a_read_after_an_asynchronous_call(between):
    x = torch.ones(1, device="cuda")
    between(dist.all_reduce(x, async_op=True))
    assert x.item() == 2


@racy
def test_catching_the_exception_hides_nothing():
    x = torch.ones(1, device="cuda")
    dist.all_reduce(x, async_op=True)
    with pytest.raises(RuntimeError):
        x.item()


@clean
def test_the_tensors_of_a_dropped_handle_may_be_freed():
    for _ in range(3):
        dist.all_reduce(torch.ones(4, device="cuda"), async_op=True)
    dist.all_reduce(last := torch.ones(1, device="cuda"))
    assert last.item() == 2


@pytest.mark.parametrize(
    "waits",
    [
        pytest.param(True, marks=clean),
        pytest.param(False, marks=pytest.mark.manyrank(2, finds="use-after-free")),
    ],
)
def test_freeing_is_harmless_until_the_stream_allocates(waits):
    x, side = torch.ones(4, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        total = x.sum()
    del x
    if waits:
        torch.cuda.current_stream().wait_stream(side)
    torch.empty(4, device="cuda")
    assert total.item() == 4


@pytest.mark.parametrize(
    "is_scaled",
    [
        pytest.param(True, marks=clean),
        pytest.param(False, marks=pytest.mark.manyrank(2, finds="overflow")),
    ],
)
def test_an_overflow_is_a_loss_scalers_business(is_scaled):
    weight = torch.nn.Parameter(torch.ones(1, device="cuda"))
    optimizer, scaler = (
        torch.optim.SGD([weight]),
        torch.amp.GradScaler(init_scale=1, enabled=is_scaled),
    )
    scaler.scale(3e38 * weight).backward()
    dist.all_reduce(weight.grad)
    scaler.step(optimizer)
    assert weight.isfinite().item() == is_scaled


@clean
def test_an_infinite_input_is_no_overflow(rank):
    x = torch.tensor([1.0, torch.inf if rank == 1 else 0], device="cuda")
    dist.all_reduce(x)
    assert x.tolist() == [2, torch.inf]
