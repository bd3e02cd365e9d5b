"""torchrun's options for output, under `manyrank run` and under the real torchrun."""

import sys

import pytest

TALK = """import os, sys
print("out", os.environ["RANK"], os.environ["ROLE_NAME"], os.environ["TORCHELASTIC_RUN_ID"])
print("err", os.environ["RANK"], file=sys.stderr)
"""


def said(shell, launcher, options, logs):
    """The lines on the terminal, and the files by their paths below the run's own folder."""
    (shell.folder / "talk.py").write_text(TALK)
    words = [*launcher.split(), "--log-dir", logs, "--rdzv-id", "7", *options.split(), "talk.py"]
    outcome = shell.call(*words)
    assert outcome.status == 0, outcome.err
    (run,) = (shell.folder / logs).glob("7_*")
    files = {str(path.relative_to(run)): path.read_text() for path in run.glob("*/*/*.log")}
    lines = [
        sorted(line for line in text.splitlines() if word in line)
        for text, word in ((outcome.out, "out "), (outcome.err, "err "))
    ]
    return lines, files


def test_one_rank_is_shown_and_all_are_kept(shell):
    options = "--tee 3 --local-ranks-filter 1 --role rank --monitor-interval 5"
    lines, files = said(shell, "manyrank run -n 2 --nproc-per-node gpu", options, "logs")
    assert lines == [["[rank1]:out 1 rank 7"], ["[rank1]:err 1"]]
    assert files["attempt_0/0/stdout.log"] == "out 0 rank 7\n" and len(files) == 4


@pytest.mark.slow
@pytest.mark.parametrize("options", ["-r 0:1 -t 1:2,2:3", "--redirects 2 --local_ranks_filter 0,2"])
def test_output_goes_where_torchrun_sends_it(shell, options):
    real = "torchrun --nproc-per-node 3 --rdzv-backend c10d"
    real += " --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    assert said(shell, "manyrank run -n 3", options, "ours") == said(shell, real, options, "theirs")


@pytest.mark.slow
def test_ranks_that_are_commands_are_checked(shell):
    script = shell.write("if join() == 0:\n    dist.barrier()  # wait")
    outcome = shell.call("manyrank", "run", "-n", 2, "--no-python", sys.executable, script)
    assert (0, shell.line("wait")) in shell.sites(outcome.finding("deadlock", [0, 1]))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("-n 2 --tee 4", "does not take '4'"),
        ("-n 2 --local-ranks-filter x", "takes local ranks"),
        ("-n 2 --log-dir script.py", "cannot write logs to script.py"),
        ("-n 2 --no-python", "is not executable"),
        ("-n 2 --virtual-local-rank", "only torchrun has"),
        ("--nproc-per-node gpu", "add -n"),
    ],
)
def test_an_option_that_cannot_be_followed(shell, options, cause):
    outcome = shell.call("manyrank", "run", *options.split(), shell.write(""))
    assert outcome.status == 2 and cause in outcome.err
