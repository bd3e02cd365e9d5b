import re
from pathlib import Path

import pytest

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


def test_a_checkpoint_of_four_ranks_resumes_on_two(shell):
    run_example(shell, "4 checkpoint.py --save saved", "float64")
    run_example(shell, "2 checkpoint.py --load saved", "float64")


def test_the_planted_bug_is_named(shell):
    script = EXAMPLES / "planted_bug.py"
    outcome = shell.call("manyrank", "run", "-n", 4, script)
    finding = outcome.finding("collective-mismatch", [0, 1, 2, 3])
    lines = script.read_text().splitlines()
    named = [lines[site["line"] - 1].split("(")[0].strip() for site in finding["sites"]]
    assert named == ["print", *["dist.barrier"] * 3]
