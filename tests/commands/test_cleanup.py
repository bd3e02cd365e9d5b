"""However a job ends, nothing stays. The `shell` fixture checks processes and shared memory."""

import os
import signal
from pathlib import Path

import psutil
import pytest

# Rank 0 is held by the engine, and rank 1 sleeps. Each has a semaphore and a detached child.
BUSY = """
    import multiprocessing, subprocess
    semaphore = multiprocessing.get_context("spawn").Lock()
    rank = join()
    subprocess.Popen(["sleep", "1000"], start_new_session=True)
    print(rank, os.getpid(), os.environ["MANYRANK_JOB"].split(":")[0], flush=True)
    dist.barrier() if rank == 0 else time.sleep(1000)
    """
BLOWS = ["ctrl-c", "kill rank", "kill launcher", "kill host"]
LAUNCHERS = {
    "run": "manyrank run -n 2",
    "exec": "manyrank exec --devices 2 -- torchrun --nproc-per-node 2 --rdzv-backend c10d"
    " --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1",
}


@pytest.mark.parametrize(
    ("launcher", "blow"),
    [
        *(("run", blow) for blow in BLOWS),
        ("exec", BLOWS[0]),
        *(pytest.param("exec", blow, marks=pytest.mark.slow) for blow in BLOWS[1:]),
    ],
)
def test_nothing_is_left(shell, launcher, blow):
    process = shell.start(*LAUNCHERS[launcher].split(), shell.write(BUSY))
    _, (_, sleeper, socket) = sorted(process.stdout.readline().split() for _ in range(2))
    assert socket in Path("/proc/net/unix").read_text()

    if blow == "ctrl-c":
        os.killpg(process.pid, signal.SIGINT)
    else:
        host = psutil.Process(process.pid).children()[0].pid
        victim = {"kill rank": int(sleeper), "kill launcher": process.pid, "kill host": host}[blow]
        os.kill(victim, signal.SIGKILL)
    outcome = shell.finish(process)

    assert not shell.survivors()
    assert socket not in Path("/proc/net/unix").read_text()
    if blow == "ctrl-c":
        assert outcome.status == 130
        assert outcome.report["interrupted"]
    elif blow == "kill rank":
        outcome.finding("rank-failed", [1], status=1)
    else:
        assert outcome.status != 0


@pytest.mark.parametrize("runs", [10, pytest.param(200, marks=pytest.mark.slow)])
def test_ranks_killed_at_random_moments_are_named(shell, runs):
    outcome = shell.call("python", Path(__file__).with_name("programs") / "random_kills.py", runs)
    assert (outcome.status, outcome.out) == (0, f"named {runs}\n"), outcome.err


def test_a_low_limit_on_open_files_works_or_is_refused(shell):
    script = shell.write("join()\ndist.all_reduce(x := ones(1))\nassert x.item() == 16")

    def run_under(limits):
        return shell.call("sh", "-c", f"{limits}; exec manyrank run -n 16 {script}")

    run_under("ulimit -Sn 32; ulimit -Hn 128").clean()
    refused = run_under("ulimit -n 64")
    assert refused.status == 2
    assert "ulimit -Hn 128" in refused.err


@pytest.mark.fresh
def test_device_memory_takes_no_room_in_dev_shm(shell):
    body = """
        import shutil
        before = shutil.disk_usage("/dev/shm").used
        join()
        dist.all_reduce(x := ones(32 << 20))
        assert x[-1].item() == 2 and shutil.disk_usage("/dev/shm").used - before < 64 << 20
    """
    shell.run(2, body).clean()
