"""`manyrank exec` and MANYRANK_DEVICES, where something else starts the ranks."""

import pytest

TORCHRUN = "manyrank exec --devices 2 -- torchrun --nproc-per-node gpu --rdzv-backend c10d"
TORCHRUN += " --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 script.py"

SPAWN = """
    def work(rank, size):
        join(rank, size)
        x = ones(1)
        {fault}  # fault
        dist.all_reduce(x)  # call
        print(x.device, x.item())
        dist.destroy_process_group()

    if __name__ == "__main__":
        size = torch.cuda.device_count()
        torch.multiprocessing.spawn(work, (size,), nprocs=size)
    """


def test_installed_but_not_asked_for_changes_nothing(shell):
    code = "import sys, torch; print(sorted(m for m in sys.modules if m.startswith('manyrank')))"
    outcome = shell.call("python", "-c", code)
    assert (outcome.out, outcome.report) == ("['manyrank', 'manyrank.activation']\n", None)


def test_torchrun(shell):
    shell.write("join()\ndist.all_reduce(x := ones(1))\nprint(x.device, x.item())")
    outcome = shell.call(*TORCHRUN.split()).clean()
    assert sorted(outcome.out.splitlines()) == ["cuda:0 2.0", "cuda:1 2.0"]


def test_a_deadlock_under_torchrun(shell):
    shell.write("if join() == 0:\n    dist.barrier()  # call")
    finding = shell.call(*TORCHRUN.split()).finding("deadlock", [0, 1])
    assert shell.sites(finding) == [(0, shell.line("call"))]


def test_an_exception_under_torchrun_before_any_cuda_call(shell):
    shell.write('assert os.environ["RANK"] == "0"  # raise\njoin()')
    finding = shell.call(*TORCHRUN.split()).finding("rank-failed", [1], status=1)
    assert shell.sites(finding) == [(1, shell.line("raise"))]


@pytest.mark.slow
def test_spawn_with_the_variable(shell):
    script = shell.write(SPAWN.format(fault="pass"))
    outcome = shell.call("python", script, MANYRANK_DEVICES="2").clean()
    assert sorted(outcome.out.splitlines()) == ["cuda:0 2.0", "cuda:1 2.0"]
    assert outcome.err == "manyrank: no findings in 2 NCCL calls on 2 ranks\n"


@pytest.mark.parametrize(
    ("fault", "kind", "ranks", "status", "site"),
    [
        ("if rank: return", "deadlock", [0, 1], 3, (0, "call")),
        pytest.param("1 / (1 - rank)", "rank-failed", [1], 1, (1, "fault"), marks=pytest.mark.slow),
    ],
)
def test_findings_with_the_variable(shell, fault, kind, ranks, status, site):
    outcome = shell.call("python", shell.write(SPAWN.format(fault=fault)), MANYRANK_DEVICES="2")
    assert shell.sites(outcome.finding(kind, ranks, status))[0] == (site[0], shell.line(site[1]))


@pytest.mark.slow
def test_two_worlds_one_after_the_other(shell):
    script = shell.write(
        """
        def work(rank, size):
            time.sleep(0.3 * rank)
            join(rank, size)
            dist.barrier()

        for size in (3, 2):
            torch.multiprocessing.start_processes(work, (size,), nprocs=size, start_method="fork")
            if os.path.exists("store"):
                os.remove("store")
        """
    )
    outcome = shell.call("manyrank", "exec", "--devices", 3, "--", "python", script).clean()
    assert outcome.report["checked_calls"] == 5


@pytest.mark.parametrize(("size", "total"), [("2GB", 2 * 10**9), ("2g", 2**31)])
def test_the_memory_variable(shell, size, total):
    code = "import torch; print(torch.cuda.mem_get_info()[1])"
    outcome = shell.call("python", "-c", code, MANYRANK_DEVICES="1", MANYRANK_MEMORY=size)
    assert outcome.clean().out == f"{total}\n"


@pytest.mark.parametrize("value", ["lots", "65"])
def test_a_bad_variable_is_refused(shell, value):
    outcome = shell.call("python", "-c", "import torch", MANYRANK_DEVICES=value)
    assert outcome.status == 2
    assert outcome.err.startswith("manyrank: ") and value in outcome.err


def test_a_failing_command(shell):
    outcome = shell.call("manyrank", "exec", "--devices", 1, "--", "sh", "-c", "exit 9")
    assert outcome.finding("rank-failed", [], status=1)["message"] == "sh exited with status 9"
