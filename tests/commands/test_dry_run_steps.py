"""Ending a dry run before its script ends: `--steps` and Ctrl-C."""

import signal

import pytest

GIB = 1 << 30

ENDLESS = """
    rank = join()
    weights = [torch.nn.Parameter(ones(1 << 28)) for _ in range(2)]
    optimizers = [torch.optim.SGD([weight]) for weight in weights]
    while True:
        dist.all_reduce(sum(weights).sum().detach())
        sum(weights).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
        print("step", flush=True)
        time.sleep(0.01)
"""


def test_steps_ends_an_endless_script(shell):
    outcome = shell.run(2, ENDLESS, "--dry-run", "--steps", 3).clean()
    assert outcome.report["checked_calls"] == 2 * 4  # the fourth pass comes before the fourth step
    assert outcome.report["memory"]["peaks"][0]["gradients"] == 2 * GIB


TWO_OPTIMIZERS = """
    join()
    critic, actor = (torch.nn.Parameter(ones(1 << 20)) for _ in range(2))
    optimizers = [torch.optim.SGD([weight]) for weight in (critic, actor)]
    while True:
        for at in [0] * {critic_steps} + [1]:
            (critic * actor).sum().backward()
            optimizers[at].step()
            print(at, end="")
"""


@pytest.mark.parametrize(("critic_steps", "taken"), [(1, "0101"), (5, "00")])
def test_steps_counts_for_each_optimizer(shell, critic_steps, taken):
    outcome = shell.run(
        1, TWO_OPTIMIZERS.format(critic_steps=critic_steps), "--dry-run", "--steps", 2
    )
    assert (outcome.status, outcome.out.strip()) == (0, taken)
    assert ("another optimizer had not yet taken 2 steps" in outcome.err) == (taken == "00")


def test_steps_counts_the_passes_of_optimizers_in_hooks(shell):
    body = """
        from torch.utils.checkpoint import checkpoint
        join()
        layers = [torch.nn.Linear(256, 256, bias=False, device="cuda") for _ in range(4)]
        optimizers = {layer.weight: torch.optim.SGD([layer.weight]) for layer in layers}
        for weight in optimizers:
            weight.register_post_accumulate_grad_hook(lambda weight: optimizers[weight].step())
        for step in range(9):
            x = ones(256, 256)
            for layer in layers:
                x = checkpoint(layer, x, use_reentrant=False) if step == 0 else layer(x)
            x.sum().backward()
            print(step)
        """
    assert shell.run(1, body, "--dry-run", "--steps", 3).out == "0\n1\n2\n"


def test_steps_counts_across_optimizers_for_the_same_weights(shell):
    body = """
        join()
        weight = torch.nn.Parameter(ones(4))
        for step in range(9):
            weight.sum().backward()
            torch.optim.SGD([weight]).step()
            print(step)
        """
    assert shell.run(1, body, "--dry-run", "--steps", 2).out == "0\n1\n"


def test_steps_says_if_it_saw_no_step(shell):
    outcome = shell.run(2, "join(); dist.barrier()", "--dry-run", "--steps", 2).clean()
    assert "--steps saw no optimizer step" in outcome.err


@pytest.mark.slow
def test_an_interrupted_run_shows_its_peaks_so_far(shell):
    process = shell.start("manyrank", "run", "--dry-run", "-n", 2, shell.write(ENDLESS))
    assert [process.stdout.readline() for _ in range(6)] == ["step\n"] * 6
    process.send_signal(signal.SIGINT)
    outcome = shell.finish(process)
    assert "peak memory so far" in outcome.err and "ranks 0-1    2.00 GiB" in outcome.err
