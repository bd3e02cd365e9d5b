"""Collectives in CUDA graphs, and the checks that a replay gets."""

import inspect

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import manyrank

clean = pytest.mark.manyrank(2, fatal="warnings")


def captured(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


@clean
@pytest.mark.parametrize("is_async", [False, True])
def test_each_replay_reduces_again(is_async):
    x = torch.zeros(3, device="cuda")
    dist.barrier()

    def step():
        y = x + 1
        if work := dist.all_reduce(y, async_op=is_async):
            work.wait()
        return y * 10

    graph, result = captured(step)
    for value in range(3):
        x.fill_(value + dist.get_rank())
        graph.replay()
        assert result.tolist() == [10 * (2 * value + 3)] * 3


@clean
def test_one_rank_may_replay_what_another_calls_eagerly():
    rank = dist.get_rank()
    sent, received = torch.full((2,), rank + 1.0, device="cuda"), torch.zeros(2, device="cuda")
    dist.barrier()

    def swap():
        ops = [dist.P2POp(dist.isend, sent, 1 - rank), dist.P2POp(dist.irecv, received, 1 - rank)]
        for work in dist.batch_isend_irecv(ops):
            work.wait()

    if rank == 0:
        graph, _ = captured(swap)
        graph.replay()
    else:
        swap()
    assert received.tolist() == [2 - rank] * 2


@clean
@pytest.mark.parametrize("wrap", [nn.parallel.DistributedDataParallel, fully_shard])
def test_a_graphed_parallel_step_equals_the_eager_one(wrap):
    batches = torch.randn(2, 3, 4, device="cuda")

    def train(uses_graph):
        torch.manual_seed(0)
        model = wrap(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)).cuda())
        optimizer, x = torch.optim.SGD(model.parameters(), lr=0.1), batches[0].clone()

        def step():
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
            return loss.detach()

        for _ in range(11):  # DDP times its first ten steps, which waits for the device
            step()
        graph = torch.cuda.CUDAGraph()
        if uses_graph:
            with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
                loss = step()
        losses = []
        for batch in [*batches, *batches]:
            x.copy_(batch)
            graph.replay() if uses_graph else (loss := step())
            losses.append(loss.item())
        return losses

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert train(True) == train(False)


@clean
@pytest.mark.parametrize(
    ("call", "words"),
    [(lambda x: dist.all_reduce(x, async_op=True), "unjoined"), (lambda x: dist.barrier(), "CPU")],
)
def test_a_capture_refuses_a_collective(call, words):
    x = torch.ones(2, device="cuda")
    dist.barrier()
    with torch.cuda.stream(torch.cuda.current_stream()), pytest.raises(RuntimeError, match=words):
        captured(lambda: call(x))


def race(rank):
    x = torch.ones(2, device="cuda")

    def step():
        work = dist.all_reduce(x, async_op=True)  # stream-race
        x.add_(1)  # stream-race
        work.wait()

    captured(step)[0].replay()


def freed_input(rank):
    x = torch.ones(2, device="cuda")
    graph, _ = captured(lambda: x * 2)  # invalid-buffer
    x = None
    x = torch.zeros(2, device="cuda")  # most likely at the same address
    graph.replay()  # invalid-buffer


def other_size(rank):
    x = torch.ones(2 + rank, device="cuda")
    graph, _ = captured(lambda: dist.all_reduce(x))  # collective-mismatch
    graph.replay()
    torch.cuda.synchronize()


@pytest.mark.parametrize("threads", [False, True])
@pytest.mark.parametrize(
    ("body", "kind"),
    [(race, "stream-race"), (freed_input, "invalid-buffer"), (other_size, "collective-mismatch")],
)
def test_a_replay_is_checked_at_the_captured_lines(body, kind, threads):
    with pytest.raises(manyrank.FindingError) as caught:
        manyrank.run(body, ranks=2, threads=threads)
    source, first = inspect.getsourcelines(body)
    marked = {first + at for at, line in enumerate(source) if line.endswith(f"# {kind}\n")}
    assert (caught.value.kind, caught.value.ranks) == (kind, [0, 1])
    assert {site["line"] for site in caught.value.sites} == marked


def live_graph(rank, release=lambda graph: None):
    x = torch.ones(2, device="cuda")
    graph, _ = captured(lambda: dist.all_reduce(x, async_op=True).wait())
    without_calls, _ = captured(lambda: x.add_(1))
    graph.replay()
    without_calls.replay()
    release(graph)
    dist.destroy_process_group()  # invalid-call
    return x.tolist()


def test_a_group_must_outlive_the_graphs_that_hold_its_calls():
    with pytest.raises(manyrank.FindingError, match="until a CUDA graph is destroyed") as caught:
        manyrank.run(live_graph, ranks=2, fatal="warnings")
    source, first = inspect.getsourcelines(live_graph)
    line = first + next(at for at, text in enumerate(source) if text.endswith("# invalid-call\n"))
    assert (caught.value.kind, caught.value.ranks) == ("invalid-call", [0, 1])
    assert {site["line"] for site in caught.value.sites} == {line}


@pytest.mark.parametrize(("ranks", "release"), [(2, lambda g: g.reset()), (1, lambda g: None)])
def test_a_graph_that_was_reset_or_has_one_rank_does_not_hold_its_group(ranks, release):
    results = manyrank.run(lambda rank: live_graph(rank, release), ranks=ranks, fatal="warnings")
    assert list(results) == [[ranks + 1] * 2] * ranks
