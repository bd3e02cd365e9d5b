"""CUDA graphs on one device. The expected values come from the same code without a graph."""

import copy
import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


def captured(function, **options):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, **options):
        result = function()
    return graph, result


def test_a_capture_runs_nothing_and_each_replay_reads_the_inputs_anew():
    x, total = torch.full((2,), 3.0, device="cuda"), torch.zeros(2, device="cuda")
    graph, twice = captured(lambda: 2 * total.add_(x))
    assert total.tolist() == [0, 0]
    assert twice.isnan().all()
    graph.replay()
    x.fill_(10)
    graph.replay()
    assert (total.tolist(), twice.tolist()) == ([13, 13], [26, 26])


def test_numbers_on_the_cpu_are_recorded_by_value_and_pinned_tensors_by_address():
    factor, given = torch.tensor(2.0), torch.ones(2).pin_memory()
    taken = torch.zeros(2).pin_memory()
    graph, _ = captured(
        lambda: taken.copy_(given.cuda(non_blocking=True) * factor, non_blocking=True)
    )
    factor.fill_(100)
    given.fill_(4)
    given.data = torch.zeros(2).pin_memory()
    graph.replay()
    torch.cuda.synchronize()
    assert taken.tolist() == [8, 8]


OPS = {
    "an index": lambda x, i: x[i],
    "an embedding": lambda x, i: F.embedding(i, x),
    "an integer division": lambda x, i: 12 // i,
    "a resized out": lambda x, i: torch.add(x, x, out=x.new_empty(0)),
    "a resize": lambda x, i: (x + 1).resize_(20)[:16],
    "several results": lambda x, i: torch.cat([part.flatten() for part in x.sort()]),
    "a list": lambda x, i: torch.stack(torch._foreach_norm([x, x * 2])),
    "repeats": lambda x, i: x[:3].repeat_interleave(i, 0, output_size=6),
    "a factory": lambda x, i: torch.arange(4, device="cuda") + x.t(),
    "a product": lambda x, i: x.bfloat16() @ x.bfloat16().t(),
    "a draw": lambda x, i: torch.multinomial(x.abs(), 2),
}


@pytest.mark.parametrize("name", OPS)
def test_a_replayed_op_equals_the_eager_one(name):
    x, index = torch.randn(4, 4, device="cuda"), torch.tensor([3, 1, 2], device="cuda")
    graph, result = captured(lambda: OPS[name](x + 0, index + 0))
    torch.manual_seed(1)
    graph.replay()
    torch.manual_seed(1)
    assert torch.equal(result, OPS[name](x, index))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.mix = nn.Embedding(16, 16), nn.Linear(16, 48)
        self.norm, self.statistics = nn.RMSNorm(16), nn.BatchNorm1d(6)

    def attend(self, x):
        q, k, v = self.mix(self.norm(x)).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, dropout_p=0.1, is_causal=True)
        return F.dropout(y.transpose(1, 2).flatten(2), 0.2)

    def forward(self, tokens):
        x = self.statistics(self.words(tokens))
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            x = x + checkpoint(self.attend, x, use_reentrant=False)
        return F.cross_entropy(x.flatten(0, 1), tokens.flatten())


@pytest.mark.filterwarnings("ignore:.*capturable")
@pytest.mark.parametrize("fused", [False, True])
def test_a_graphed_training_step_equals_the_eager_one_bit_for_bit(fused):
    batches = torch.randint(16, (4, 2, 6), device="cuda")

    def train(uses_graph):
        torch.manual_seed(0)
        model, tokens = Block().cuda(), batches[0].clone()
        optimizer = torch.optim.AdamW(model.parameters(), capturable=True, fused=fused)

        def step():
            optimizer.zero_grad()
            loss = model(tokens)
            loss.backward()
            optimizer.step()
            return loss.detach()

        step()
        graph, loss = captured(step) if uses_graph else (None, None)
        losses = []
        for batch in batches[1:]:
            tokens.copy_(batch)
            graph.replay() if graph else (loss := step())
            losses.append(loss.item())
        return losses, model.state_dict(), torch.cuda.get_rng_state()

    torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)


def test_graphed_callables_take_part_in_autograd():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)).cuda()
    eager = copy.deepcopy(model)
    graphed = torch.cuda.make_graphed_callables(model, (torch.zeros(3, 4, device="cuda"),))
    for x in torch.randn(2, 3, 4, device="cuda"):
        for one in (graphed, eager):
            one.zero_grad()
            one(x).square().sum().backward()
        assert torch.equal(model[0].weight.grad, eager[0].weight.grad)


def test_a_registered_generator_advances_with_each_replay_and_not_with_the_capture():
    own, twin = (torch.Generator("cuda").manual_seed(5) for _ in range(2))
    graph = torch.cuda.CUDAGraph()
    graph.register_generator_state(own)
    with torch.cuda.graph(graph):
        drawn = torch.rand(8, device="cuda", generator=own)
    for _ in range(2):
        graph.replay()
        assert torch.equal(drawn, torch.rand(8, device="cuda", generator=twin))


def test_the_same_seed_has_no_effect_in_a_capture():
    torch.manual_seed(7)
    expected = [torch.randn(2, device="cuda") for _ in range(3)]
    torch.manual_seed(7)
    torch.randn(2, device="cuda")
    graph, (_, drawn) = captured(lambda: (torch.manual_seed(7), torch.randn(2, device="cuda")))
    for values in expected[1:]:
        graph.replay()
        assert torch.equal(drawn, values)


def test_a_replay_keeps_the_default_dtype_of_its_capture():
    whole = torch.ones(1, dtype=torch.int64, device="cuda")
    graph, third = captured(lambda: whole / 3)
    torch.set_default_dtype(torch.bfloat16)
    try:
        graph.replay()
    finally:
        torch.set_default_dtype(torch.float32)
    assert third.item() == pytest.approx(1 / 3, rel=1e-6)


def test_external_events_order_a_replay_with_other_streams():
    x, side = torch.zeros(2, device="cuda"), torch.cuda.Stream()
    ready, done = torch.cuda.Event(external=True), torch.cuda.Event(external=True)
    graph, _ = captured(lambda: (ready.wait(), x.mul_(2), done.record()))
    with torch.cuda.stream(side):
        x.fill_(3)
        ready.record()
    graph.replay()
    with torch.cuda.stream(side):
        side.wait_event(done)
        assert x.tolist() == [6, 6]


def test_a_pool_reuses_freed_blocks_and_keeps_them_as_long_as_the_graph():
    x = torch.ones(1024, device="cuda")
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    graph, result = captured(lambda: sum([x] * 50))
    assert torch.cuda.max_memory_allocated() - allocated == 2 * x.nbytes
    assert torch.cuda.memory_allocated() - allocated == x.nbytes
    assert torch.cuda.memory_reserved() - reserved == 2 << 20  # a segment for small blocks
    others = [torch.zeros_like(x) for _ in range(4)]
    graph.replay()
    assert result.eq(50).all() and not any(other.any() for other in others)
    del graph, others
    assert result.eq(50).all()
    del result
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == reserved


def test_graphs_that_share_a_pool_overwrite_each_other_when_replayed_out_of_order():
    x = torch.ones(4, device="cuda")
    first, _ = captured(lambda: (x * 7).sum())
    second, result = captured(lambda: x + 1, pool=first.pool())
    second.replay()
    assert result.tolist() == [2] * 4
    first.replay()
    assert result.tolist() == [7] * 4


def test_a_side_stream_joins_a_capture():
    x, side = torch.ones(4, device="cuda"), torch.cuda.Stream()

    def branches():
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            assert torch.cuda.is_current_stream_capturing()
            x[:2] += 1
        x[2:] += 2
        torch.cuda.current_stream().wait_stream(side)

    graph, _ = captured(branches)
    with torch.cuda.stream(side):
        assert not torch.cuda.is_current_stream_capturing()
    graph.replay()
    assert x.tolist() == [2, 2, 3, 3]


def unjoined(x):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.add_(1)


def here():
    return torch.cuda.current_stream()


REFUSED = {
    "item": (lambda x: x.sum().item(), "not permitted when stream is capturing"),
    "mask": (lambda x: x[x > 0], "not permitted when stream is capturing"),
    "device sync": (lambda x: torch.cuda.synchronize(), "not permitted when stream is capturing"),
    "stream query": (lambda x: here().query(), "not permitted when stream is capturing"),
    "event sync": (lambda x: here().record_event().synchronize(), "event last recorded in a"),
    "to the CPU": (lambda x: x.cpu(), "unless the CPU tensor is pinned"),
    "from the CPU": (lambda x: torch.tensor([1, 2], device="cuda"), "CPU tensor is pinned"),
    "outside work": (lambda x: here().wait_stream(torch.cuda.default_stream()), "uncaptured work"),
    "default stream": (lambda x: torch.cuda.default_stream().wait_stream(here()), "legacy stream"),
    "unjoined": (unjoined, "unjoined work"),
    "new seed": (lambda x: (x.normal_(), torch.manual_seed(987)), "change a generator's seed"),
    "new generator": (lambda x: torch.Generator("cuda"), "new CUDA generator"),
    "shapes": (lambda x: x + x[:3], "must match the size"),
}


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("name", REFUSED)
def test_what_a_capture_refuses(name):
    attempt, words = REFUSED[name]
    x = torch.ones(4, device="cuda")
    with torch.cuda.stream(here()), pytest.raises(RuntimeError) as raised:
        captured(lambda: attempt(x))
    assert words in str(raised.value.__context__ or raised.value)
    assert (x + 1).tolist() == [2] * 4


def test_an_error_that_the_program_catches_still_spoils_the_capture():
    x, graph = torch.ones(1, device="cuda"), torch.cuda.CUDAGraph()
    with pytest.raises(RuntimeError, match="non-default stream"):
        graph.capture_begin()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        with pytest.raises(RuntimeError, match="not permitted"):
            x.item()
        with pytest.raises(RuntimeError, match=r"previous error during capture.*_local_scalar"):
            graph.capture_end()
    with pytest.raises(RuntimeError, match="capture"):
        graph.replay()


def test_an_optimizer_that_is_not_capturable_is_refused_by_torch():
    weight = nn.Parameter(torch.ones(2, device="cuda"))
    weight.grad = torch.ones_like(weight)
    with pytest.raises(RuntimeError, match="capturable is False"):
        captured(lambda: (weight.grad.add_(1), torch.optim.Adam([weight]).step()))
