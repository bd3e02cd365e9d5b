"""Triton kernels in whole jobs. Only ./dev test-all installs Triton."""

import textwrap
from pathlib import Path

import pytest

KERNELS = """\
import triton, triton.language as tl

@triton.jit
def double(x, out, n, shift, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + i + shift, mask=i < n)  # load
    tl.store(out + i, 2 * values, mask=i < n)  # store

@triton.jit
def clear(table):
    tl.store(tl.load(table).to(tl.pointer_type(tl.float32)), 0.0)  # clear

"""
NOTICE = "Triton kernels ran on Triton's interpreter"


def with_kernels(body):
    return KERNELS + textwrap.dedent(body)


def test_a_program_may_block_the_import_of_triton(shell):
    script = "import sys; sys.modules['triton'] = None; import torch; torch.ones(1).cuda()"
    outcome = shell.call("python", "-c", script, MANYRANK_DEVICES="1").clean()
    assert outcome.report["notices"] == []


@pytest.mark.slow
def test_kernels_agree_with_the_cpu(shell):
    tests = Path(__file__).parents[1] / "triton_kernels"
    pytest_in_job = "manyrank exec --devices 1 -- python -m pytest -q -p no:cacheprovider"
    outcome = shell.call(*pytest_in_job.split(), tests)
    assert outcome.status == 0, outcome.out + outcome.err
    outcome.clean()


@pytest.mark.slow
@pytest.mark.parametrize("options", [(), ("--threads",)])
def test_a_triton_step_equals_its_eager_twin(shell, options):
    body = """
        class Double(torch.autograd.Function):
            @staticmethod
            def forward(context, x):
                x, out = x.contiguous(), torch.empty(x.shape, dtype=x.dtype, device="cuda")
                double[(triton.cdiv(x.numel(), 8),)](x, out, x.numel(), 0, 8)
                return out

            @staticmethod
            def backward(context, grad):
                return Double.forward(context, grad)

        def train(twice):
            torch.manual_seed(0)
            weight = torch.randn(5, 5, device="cuda").bfloat16().requires_grad_()
            data = torch.randn(2, 3, 5, device="cuda").bfloat16()[rank]
            for _ in range(3):
                (grad,) = torch.autograd.grad(twice(data @ weight).tanh().sum(), weight)
                dist.all_reduce(grad)  # the next kernel is held until this is done
                weight.data -= 0.125 * twice(grad)
            return weight

        rank = join()
        assert torch.equal(train(Double.apply), train(lambda x: 2 * x))
        dist.destroy_process_group()
    """
    assert shell.run(2, with_kernels(body), *options).clean().err.count(NOTICE) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launch", "mark", "words"),
    [
        (
            "double[(2,)](ones(256), ones(128), 256, 0, 128)",
            "store",
            "512 bytes past the end of out",
        ),
        ("double[(1,)](ones(8), ones(8), 8, -1, 8)", "load", "4 bytes before the start of x"),
        ("double[(1,)](ones(8), ones(8), 8, 2**44, 8)", "load", "past the end of x"),
        ("double[(1,)](ones(0), ones(8), 8, 0, 8)", "load", "whose storage has 0 bytes"),
        ("clear[(1,)](torch.tensor([64], device='cuda'))", "clear", "in no live GPU tensor"),
    ],
)
def test_an_access_out_of_bounds_is_a_finding_at_the_kernels_line(shell, launch, mark, words):
    outcome = shell.run(1, with_kernels(launch))
    assert shell.sites(outcome.finding("invalid-buffer", [0])) == [(0, shell.line(mark))]
    assert words in outcome.err
    assert len(outcome.report["findings"]) == 1


@pytest.mark.slow
def test_tritons_own_switch_changes_nothing(shell):
    body = "double[(1,)](ones(8), ones(4), 8, 0, 8)"
    script = shell.write(with_kernels(body))
    outcome = shell.call("manyrank", "run", "-n", 1, script, TRITON_INTERPRET="1")
    assert shell.sites(outcome.finding("invalid-buffer", [0])) == [(0, shell.line("store"))]


@pytest.mark.slow
@pytest.mark.parametrize("count", [8, 9])
def test_a_kernel_races_only_with_the_bytes_that_it_uses(shell, count):
    body = f"""
        join()
        x = ones(16)
        work = dist.all_reduce(x[8:], async_op=True)  # reduce
        double[(1,)](x, ones(16), {count}, 0, 16)
        work.wait()
        dist.destroy_process_group()
    """
    outcome = shell.run(2, with_kernels(body))
    if count == 8:
        outcome.clean()
    else:
        lines = {line for _, line in shell.sites(outcome.finding("stream-race", [0, 1]))}
        assert lines == {shell.line("reduce"), shell.line("load")}


@pytest.mark.slow
def test_ligers_kernels_agree_with_pytorch(shell):
    body = """
        import torch.nn.functional as F
        from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction as CrossEntropy
        from liger_kernel.ops.rms_norm import LigerRMSNormFunction as Norm
        from liger_kernel.ops.swiglu import LigerSiLUMulFunction as Gate

        def ligers(x, weight, gate):
            logits = Gate.apply(gate, Norm.apply(x, weight, 1e-6))
            return CrossEntropy.apply(logits, target, None)[0]

        def plain(x, weight, gate):
            return F.cross_entropy(F.silu(gate) * F.rms_norm(x, (24,), weight, 1e-6), target)

        def results(loss_of, dtype):
            leaves = [one.to(dtype, copy=True).requires_grad_() for one in inputs]
            loss = loss_of(*(leaf.clone() for leaf in leaves))
            return [one.float() for one in (loss, *torch.autograd.grad(loss, leaves))]

        torch.manual_seed(0)
        target = torch.arange(4, device="cuda")
        inputs = [torch.randn(shape, device="cuda") for shape in ((4, 24), (24,), (4, 24))]
        expected = results(plain, torch.float64)
        for dtype, gap in ((torch.float32, 1e-5), (torch.bfloat16, 2e-2)):
            torch.testing.assert_close(results(ligers, dtype), expected, rtol=gap, atol=gap / 4)
    """
    assert NOTICE in shell.run(1, body).clean().err


@pytest.mark.slow
def test_a_kernel_may_use_only_the_current_device_and_pinned_memory(shell):
    body = """
        import pytest

        x, out = torch.ones(8, device="cuda:1"), torch.zeros(8, pin_memory=True)
        advice = "is on cuda:1, but .* cuda:0.*set_device"
        with pytest.raises(ValueError, match=f"argument x {advice}"):
            double[(1,)](x, out, 8, 0, 8)
        with pytest.raises(ValueError, match=f"clear writes {advice}"):
            clear[(1,)](torch.tensor([x.data_ptr()], device="cuda:0"))
        torch.cuda.set_device(1)
        clear[(1,)](torch.tensor([x.data_ptr()], device="cuda:1"))
        double[(1,)](x, out, 8, 0, 8)
        torch.cuda.synchronize()
        assert out.tolist() == [0] + 7 * [2]
    """
    outcome = shell.call("python", shell.write(with_kernels(body)), MANYRANK_DEVICES="2")
    assert outcome.status == 0, outcome.err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launch", "kinds"),
    [
        ("fill[(64,)]((x, y), 1, 0)", ["stream-race"]),
        ("fill[(64,)]((x, y), 2, 0)", []),
        ("fill[(64,)]((x, y), 1, n)", []),
        ("fill[(0,)]((x, y), 1, 0)", []),
    ],
)
def test_a_dry_run_knows_where_a_skipped_kernel_writes(shell, launch, kinds):
    body = f"""
        @triton.jit
        def fill(both, which, shift):
            i = shift + tl.program_id(0) * 1024 + tl.arange(0, 1024)
            tl.store(both[0] + i, 0.0, mask=which == 1)
            tl.store(both[1] + i, 0.0, mask=which == 2)

        join()
        n = 1 << 16
        x, y = ones(2 * n), ones(2 * n)
        fill[(64,)]((x, y), 1, 0)
        work = dist.all_gather_into_tensor(ones(2 * n), x[:n], async_op=True)
        {launch}
        work.wait()
    """
    for options in ((), ("--dry-run",)):
        outcome = shell.run(2, with_kernels(body), *options)
        assert [one["kind"] for one in outcome.report["findings"]] == kinds


@pytest.mark.slow
def test_a_count_from_a_skipped_kernel_is_not_taken_for_real(shell):
    body = """
        @triton.jit
        def count(x, total, lock, BLOCK: tl.constexpr):
            positive = tl.load(x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)) > 0
            while tl.atomic_cas(lock, 0, 1) == 1:
                pass
            tl.atomic_add(total, tl.sum(positive.to(tl.int32)))
            while tl.load(lock) == 0:
                pass

        join()
        total, lock = (torch.zeros(1, dtype=torch.int32, device="cuda") for _ in range(2))
        count[(64,)](ones(1 << 16), total, lock, 1024)
        print(total.item(), lock.item())  # read
        dist.barrier()
    """
    outcome = shell.run(1, with_kernels(body), "--dry-run").clean()
    assert outcome.out == "1 0\n"
    assert f":{shell.line('read')} reads whole numbers" in outcome.err
