"""What must not pass `manyrank parity`, and the place that it names."""

import pytest
from parity_scripts import assert_not_comparable, assert_passed, parity

pytestmark = pytest.mark.slow


def test_an_optimizer_that_gets_no_gradient(shell):
    body = """
        from torch.distributed.fsdp import fully_shard
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        fully_shard(model)(batch(0)).sum().backward()
        optimizer.step()
    """
    assert_not_comparable(parity(shell, 2, body), "no gradient was compared")


def test_gradients_that_are_truly_zero_pass_with_a_remark(shell):
    outcome = parity(shell, 2, "train(DDP(mlp()), loss=lambda y: 0 * y.sum())")
    assert assert_passed(outcome, says="gradients of zero")["compared_parameters"] == 0


@pytest.mark.parametrize("steps", [1, 3])
def test_a_rank_that_never_steps(shell, steps):
    body = f"""
        model = DDP(mlp())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range({steps}):
            model(batch(step)).square().mean().backward()
            if rank == 0:
                optimizer.step()
            optimizer.zero_grad()
    """
    finding = parity(shell, 2, body).finding("replica-divergence", [0, 1])
    assert "has made 0 optimizer steps" in finding["message"]


def test_parameters_are_compared_at_exit(shell):
    body = """
        train(model := DDP(mlp()))
        for parameter in model.parameters():
            dist.all_reduce(parameter.data)
    """
    finding = parity(shell, 2, body).finding("parity-mismatch", [0, 1])
    assert "at exit" in finding["message"]
    assert "2.0 times the reference" in finding["message"]


def test_a_reference_that_fails_after_its_steps_leaves_a_remark(shell):
    outcome = parity(shell, 2, "train(DDP(mlp())); assert size == 2")
    assert_passed(outcome, says="not compared at exit")


def test_compiled_code_is_checked_as_compiled(shell):
    body = """
        @torch.compile
        def scaled(gradient):
            return gradient * (size if torch.compiler.is_compiling() else 1)
        model = DDP(mlp())
        def fix():
            for parameter in model.parameters():
                parameter.grad = scaled(parameter.grad)
        train(model, fix=fix, steps=1)
    """
    parity(shell, 2, body).finding("parity-mismatch", [0, 1])


def test_a_silenced_finding_is_no_pass(shell):
    outcome = parity(shell, 2, "train(mlp())", "--silence", "replica-divergence")
    assert outcome.status == 3
    assert not outcome.report["parity"]["passed"]
    assert "manyrank: parity with" not in outcome.err


def test_buffers_are_compared(shell):
    body = """
        model = mlp()
        model.register_buffer("average", torch.zeros(4, device="cuda"))
        def loss(y):
            mean = y.detach().mean(0)
            dist.all_reduce(mean, dist.ReduceOp.{})
            model.average.lerp_(mean, 0.1)
            return y.square().mean()
        train(DDP(model), loss=loss)
    """
    assert_passed(parity(shell, 2, body.format("AVG")))
    finding = parity(shell, 2, body.format("SUM")).finding("parity-mismatch", [0, 1])
    assert "the buffer average" in finding["message"]


@pytest.mark.parametrize(
    ("weight", "says"),
    [
        ("torch.randn(10, 6).roll(size, 0)", "a permutation of the reference's"),
        ("torch.load('weights.pt')[size - 1 :][:10]", "did not draw it at random"),
    ],
)
def test_weights_that_are_loaded_or_reordered_wrongly(shell, weight, says):
    body = f"""
        if rank == 0:
            torch.save(torch.rand(12, 6, generator=torch.Generator().manual_seed(0)), "weights.pt")
        dist.barrier()
        model = mlp()
        with torch.no_grad():
            model[0].weight.copy_({weight})
        train(DDP(model))
    """
    finding = parity(shell, 2, body).finding("parity-mismatch", [0, 1])
    assert "at the start, the parameter 0.weight" in finding["message"]
    assert says in finding["message"]


def test_local_sgd_is_no_bug(shell):
    body = """
        model, steps = mlp(), iter(range(4))
        def data(step):
            for parameter in model.parameters() if step == 2 else ():
                dist.all_reduce(parameter.data, dist.ReduceOp.AVG)
            return batch(step)
        train(model, data)
    """
    assert_not_comparable(parity(shell, 2, body), "local SGD")


def test_names_the_gather_that_cuts_the_graph(shell):
    body = """
        def loss(y):
            keys = [y] * size
            if size > 1:
                keys = [torch.empty_like(y) for _ in keys]
                dist.all_gather(keys, y)  # gather
            labels = torch.arange(len(y), device="cuda") + rank * len(y)
            return F.cross_entropy(y @ torch.cat(keys).T, labels)
        train(DDP(mlp()), loss=loss)
    """
    finding = parity(shell, 2, body).finding("parity-mismatch", [0, 1])
    assert "all_gather" in finding["message"]
    assert shell.sites(finding)[0] == (0, shell.line("gather"))


SPLIT_LAYER = """
    class Sum(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            dist.all_reduce(x := x.clone())
            return x * {forward}
        @staticmethod
        def backward(ctx, gradient):
            return gradient * {backward}

    class Rows(nn.Linear):
        def forward(self, x):
            return Sum.apply(super().forward(x))

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.act = nn.Linear(6, 12 // size), nn.Tanh()
            self.down = Rows(12 // size, 6, bias=False)
            torch.manual_seed(0)
            self.head = nn.Linear(6, 4)
        def forward(self, x):
            x = self.act(self.up(x))
            x = self.down(x)  # down
            return self.head(x)

    torch.manual_seed(1 + rank)
    train(Model().cuda(), lambda step: batch(step, 0, 1))
"""


@pytest.mark.parametrize(("forward", "backward"), [("size", "1"), ("1", "size")])
def test_names_the_module_in_which_the_runs_part(shell, forward, backward):
    outcome = parity(shell, 2, SPLIT_LAYER.format(forward=forward, backward=backward))
    finding = outcome.finding("parity-mismatch", [0, 1])
    assert f"part in {'forward' if forward != '1' else 'backward'}" in finding["message"]
    assert "down (Rows" in finding["message"]
    assert shell.sites(finding)[0] == (0, shell.line("down"))


def test_names_a_wrong_scale_that_a_normalization_hides(shell):
    body = SPLIT_LAYER.format(forward="size", backward=1)
    body = body.replace("nn.Linear(6, 4)", "nn.Sequential(nn.RMSNorm(6), nn.Linear(6, 4))")
    finding = parity(shell, 2, body).finding("parity-mismatch", [0, 1])
    assert "the output of down (Rows" in finding["message"]
    assert "is 2 times the reference's" in finding["message"]


def test_the_same_layer_passes_with_no_bug(shell):
    outcome = parity(shell, 2, SPLIT_LAYER.format(forward=1, backward=1))
    assert_passed(outcome, says="inferred how the ranks split 3 tensors")


def test_names_the_line_that_scales_a_gradient(shell):
    body = """
        model = DDP(mlp())
        def fix():
            for parameter in model.parameters():
                parameter.grad /= size  # divide
        train(model, fix=fix)
    """
    finding = parity(shell, 2, body).finding("parity-mismatch", [0, 1])
    assert f"written by div at script.py:{shell.line('divide')}" in finding["message"]


def test_the_norm_of_a_large_gradient_does_not_depend_on_its_shards(shell):
    body = """
        from torch.distributed.fsdp import fully_shard
        torch.manual_seed(0)
        model = fully_shard(nn.Sequential(nn.Linear(6, 1500), nn.Linear(1500, 1500)).cuda())
        train(model, fix=lambda: nn.utils.clip_grad_norm_(model.parameters(), {}), steps=1)
    """
    assert_passed(parity(shell, 2, body.format("0.01")))
    outcome = parity(shell, 2, body.format("0.01 + 1e-5 * (size - 1)"))
    assert "1.001 times the reference" in outcome.finding("parity-mismatch", [0, 1])["message"]
