"""The stand-in for mpi4py, and which processes get it."""

import sys
from pathlib import Path

import pytest

CALLS = Path(__file__).with_name("programs") / "mpi_calls.py"
START = "from mpi4py import MPI\nimport numpy as np\nworld = MPI.COMM_WORLD\nrank = world.rank\n"


def test_the_usual_calls(shell):
    outcome = shell.call("manyrank", "run", "-n", 3, "--as", "mpirun", CALLS)
    assert outcome.clean().out.count("checked") == 3


@pytest.mark.slow
def test_real_mpi_passes_the_same_program_under_exec(shell):
    mpirun = "mpirun --allow-run-as-root -np 3 -mca pml ob1 -mca btl self,vader".split()
    command = [*mpirun, sys.executable, "-m", "mpi4py", CALLS]
    outcome = shell.call("manyrank", "exec", "--devices", 3, "--", *command)
    assert outcome.unchecked().out.count("checked") == 3


@pytest.mark.slow
def test_separate_processes_on_simulated_nodes_get_it_without_importing_torch(shell):
    (shell.folder / "where.py").write_text(
        "from mpi4py import MPI\n"
        "names = MPI.COMM_WORLD.allgather(MPI.Get_processor_name())\n"
        "names = [names.index(name) for name in names]\n"
        "node = MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED)\n"
        "import horovod.torch as hvd\n"
        "hvd.init(MPI.COMM_WORLD)\n"
        "print(hvd.rank(), *names, node.rank, hvd.local_rank(), hvd.local_size(), hvd.cross_rank())"
    )
    (shell.folder / "job.sh").write_text(
        "#!/bin/sh\n#SBATCH --nodes=2 --gpus-per-node=2\n"
        "srun -n 3 --distribution=cyclic python -m mpi4py where.py\n"
    )
    outcome = shell.call("manyrank", "submit", "job.sh")
    assert sorted(outcome.clean().out.splitlines()) == [
        "0 0 1 0 0 0 2 0",
        "1 0 1 0 0 0 1 1",
        "2 0 1 0 1 1 2 0",
    ]


@pytest.mark.parametrize(
    ("call", "kind", "ranks", "words"),
    [
        ("world.scatter([1, 2, 3])", "rank-failed", [0], "expects 2 items"),
        ("world.allreduce(1, [MPI.SUM, MPI.MAX][rank])", "collective-mismatch", [0, 1], "(MAX)"),
        ("world.Bcast(np.zeros(rank + 1))", "collective-mismatch", [0, 1], "16 bytes"),
        (
            "world.Recv(np.zeros(1), 0) if rank else world.Send(np.zeros(2), 1)",
            "rank-failed",
            [1],
            "2 x float64 arrives in a buffer of 1 x float64",
        ),
        (
            "world.irecv().wait() if rank else world.send(bytes(2**15), 1)",
            "rank-failed",
            [1],
            "has room for 32768",
        ),
        pytest.param(
            "world.recv(source=1 - rank, tag=4)",
            "deadlock",
            [0, 1],
            "MPI recv(source=1, tag=4)",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_mistakes_are_named(shell, call, kind, ranks, words):
    outcome = shell.run(2, f"{START}{call}  # call", "--as", "mpirun")
    finding = outcome.finding(kind, ranks, status=1 if kind == "rank-failed" else 3)
    assert words in finding["message"]
    assert shell.sites(finding) == [(rank, shell.line("call")) for rank in ranks]


def test_a_write_to_a_buffer_that_is_being_sent(shell):
    program = """
data = np.zeros(2)
if rank == 0:
    request = world.Isend(data, 1)  # send
    data += 1
    request.Wait()  # wait
"""
    finding = shell.run(2, START + program, "--as", "mpirun").finding("stream-race", [0])
    assert shell.sites(finding) == [(0, shell.line("send")), (0, shell.line("wait"))]


@pytest.mark.slow
def test_polling_for_a_message_that_never_comes_is_a_stall(shell):
    program = "while rank == 0 and not world.iprobe():\n    pass\nworld.Barrier()"
    outcome = shell.run(2, START + program, "--as", "mpirun", "--timeout", 1)
    outcome.finding("stall", [0, 1])


def test_what_it_lacks_fails_by_name(shell):
    program = """
import mpi4py, horovod.torch as hvd
for statement in [
    "MPI.Op.Create", "MPI.Comm.Get_parent", "MPI.Request.Testany", "mpi4py.get_config",
    "import mpi4py.futures", "from mpi4py import util", "hvd.init(world.Split(0, -rank))",
]:
    try:
        exec(statement)
    except (NotImplementedError, ImportError) as error:
        if rank == 0:
            print(str(error).partition(" has no ")[2].partition(". ")[0])
"""
    assert shell.run(2, START + program, "--as", "mpirun").clean().out.splitlines() == [
        *("Create", "Get_parent", "Testany", "mpi4py.get_config", "mpi4py.futures", "mpi4py.util"),
        "hvd.init() with the ranks in another order than the launcher's",
    ]


def test_a_gather_that_open_mpi_would_scramble_fails(shell):
    outcome = shell.run(4, f"{START}world.Gather(np.ones(1), np.zeros(8))", "--as", "mpirun")
    assert "in a buffer of 2 x" in outcome.finding("rank-failed", [0], status=1)["message"]


def test_abort_ends_the_job(shell):
    outcome = shell.run(2, f"{START}world.Abort(7) if rank else world.barrier()", "--as", "srun")
    assert "exited with status 7" in outcome.finding("rank-failed", [1], status=1)["message"]
