"""The stand-ins for DeepSpeed's and Apex's Adam, against torch.optim and Adam's own formula."""

import textwrap

import pytest

# check() takes steps with an optimizer, and the same steps by the formula in float64.
CHECK = """
def check(make, device, dtype=torch.float32, decoupled=True, corrected=True, size=7, **step):
    torch.manual_seed(0)
    param = torch.nn.Parameter(torch.randn(size, device=device).to(dtype))
    optimizer = make([param], lr=0.1, betas=(0.8, 0.9), eps=0.01, weight_decay=0.3,
                     bias_correction=corrected)
    p, m, v = param.detach().double(), 0, 0
    for t in (1, 2, 3):
        param.grad = torch.randn_like(param)
        given = param.grad.clone()
        optimizer.step(**step)
        assert torch.equal(param.grad, given)
        g = given.double() * step.get("grad_scale", 1) + (0 if decoupled else 0.3 * p)
        m, v = 0.8 * m + 0.2 * g, 0.9 * v + 0.1 * g * g
        c1, c2 = (1 - 0.8**t, 1 - 0.9**t) if corrected else (1, 1)
        p = p - 0.1 * (m / c1 / ((v / c2).sqrt() + 0.01) + (0.3 * p if decoupled else 0))
    gap = 1e-5 if dtype == torch.float32 else 1e-2
    state = optimizer.state[param]
    found = [one.double() for one in (param, state["exp_avg"], state["exp_avg_sq"])]
    torch.testing.assert_close(found, [p, m, v], rtol=gap, atol=gap)

def check_all(optimizer, mode, device):
    from functools import partial
    check(optimizer, device, size=300_000)
    check(optimizer, device, torch.bfloat16)
    check(optimizer, device, corrected=False)
    check(partial(optimizer, **{mode: False}), device, decoupled=False)

"""


def test_apex_is_absent_for_probes_and_stands_in_when_it_is_required(shell):
    (shell.folder / "needs_apex.py").write_text("import apex\n")
    body = """
        import contextlib, importlib.util
        assert importlib.util.find_spec("apex") is None
        with contextlib.suppress(ImportError):
            from apex.optimizers import FusedAdam
        try:
            import needs_apex
        except ImportError:
            pass
        assert "apex" not in sys.modules

        from apex.optimizers import FusedAdam
        check_all(FusedAdam, "adam_w_mode", "cuda")
        try:
            from apex import amp
        except ImportError as error:
            print(error)
    """
    outcome = shell.run(1, CHECK + textwrap.dedent(body)).clean()
    assert outcome.err.count("stand-in ran in place of Apex's FusedAdam") == 1
    assert "has only apex.optimizers.FusedAdam" in outcome.out


def test_an_installed_apex_keeps_all_but_its_adam(shell):
    package = shell.folder / "apex/optimizers"
    package.mkdir(parents=True)
    (package.parent / "__init__.py").write_text("from . import optimizers\n")
    (package / "__init__.py").write_text("FusedAdam = FusedSGD = 'theirs'\n")
    body = """
        import apex
        assert apex.optimizers.FusedSGD == "theirs"
        check(apex.optimizers.FusedAdam, "cuda")
    """
    shell.run(1, CHECK + textwrap.dedent(body)).clean()


@pytest.mark.slow
def test_deepspeeds_adams_follow_the_formula_and_its_other_kernels_are_refused(shell):
    body = """
        from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
        from deepspeed.ops.lamb import FusedLamb

        check_all(FusedAdam, "adam_w_mode", "cuda")
        check_all(DeepSpeedCPUAdam, "adamw_mode", "cpu")
        check(DeepSpeedCPUAdam, "cpu", grad_scale=0.25)
        try:
            FusedLamb([ones(2)])
        except NotImplementedError as error:
            print(error)
    """
    outcome = shell.run(1, CHECK + textwrap.dedent(body)).clean()
    assert "cannot run the CUDA extension 'deepspeed.ops.fused_lamb'" in outcome.out
    for name in ("FusedAdam", "CPUAdam"):
        assert outcome.err.count(f"stand-in ran in place of DeepSpeed's {name}") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "offload", "is_bfloat16"),
    [("FusedAdam", "none", False), ("CPUAdam", "cpu", False), ("CPUAdam", "cpu", True)],
)
def test_zero_3_with_its_own_adam_matches_one_device(shell, name, offload, is_bfloat16):
    body = f"""
        import copy, deepspeed

        torch.manual_seed(0)
        model, data = torch.nn.Linear(8, 8), torch.randn(3, 2, 4, 8)
        twin = copy.deepcopy(model)
        settings = dict(lr=0.1, eps=0.1, weight_decay=0.2)
        config = dict(
            train_micro_batch_size_per_gpu=4,
            gradient_clipping=0,
            bf16=dict(enabled={is_bfloat16}),
            optimizer=dict(type="AdamW", params=settings),
            zero_optimization=dict(
                stage=3,
                reduce_bucket_size=1000,
                offload_optimizer=dict(device="{offload}", pin_memory=True),
            ),
        )
        engine, *_ = deepspeed.initialize(model=model, config=config)
        optimizer = torch.optim.AdamW(twin.parameters(), **settings)
        for batch in data:
            share = batch[engine.global_rank].to(engine.device, model.weight.dtype)
            engine.backward(engine(share).square().mean())
            engine.step()
            optimizer.zero_grad()
            twin(batch).square().mean().backward()
            optimizer.step()
        with deepspeed.zero.GatheredParameters([model.weight]):
            gap = {5e-3 if is_bfloat16 else 1e-6}
            torch.testing.assert_close(model.weight.float().cpu(), twin.weight, rtol=0, atol=gap)
        dist.destroy_process_group()
    """
    assert shell.run(2, body).clean().err.count(f"in place of DeepSpeed's {name}") == 1
