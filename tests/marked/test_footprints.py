"""Which tensors a collective or an op reads and writes, where its signature does not tell."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import manyrank


def ones(*shape):
    return torch.ones(shape, device="cuda")


def line_of(function):
    return function.__code__.co_firstlineno


def assert_race(body, ranks, *lines):
    with pytest.raises(manyrank.FindingError) as caught:
        manyrank.run(body, ranks=2)
    assert (caught.value.kind, caught.value.ranks) == ("stream-race", ranks)
    assert {site["line"] for site in caught.value.sites} == set(lines)


def at_root(items):
    return list(items) if dist.get_rank() == 0 else None


def own(x):
    return x[dist.get_rank()]


# Each makes an asynchronous call on the rows of x. Then come the rows that rank 0 reads and those
# that it writes, and the same for rank 1.
LATER = {"async_op": True}
CALLS = {
    "broadcast": (lambda x: dist.broadcast(x[0], 0, **LATER), ("0", ""), ("", "0")),
    "reduce": (lambda x: dist.reduce(x[0], 0, **LATER), ("", "0"), ("0", "")),
    "gather": (lambda x: dist.gather(x[2], at_root(x[:2]), 0, **LATER), ("2", "01"), ("2", "")),
    "gather in place": (
        lambda x: dist.gather(x[0], at_root(x[:2]), 0, **LATER),
        ("0", "1"),
        ("0", ""),
    ),
    "scatter": (lambda x: dist.scatter(x[2], at_root(x[:2]), 0, **LATER), ("01", "2"), ("", "2")),
    "scatter in place": (
        lambda x: dist.scatter(x[0], at_root(x[:2]), 0, **LATER),
        ("01", ""),
        ("", "0"),
    ),
    "all_gather in place": (
        lambda x: dist.all_gather_into_tensor(x[:2].view(-1), own(x), **LATER),
        ("0", "1"),
        ("1", "0"),
    ),
    "all_gather to a list": (
        lambda x: dist.all_gather(list(x[:2]), own(x), **LATER),
        ("0", "1"),
        ("1", "0"),
    ),
    "uneven all_gather": (
        lambda x: dist.all_gather([x[0], x[1, :2]], own([x[0], x[1, :2]]), **LATER),
        ("0", "1"),
        ("1", "0"),
    ),
    "reduce_scatter in place": (
        lambda x: dist.reduce_scatter_tensor(own(x), x[:2].view(-1), **LATER),
        ("1", "0"),
        ("0", "1"),
    ),
    "reduce_scatter from strided rows": (
        lambda x: dist.reduce_scatter(x[2, :2], list(x[:2, ::2]), **LATER),
        ("01", "2"),
        ("01", "2"),
    ),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.manyrank(2, fatal="warnings")
def test_a_pending_call_leaves_the_rest_free(name, rank):
    call, *uses = CALLS[name]
    reads, writes = uses[rank]
    x = ones(3, 4)
    work = call(x)
    for row in range(3):
        if str(row) not in writes:
            assert x[row].sum().item() == 4
        if str(row) not in reads + writes:
            x[row].zero_()
    work.wait()


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("rank", [0, 1])
def test_a_pending_call_races_with_uses_of_its_own_rows(name, rank):
    call, *uses = CALLS[name]
    reads, writes = uses[rank]
    touches = [(lambda x: x.zero_(), row) for row in reads[-1:]]
    touches += [(lambda x: x.sum(), row) for row in writes[-1:]]
    for touch, row in touches:

        def body(own_rank, touch=touch, row=row):
            x = ones(3, 4)
            work = call(x)
            if own_rank == rank:
                touch(x[int(row)])
            work.wait()

        assert_race(body, [rank], line_of(call), line_of(touch))


def norm(state, training):
    return ones(3, 4), None, None, state, ones(4), training, 0.1, 1e-5


def update(state, writes):
    return ones(3, 4), state if writes else None, None, 0.1


def pooling(state, writes):
    return ones(3, 4), ones(2, 4), ones(2, 4), state if writes else None, None, 0.1, 1e-5, 3


def observing(running_min, scale, *switches):
    flags = (torch.tensor([int(switch)], device="cuda") for switch in switches)
    return ones(4, 2), *flags, running_min, ones(4), scale, ones(4).int(), 0.1, 0, 255, 0, True


def stepping(is_scaled):
    options = {"lr": 1.0, "weight_decay": 0.0, "momentum": 0.0, "dampening": 0.0}
    options |= dict.fromkeys(["nesterov", "maximize", "is_first_step"], False)
    return options | {"grad_scale": ones() if is_scaled else None}


def first_row(is_first):
    return torch.tensor([0 if is_first else 1], device="cuda")


# Each writes x, the first row of a matrix, if and only if `on` is true.
WRITERS = {
    "batch_norm": lambda x, on: F.batch_norm(ones(3, 4), x, ones(4), training=on),
    "batch_norm's variance": lambda x, on: F.batch_norm(ones(3, 4), ones(4), x, training=on),
    "native": lambda x, on: torch.native_batch_norm(*norm(x, on)),
    "legit": lambda x, on: torch._native_batch_norm_legit(*norm(x, on)),
    "update_stats": lambda x, on: torch.batch_norm_update_stats(*update(x, on)),
    "gather_stats": lambda x, on: torch.batch_norm_gather_stats(*pooling(x, on)),
    "instance_norm": lambda x, on: F.instance_norm(ones(2, 4, 3), x, ones(4), use_input_stats=on),
    "rrelu": lambda x, on: torch._C._nn.rrelu_with_noise(ones(4), x, training=on),
    "min": lambda x, on: torch.fused_moving_avg_obs_fake_quant(*observing(x, ones(4), on, True)),
    "scale": lambda x, on: torch.fused_moving_avg_obs_fake_quant(*observing(ones(4), x, True, on)),
    "fused optimizer": lambda x, on: torch._fused_sgd_([ones(4)], [x], [], **stepping(on)),
    "embedding renorm": lambda x, on: F.embedding(first_row(on), x._base, max_norm=0.5),
}


def while_gathering(op, writes):
    state, gathered = ones(2, 4)[0], ones(8)
    work = dist.all_gather_into_tensor(gathered, state, async_op=True)
    op(state, writes)
    work.wait()
    return gathered.tolist(), state.tolist()


# instance_norm is a composite, so torch's release decides whether it writes in evaluation too.
@pytest.mark.parametrize("name", [name for name in WRITERS if name != "instance_norm"])
@pytest.mark.manyrank(2, fatal="warnings")
def test_an_op_that_only_reads_may_overlap_a_call_that_reads(name):
    assert while_gathering(WRITERS[name], writes=False) == ([1] * 8, [1] * 4)


@pytest.mark.parametrize("name", WRITERS)
def test_an_op_that_writes_races_with_a_call_that_reads(name):
    op = WRITERS[name]
    lines = line_of(while_gathering) + 2, line_of(op)
    assert_race(lambda rank: while_gathering(op, writes=True), [0, 1], *lines)


def test_batch_norms_backward_reads_the_running_statistics_only_in_evaluation():
    def body(rank, training=False):
        layer = torch.nn.BatchNorm1d(4).cuda().train(training)
        loss = layer(ones(3, 4)).sum()
        work = dist.all_reduce(layer.running_var, async_op=True)
        loss.backward()
        work.wait()
        return layer.running_var.tolist()

    assert manyrank.run(lambda rank: body(rank, True), ranks=2) == [pytest.approx([1.8] * 4)] * 2
    assert_race(body, [0, 1], line_of(body) + 3, line_of(body) + 4)


@pytest.mark.manyrank(1)
def test_gather_stats_pools_as_one_batch_would():
    x = torch.randn(6, 4, generator=torch.Generator().manual_seed(0))
    means, invstds = zip(*(torch.batch_norm_stats(h, 1e-5) for h in x.cuda().chunk(2)), strict=True)
    running = ones(4), ones(4)
    stacked = torch.stack(means), torch.stack(invstds)
    torch.batch_norm_gather_stats(x.cuda(), *stacked, *running, 1.0, 1e-5, 3)
    torch.testing.assert_close([one.cpu() for one in running], [x.mean(0), x.var(0)])


@pytest.mark.parametrize("shares", [False, True])
def test_long_lists_race_only_if_they_share_a_tensor(shares):
    def body(rank):
        parts = ones(5050).split(list(range(1, 101)))
        work = dist.group.WORLD.allreduce_coalesced(list(parts[::2]))
        joined = torch.cat([*parts[1::2], parts[70][-1:] if shares else ones(1)])
        work.wait()
        return joined.unique().tolist(), torch.cat(parts[::2]).unique().tolist()

    if shares:
        assert_race(body, [0, 1], line_of(body) + 2, line_of(body) + 3)
    else:
        assert manyrank.run(body, ranks=2) == [([1], [2])] * 2
