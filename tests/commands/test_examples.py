import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

EXAMPLES = Path(__file__).parents[2] / "examples"
SCHEDULES = ("gpipe", "1f1b", "interleaved", "zerobubble")
RUNS = [
    "4 ddp.py",
    "4 fsdp1.py",
    "4 fsdp2.py",
    "4 tensor_parallel.py",
    "4 moe.py",
    "8 parallel3d.py",
    *(f"2 pipeline.py --schedule {schedule}" for schedule in SCHEDULES),
]


def run_example(shell, words, dtype):
    ranks, script, *arguments = words.split()
    outcome = shell.call(
        "manyrank", "run", "-n", ranks, EXAMPLES / script, *arguments, "--dtype", dtype
    ).clean()
    gap = float(re.fullmatch(r".* matches one device: .* at most (\S+)\n", outcome.out)[1])
    assert gap <= {"float32": 1e-5, "float64": 1e-12}[dtype]
    assert outcome.report["checked_calls"] > 0


@pytest.mark.parametrize("dtype", ["float64", pytest.param("float32", marks=pytest.mark.slow)])
@pytest.mark.parametrize("words", RUNS)
def test_example_matches_one_device(shell, words, dtype):
    run_example(shell, words, dtype)


@pytest.mark.slow
def test_a_checkpoint_of_four_ranks_resumes_on_two(shell):
    run_example(shell, "4 checkpoint.py --save saved", "float64")
    run_example(shell, "2 checkpoint.py --load saved", "float64")


def test_the_bubbles_example_gives_its_warning_and_a_page(shell):
    words = ["run", "-n", 4, "--html", "r.html", EXAMPLES / "pipeline_bubbles.py"]
    outcome = shell.call("manyrank", *words)
    assert (outcome.status, [one["kind"] for one in outcome.report["findings"]]) == (
        0,
        ["overflow"],
    )
    assert '"cat":"backward"' in (shell.folder / "r.html").read_text()


@pytest.mark.fresh
def test_the_planted_bug_is_named(shell):
    script = EXAMPLES / "planted_bug.py"
    outcome = shell.call("manyrank", "run", "-n", 4, script)
    finding = outcome.finding("collective-mismatch", [0, 1, 2, 3])
    lines = script.read_text().splitlines()
    named = [lines[site["line"] - 1].split("(")[0].strip() for site in finding["sites"]]
    assert named == ["print", *["dist.barrier"] * 3]


@pytest.mark.slow
def test_the_error_of_a_bfloat16_sum_is_plotted(shell, built):
    table = shell.call(built("manyrank_reduction_error", "tests/cpp")).out
    errors = {int(row[0]): row[1:] for row in np.loadtxt(table.splitlines()[1:], delimiter=",")}
    assert list(errors) == [2**power for power in range(1, 11)]
    for ranks in (16, 1024):
        torch.manual_seed(0)
        gradients = (torch.randn(2048) + torch.randn(ranks, 2048)).bfloat16()
        exact = gradients.double().sum(0)
        ring, tree, wide = errors[ranks]
        for error, total in ((ring, sum(gradients)), (wide, exact.bfloat16())):
            assert error == pytest.approx((total - exact).norm() / exact.norm(), rel=0.15)
        assert wide < tree <= ring * 1.15
    plot = [sys.executable, EXAMPLES / "cpp/plot_reduction_error.py", shell.folder / "e.png"]
    subprocess.run(plot, input=table, text=True, check=True)
    assert (shell.folder / "e.png").read_bytes().startswith(b"\x89PNG")
