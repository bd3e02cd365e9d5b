"""The examples and headers of the release, in tests/released, against today's code."""

from pathlib import Path

import pytest
from slurm import free_port

ROOT = Path(__file__).parents[2]
RELEASED = ROOT / "tests/released"
EXAMPLES = RELEASED / "examples"


def slow(*cases):
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]


def run_example(shell, words, **variables):
    words = [EXAMPLES / word if word.endswith(".py") else word for word in words.split()]
    return shell.call("manyrank", *words, **variables)


@pytest.mark.parametrize(
    "words",
    [
        "-n 2 ddp.py",
        *slow("-n 4 fsdp1.py", "-n 4 fsdp2.py", "-n 4 tensor_parallel.py", "-n 4 moe.py"),
        *slow("-n 2 pipeline.py", "-n 8 parallel3d.py", "-n 4 checkpoint.py --save saved"),
    ],
)
def test_an_example_matches_one_device(shell, words):
    assert "matches one device" in run_example(shell, f"run {words} --dtype float64").clean().out


def test_the_planted_bug_is_named(shell):
    run_example(shell, "run -n 4 planted_bug.py").finding("collective-mismatch", [0, 1, 2, 3])


@pytest.mark.slow
def test_the_bubbles_example_gives_its_warning(shell):
    outcome = run_example(shell, "run -n 4 --html r.html pipeline_bubbles.py")
    assert outcome.status == 0, outcome.err
    assert [one["kind"] for one in outcome.report["findings"]] == ["overflow"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        "run -H a:2,b:2 --as horovodrun frameworks/with_horovod.py",
        "run -n 4 frameworks/with_accelerate.py fsdp",
        "run -n 4 frameworks/with_trainer.py ddp",
        "run -H gpu[1-2]:2 --as srun frameworks/with_lightning.py fsdp",
        "exec --devices 4 -- deepspeed --master_port {port} frameworks/with_deepspeed.py --stage 2",
    ],
)
def test_a_framework_matches_one_device(shell, words):
    outcome = run_example(shell, words.format(port=free_port()), HF_HUB_OFFLINE="1")
    assert " on 4 ranks matches one device" in outcome.clean().out


@pytest.mark.slow
def test_the_cpp_transformer_matches_one_device(shell, built):
    transformer = built("manyrank_released_transformer", "tests/torch")
    words = "--ranks 8 --pp 2 --tp 2 --zero 3 --dtype float64 --check records".split()
    outcome = shell.call(transformer, *words)
    assert outcome.status == 0, outcome.out + outcome.err
    assert "parity with one device" in outcome.out


def test_every_header_is_still_there():
    """`./dev test-package` also finds each in the installed package, and compiles it."""
    today = {
        str(header.relative_to(folder))
        for folder in ROOT.glob("*/include")
        for header in folder.rglob("*.h")
    }
    today |= {f"manyrank/headers/{header.name}" for header in ROOT.glob("dropin/headers/*.h")}
    assert set((RELEASED / "headers.txt").read_text().split()) - today == set()
