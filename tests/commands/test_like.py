"""Each way to name a log. tests/real_nccl has the logs of a real NCCL, and their orders."""

import gzip
import sys
import textwrap

import pytest
import torch
import torch.distributed as dist

import manyrank

LOG = """\
a:7:7 [0] NCCL INFO NCCL version 2.27.5+cuda12.9
a:7:7 [0] NCCL INFO NCCL_SOCKET_IFNAME set by environment to eth0
a:7:8 [0] NCCL INFO comm 0x10 rank 0 nRanks 4 nNodes 1 localRanks 4 localRank 0 MNNVL 0
a:7:8 [0] NCCL INFO Channel 00/01 : 0 3 1 2
a:7:7 [0] NCCL INFO AllReduce: 4 Bytes -> Algo RING proto LL channel{Lo..Hi}={0..0}
"""
# The log's ring adds ranks 3, 1, 2 and 0 in turn. The default adds rank 2's 1 to -1e8.
VALUES, LOGGED_SUM, USUAL_SUM = (0.5, -1e8, 1.0, 1e8), 1.5, 0.5
SCRIPT = f"""
    join()
    for count in (1, 2):
        x = torch.full([count], {VALUES}[dist.get_rank()], device="cuda")
        dist.all_reduce(x)
        if dist.get_rank() == 0:
            print(x[0].item())
"""


def total(rank, count=1):
    x = torch.full([count], VALUES[rank], device="cuda")
    dist.all_reduce(x)
    return x[0].item()


@pytest.fixture
def log(tmp_path):
    (tmp_path / "nccl.log").write_text(LOG)
    return tmp_path / "nccl.log"


def test_the_option(shell, log):
    outcome = shell.run(4, "    os.chdir('/')" + SCRIPT, "--like", log.name).clean()
    assert outcome.out.split()[-1] == str(USUAL_SUM) and str(LOGGED_SUM) in outcome.out
    assert outcome.err.endswith(
        "manyrank: 4 reductions followed the log of NCCL 2.27.5, and 4 could not\n"
        "  4 could not, such as all_reduce of 8 bytes on 4 ranks: the log has no such call on this"
        " communicator\nmanyrank: no findings in 8 NCCL calls on 4 ranks\n"
    )
    like = outcome.report["like"]
    assert (outcome.report["format"], like["followed"], like["not_followed"]) == (1, 4, 4)
    read = {"ranks": 4, "nodes": 1, "channels": 1, "rings": 1, "trees": 0, "sizes": 1}
    assert like["communicators"] == [read]


@pytest.mark.slow
def test_the_keyword_and_the_variable(log, monkeypatch):
    assert manyrank.run(total, 4, like=log) == [LOGGED_SUM] * 4
    assert manyrank.run(total, 4) == [USUAL_SUM] * 4
    with pytest.warns(RuntimeWarning, match="4 reductions could not follow the log, such as"):
        assert manyrank.run(lambda rank: total(rank, 2), 4, like=[log]) == [USUAL_SUM] * 4
    monkeypatch.setenv("MANYRANK_LIKE", str(log))
    assert manyrank.run(total, 4, threads=True) == [LOGGED_SUM] * 4

    log.write_text(LOG.replace("2.27.5", "2.21.5"))
    with pytest.warns(RuntimeWarning, match="is of NCCL 2.21.5, and manyrank knows"):
        assert manyrank.run(total, 4) == [USUAL_SUM] * 4
    log.write_text("loss 0.25\n")
    with pytest.raises(ValueError, match="it is no NCCL log"):
        manyrank.run(total, 4)


@pytest.mark.slow
def test_the_marker(shell, log):
    test = f"""
        import pytest, torch, torch.distributed as dist

        @pytest.mark.manyrank(ranks=4, like="nccl.log")
        def test_sum():
            x = torch.tensor([{VALUES}[dist.get_rank()]], device="cuda")
            dist.all_reduce(x)
            assert x.item() == {LOGGED_SUM}
    """
    (shell.folder / "test_sum.py").write_text(textwrap.dedent(test))
    outcome = shell.call(sys.executable, "-m", "pytest", "-q", "test_sum.py")
    assert "1 passed" in outcome.out, outcome.out


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["nowhere.log"], "'nowhere.log': there is no such file"),
        (["nccl.log", "*.txt"], "'*.txt': there is no such file"),
        (["empty"], "'empty': the folder has no file"),
        (["nccl.log", "script.py"], "'script.py': it is no NCCL log"),
        ([sys.executable], "NCCL_DEBUG=INFO"),
        (["old"], "zcat "),
        (["*.log"], "both NCCL 2.27.5 and NCCL 2.28.9"),
    ],
)
def test_a_bad_log_is_refused_before_the_job_starts(shell, log, names, cause):
    (shell.folder / "empty").mkdir()
    (shell.folder / "old").mkdir()
    (shell.folder / "old/0.log").write_text(LOG)
    (shell.folder / "old/1.log.gz").write_bytes(gzip.compress(LOG.encode()))
    (shell.folder / "other.log").write_text(LOG.replace("2.27.5", "2.28.9"))
    outcome = shell.run(4, "print('started')", *(f"--like={name}" for name in names))
    assert (outcome.status, outcome.out) == (2, "")
    assert cause in outcome.err


@pytest.mark.slow
def test_a_log_may_come_through_a_pipe(shell, log):
    shell.run(4, SCRIPT).clean()  # writes script.py
    outcome = shell.call("bash", "-c", "manyrank run -n 4 --like <(cat nccl.log) script.py")
    assert "4 reductions followed the log" in outcome.err, outcome.err


def test_real_nccl_follows_no_log(shell, log):
    outcome = shell.run(4, "", "--like", log, "--comm", "nccl")
    assert outcome.status == 2 and "--like does not go with --comm nccl" in outcome.err
