"""`--dry-run` with all of its ranks: values, findings, memory, and agreement with a real run."""

import json
from pathlib import Path

import pytest
import torch

import manyrank

ROOT = Path(__file__).parents[2]
GIB = 1 << 30
NO_FLOATS = {"MANYRANK_DRY_RUN_FLOATS": "0"}


def dry_run(shell, ranks, body, *options):
    return shell.run(ranks, body, "--dry-run", *options)


def test_a_model_larger_than_this_machine_takes_no_ram(shell):
    body = """
        import resource
        rank = join()
        layers = [torch.nn.Linear(16384, 16384, bias=False) for _ in range(8)]  # 1 GiB each
        model = torch.nn.parallel.DistributedDataParallel(
            torch.nn.Sequential(*layers).cuda(), gradient_as_bucket_view=True)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for _ in range(3):
            loss = model(torch.randn(65536, 16384, device="cuda")).mean()  # forward
            loss.backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
        print(loss.item(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 1 << 20)
        """
    outcome = dry_run(shell, 2, body).clean()
    assert outcome.out == "1.0 True\n" * 2
    assert outcome.err.endswith("on 2 ranks; a dry run, so no number was checked\n")
    assert outcome.report["dry_run"] == {"running_ranks": [0, 1]}
    (peak,) = outcome.report["memory"]["peaks"]
    sizes = {key: peak[key] >> 30 for key in ("parameters", "gradients", "optimizer_state")}
    assert (peak["ranks"], sizes) == (
        [0, 1],
        {"parameters": 8, "gradients": 8, "optimizer_state": 16},
    )
    assert peak["activations"] >> 30 == 8 * 4  # the input of each layer
    assert peak["lines"][0]["line"] == shell.line("forward")
    assert peak["headroom"] == 80 * GIB - peak["reserved"]
    assert "ranks 0-1    8.00 GiB   8.00 GiB  16.00 GiB    32.00 GiB" in outcome.err


def test_norms_and_freed_masks_take_no_ram(shell):
    body = """
        import resource
        join()
        norms = torch.nn.Sequential(torch.nn.RMSNorm(1024), torch.nn.SyncBatchNorm(64)).cuda()
        for batch in (1000, 10_000):  # 250 MiB and 2.4 GiB
            norms(torch.randn(batch, 64, 1024, device="cuda")).sum().backward()
        kept = []
        for _ in range(200):  # each mask is at a new place
            assert not torch.randn(8 << 20, device="cuda").isnan().any()
            kept.append(torch.empty(2 << 20, device="cuda"))
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 600 << 10)
        """
    assert dry_run(shell, 2, body).clean().out == "True\n" * 2


WITHOUT_META_KERNELS = """
    from torch.ao import quantization
    from torch.ao.quantization._learnable_fake_quantize import _LearnableFakeQuantize
    F, width = torch.nn.functional, {width}
    labels, lengths = torch.ones(64, 4, dtype=torch.long, device="cuda"), torch.full((64,), 4)
    scale, zero = ones(64), ones(64).int()
    for op in (
        lambda x: F.ctc_loss(x, labels, lengths * 2, lengths),
        lambda x: F.ctc_loss(x, labels, [8] * 64, [4] * 64),
        lambda x: F.multi_margin_loss(x.flatten(1), labels[:8, 0]),
        lambda x: x.mT.logcumsumexp(0),
        lambda x: torch.fake_quantize_per_tensor_affine(x.mT, 0.1, 0, 0, 255),
        lambda x: torch.fake_quantize_per_channel_affine(x, scale, zero, 1, 0, 255),
        lambda x: torch.fake_quantize_per_channel_affine(x, scale, zero, 0, 0, 255),
        quantization.FakeQuantize().cuda(),
        _LearnableFakeQuantize(quantization.MovingAverageMinMaxObserver).cuda(),
    ):
        x = torch.randn(8, 64, width, device="cuda", requires_grad=True)
        try:
            y = op(x)
        except RuntimeError:
            print("refused")
        else:
            (grad,) = torch.autograd.grad(y.sum(), x)
            print(y.dim(), y.is_contiguous(), grad.is_contiguous())
"""


@pytest.mark.slow
def test_ops_for_which_pytorch_has_no_meta_kernel_are_planned_at_any_size(shell):
    real = shell.run(1, WITHOUT_META_KERNELS.format(width=8)).out
    assert (real.count("\n"), real.count("refused")) == (9, 1)
    for width in (1 << 10, 1 << 18):  # 2 MiB and 512 MiB
        assert dry_run(shell, 1, WITHOUT_META_KERNELS.format(width=width)).out == real


def test_small_values_stay_real_and_large_ones_pass_tests(shell):
    body = """
        rank = join()
        large = torch.randn(4096, 4096, device="cuda") @ torch.randn(4096, 4096, device="cuda")
        stats = torch.stack([large.sum(), torch.tensor(rank + 5.0, device="cuda")])
        dist.all_reduce(stats)
        assert stats.tolist() == [2, 11]
        lengths = torch.zeros(2, 100_000, dtype=torch.long, device="cuda")
        dist.all_gather_into_tensor(lengths, torch.arange(100_000, device="cuda")[None] + rank)
        assert lengths[:, -1].tolist() == [99_999, 100_000]
        texts = [None, None]
        dist.all_gather_object(texts, str(rank) * (9 << 20))
        assert texts == ["0" * (9 << 20), "1" * (9 << 20)]

        assert large[3, 4].item() == 1 and large[0, :2].tolist() == [1, 1]
        assert torch.isfinite(large).all() and not large.isnan().any()
        assert not large.isinf().logical_or(large.isnan()).float().max()
        assert torch.allclose(large, large.t()) and torch.equal(large, large)
        assert torch.isfinite((large.sum() - 1) / (large.mean() - 1))
        assert torch.zeros_like(large)[5, 5].item() == 0
        weight = torch.nn.Parameter(torch.nn.init.trunc_normal_(large, std=0.01, a=-0.02, b=0))
        optimizer, scaler = torch.optim.Adam([weight]), torch.amp.GradScaler()
        scaler.scale(weight.sum()).backward()
        scaler.step(optimizer)
        assert optimizer.state
        print(large.sum())
        """
    outcome = dry_run(shell, 2, body).clean()
    assert len(outcome.report["notices"]) == 1


def test_routing_is_even_and_its_line_is_named(shell):
    body = """
        rank = join()
        tokens = torch.randn(8192, 1024, device="cuda")
        chosen = (tokens @ torch.randn(1024, 8, device="cuda")).topk(2).indices
        counts = torch.histc(chosen.float(), bins=8, min=0, max=8).long().view(2, 4).sum(1)
        dist.all_to_all_single(incoming := torch.empty_like(counts), counts)
        sizes = incoming.tolist()  # counts
        rows = tokens[chosen.flatten().argsort() // 2]
        dist.all_to_all_single(tokens.new_empty(sum(sizes), 1024), rows, sizes, counts.tolist())
        own = tokens[(chosen == 3).any(1)]  # mask
        print(sizes, len(own), len(tokens[tokens < 0]))
        """
    outcome = dry_run(shell, 2, body).clean()
    assert outcome.out == f"[8192, 8192] 2048 {8192 * 1024}\n" * 2
    assert f"script.py:{shell.line('counts')} reads whole numbers" in outcome.err
    assert f"script.py:{shell.line('mask')} has a shape that depends on values" in outcome.err


def test_large_maps_of_experts_are_counted(shell):
    body = """
        join()
        scores = torch.randn(8192, 128, device="cuda").softmax(1)
        chosen = scores.topk(8).indices
        one_hot = torch.nn.functional.one_hot(chosen, 128).permute(2, 1, 0)
        as_map = torch.zeros_like(scores).int().scatter(1, chosen, 1).bool()
        added = torch.zeros(128, device="cuda").scatter_add_(0, chosen.flatten(), ones(8192 * 8))
        print(len(torch.where(one_hot[5])[0]), as_map.sum(0)[5].item(), int(added[5]))
        is_bad = scores.isnan()
        scores[is_bad]
        assert not is_bad.any()
        dist.barrier()
        """
    assert dry_run(shell, 1, body).clean().out == f"{8192 * 8 // 128} " * 2 + "512\n"


def test_a_function_can_be_a_dry_run():
    def work(rank):
        return torch.ones(1 << 33, device="cuda").sum().item(), torch.cuda.max_memory_allocated()

    assert manyrank.run(work, 2, dry_run=True) == [(1, 32 * GIB + 512)] * 2
    assert manyrank.run(lambda _: torch.ones(1 << 20, device="cuda").sum().item(), 1) == [1 << 20]


MISTAKES = {
    "collective-mismatch": "dist.all_reduce(ones((1 << 30) + rank))",
    "deadlock": "dist.recv(ones(1 << 30), 1 - rank)",
    "stream-race": "dist.all_reduce(x := ones(1 << 30), async_op=True), x.add_(1)",
    "out-of-memory": "ones(1).repeat(1 << 34), ones(1).repeat(1 << 33)",
    "rank-failed": "ones(8192, 8192) @ ones(8191, 8192)",
}


@pytest.mark.parametrize("kind", MISTAKES)
def test_mistakes_are_found_with_their_lines(shell, kind):
    outcome = dry_run(shell, 2, f"rank = join()\n{MISTAKES[kind]}  # here\n")
    finding = outcome.finding(kind, [0, 1], 1 if kind in ("out-of-memory", "rank-failed") else 3)
    assert set(shell.sites(finding)) == {(0, shell.line("here")), (1, shell.line("here"))}


def test_what_meta_kernels_let_pass_is_refused(shell):
    body = """
        import pytest
        import torch.nn.functional as F
        join()
        large, ids = ones(1024, 1024), torch.full((1024,), 1024, device="cuda")
        with pytest.raises(RuntimeError, match="same dtype"):
            F.linear(large, large.bfloat16())
        for wrong in (F.embedding, lambda ids, x: F.cross_entropy(x, ids), lambda ids, x: x[ids]):
            wrong(ids - 1, large)
            with pytest.raises(IndexError, match="index 1024 is out of bounds"):
                wrong(ids, large)
        with pytest.raises(RuntimeError, match="shape mismatch"):
            large[ids == 1024] = ones(1000, 1024)
        with pytest.raises(RuntimeError, match="must have the shape"):
            large.index_add_(0, ids - 1, ones(1024, 1000))
        torch.library.define("own::double", "(Tensor x) -> Tensor")
        torch.library.impl("own::double", "cpu", lambda x: torch.cat([x, x]))
        assert torch.ops.own.double(large).shape == (2048, 1024)
        with pytest.raises(NotImplementedError, match="register_fake"):
            torch.ops.own.double(ones(1 << 30))
        dist.barrier()
        """
    dry_run(shell, 1, body).clean()


def test_a_graph_replays_large_and_small_tensors(shell):
    body = """
        rank = join()
        large, count = ones(16384, 16384), torch.zeros(1, dtype=torch.long, device="cuda")
        dist.all_reduce(count)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            dist.all_reduce(product := large @ large)
            dist.all_reduce(loss := product.sum())
            dist.all_reduce(count.add_(1))
        graph.replay(), graph.replay()
        print(loss.item(), count.item())
        del graph
        """
    assert dry_run(shell, 2, body).clean().out == "2.0 6\n" * 2


@pytest.mark.parametrize(
    ("margin", "kinds"), [([], ["out-of-memory"]), (["--memory-margin", "0"], [])]
)
def test_less_headroom_than_the_margin_is_a_warning(shell, margin, kinds):
    outcome = dry_run(shell, 1, "join()\ndist.all_reduce(ones(78 << 28))", *margin)
    found = [(one["kind"], one["severity"]) for one in outcome.report["findings"]]
    assert (outcome.status, found) == (0, [(kind, "warning") for kind in kinds])


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("parity -n 2 --dry-run", "parity compares numbers"),
        ("run -n 2 --dry-run --on gpu", "a dry run uses no GPU"),
        ("run -n 2 --run-ranks 0", "add --dry-run"),
        ("run -n 4 --dry-run --run-ranks 0-4", "the ranks are 0 to 3"),
        ("run -n 4 --dry-run --run-ranks 1", "must include rank 0"),
        ("run -n 4 --dry-run --run-ranks first", "a list like 0,1,64-71"),
        ("run -n 256 --dry-run --serial", "need all ranks"),
        ("run -n 2 --dry-run --memory-margin much", "is not a size"),
    ],
)
def test_what_makes_no_sense_is_refused(shell, words, cause):
    outcome = shell.call("manyrank", *words.split(), shell.write("print('ran')"))
    assert (outcome.status, outcome.out) == (2, "") and cause in outcome.err


@pytest.mark.slow
def test_a_sharded_optimizer_gathers_its_large_state(shell):
    body = """
        from torch.distributed.optim import ZeroRedundancyOptimizer
        rank = join()
        weights = [torch.nn.Parameter(ones(2 << 20)) for _ in range(2)]
        optimizer = ZeroRedundancyOptimizer(weights, torch.optim.Adam)
        sum(weights).sum().backward()
        optimizer.step()
        optimizer.consolidate_state_dict()
        if rank == 0:
            print([one["exp_avg"].nbytes >> 20 for one in optimizer.state_dict()["state"].values()])
        """
    assert dry_run(shell, 2, body).clean().out == "[8, 8]\n"


@pytest.mark.slow
def test_flex_attention_holds_its_scores_unless_it_is_compiled(shell):
    body = """
        from torch.nn.attention.flex_attention import flex_attention
        q, bias = ones(1, 4, 8192, 64).requires_grad_(), ones(8192).requires_grad_()
        for attend in (torch.compile(flex_attention), flex_attention):
            out = attend(q, q, q, lambda score, b, h, row, column: score + bias[column])
            (grad,) = torch.autograd.grad(out.sum(), bias)
            print(len(grad), torch.cuda.max_memory_allocated() >> 30)  # the scores have 1 GiB
        """
    assert dry_run(shell, 1, body).out == "8192 0\n8192 3\n"


def peaks_and_calls(shell, words, *options, **variables):
    ranks, script, *arguments = words.split()
    command = ["run", "-n", ranks, "--trace", "t.json", *options, ROOT / "examples" / script]
    report = shell.call("manyrank", *command, *arguments, **variables).report
    events = json.loads((shell.folder / "t.json").read_text())["traceEvents"]
    calls = {}
    for event in sorted(
        (one for one in events if one.get("cat") == "transfer"), key=lambda one: one["ts"]
    ):
        calls.setdefault((event["pid"], event["tid"]), []).append(
            (event["name"], event["args"]["site"])
        )
    counted = sorted(rank for one in report["memory"]["peaks"] for rank in one["ranks"])
    assert calls and counted == list(range(int(ranks)))
    return report["memory"], report["checked_calls"], sorted(calls.values())


@pytest.mark.parametrize(
    "words",
    [
        "2 fsdp2.py",
        *(
            pytest.param(words, marks=pytest.mark.slow)
            for words in (
                "4 ddp.py",
                "4 fsdp1.py",
                "4 tensor_parallel.py",
                "4 moe.py",
                "8 parallel3d.py",
                "2 pipeline.py --schedule 1f1b",
                "2 pipeline.py --schedule zerobubble",
            )
        ),
    ],
)
def test_an_example_has_the_peaks_and_calls_of_its_real_run(shell, words):
    """The examples are so small that a dry run would compute them. Only real routing needs that."""
    variables = {} if "moe" in words else NO_FLOATS
    assert peaks_and_calls(shell, words, "--dry-run", **variables) == peaks_and_calls(shell, words)


@pytest.mark.slow
def test_planned_results_are_laid_out_as_computed_ones(shell):
    program = Path(__file__).parents[1] / "device" / "dry_opinfo.py"
    outcome = shell.call("manyrank", "run", "--dry-run", "-n", 1, program, 1, **NO_FLOATS).clean()
    result = json.loads(outcome.out)
    assert result["ops"] > 600
    # argwhere's shape depends on values. Batch norm's Meta kernel has CUDA's shapes in inference.
    known = {"argwhere", "native_batch_norm", "_native_batch_norm_legit"}
    assert {name for name, how in result["differences"].items() if how != "strides"} <= known
    assert len(result["differences"]) <= len(known) + 6
