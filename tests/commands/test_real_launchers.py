"""mpirun, srun, horovodrun and torch's launchers, under `manyrank exec` and beside `--as`."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import slurm

from manyrank.cluster import hosts
from manyrank.cluster.variables import Launch

MPIRUN = "mpirun --allow-run-as-root -bind-to none -map-by slot -mca pml ob1 -mca btl self,vader"
TORCHRUN = "torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
SUM = "dist.all_reduce(x := ones(1))\nprint(x.device, x.item())\n"
SUMS = ["cuda:0 2.0", "cuda:1 2.0"]


def execute(shell, command, devices=2, **variables):
    return shell.call("manyrank", "exec", "--devices", devices, "--", *command.split(), **variables)


def lines(outcome):
    return sorted(outcome.clean().out.splitlines())


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    assert shutil.which("slurmctld") and os.getuid() == 0, "as root, ./dev test-all installs Slurm"
    with slurm.running(tmp_path_factory.mktemp("slurm")) as variables:
        yield variables


def test_mpirun_with_a_clusters_flags(shell):
    shell.write(
        "from mpi4py import MPI\nassert os.environ['FLAG'] == '1'\n"
        "join(MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size)\n" + SUM
    )
    outcome = execute(shell, f"{MPIRUN} -np 3 -H localhost:3 -x FLAG=1 python script.py", 3)
    assert lines(outcome) == [f"cuda:{rank} 3.0" for rank in range(3)]


@pytest.mark.slow
def test_a_rank_of_mpirun_that_fails_before_it_joins_is_named(shell):
    shell.write("assert os.environ['OMPI_COMM_WORLD_RANK'] == '0'  # raise\njoin(0, 2)")
    finding = execute(shell, f"{MPIRUN} -np 2 python script.py").finding(
        "rank-failed", [1], status=1
    )
    assert shell.sites(finding) == [(1, shell.line("raise"))]


@pytest.mark.slow
def test_srun(shell, cluster):
    shell.write("""
        if str(join(int(os.environ["SLURM_PROCID"]), 2)) not in sys.argv:
            dist.all_reduce(x := ones(1))
            print(x.device, x.item())
    """)
    assert lines(execute(shell, "srun -n 2 python script.py", **cluster)) == SUMS
    (shell.folder / "store").unlink(missing_ok=True)
    execute(shell, "srun -n 2 python script.py 1", **cluster).finding("deadlock", [0, 1])
    assert shell.call("srun", "--immediate=20", "true", **cluster).status == 0  # the node is free


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["", "--use_env"])
def test_the_old_launcher(shell, flag):
    shell.write(f"assert len(sys.argv) == {1 if flag else 2}\njoin()\n" + SUM)
    launcher = (
        f"python -m torch.distributed.launch --nproc_per_node 2 --master_port {slurm.free_port()}"
    )
    assert lines(execute(shell, f"{launcher} {flag} script.py")) == SUMS


@pytest.mark.parametrize("failures", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_torchrun_restarts_failed_ranks(shell, failures):
    shell.write(
        "attempt = int(os.environ['TORCHELASTIC_RESTART_COUNT'])\n"
        f"assert join() == 0 or attempt >= {failures}  # raise\n" + SUM
    )
    outcome = execute(shell, f"{TORCHRUN} --max-restarts 1 script.py")
    assert f"rank 1 failed (script.py:{shell.line('raise')}: AssertionError" in outcome.err
    if failures == 1:
        assert lines(outcome) == SUMS
    else:
        assert shell.sites(outcome.finding("rank-failed", [1], status=1)) == [
            (1, shell.line("raise"))
        ]


def test_visible_devices_are_selected_and_renumbered(shell):
    shell.write("""
        def devices(text):
            if (child := os.fork()) == 0:
                os.environ["CUDA_VISIBLE_DEVICES"] = text
                count = torch.cuda.device_count()
                assert torch.cuda.is_available() == (count > 0)
                os.environ["CUDA_VISIBLE_DEVICES"] = "too late"
                properties = map(torch.cuda.get_device_properties, range(count))
                print([one.pci_bus_id for one in properties], flush=True)
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0

        for text in (os.environ["CUDA_VISIBLE_DEVICES"], "", "2, 0,9,1", "1,-1,0", "1,1", "GPU-"):
            devices(text)
        devices("GPU-00000000-0000-0000-0000-000000000003")
    """)
    outcome = execute(shell, "python script.py", 4, CUDA_VISIBLE_DEVICES="3,1").unchecked()
    assert list(map(json.loads, outcome.out.splitlines())) == [[3, 1], [], [2, 0], [1], [], [], [2]]


def test_each_rank_may_see_only_its_own_device(shell):
    body = """
        os.environ["CUDA_VISIBLE_DEVICES"] = {}
        torch.cuda.set_device(0)
        dist.init_process_group("nccl")
        kept = torch.empty(3 << 20, dtype=torch.uint8, device="cuda")
        dist.all_reduce(x := ones(1))
        print(x.device, x.item(), torch.cuda.device_count())
    """
    outcome = shell.run(2, body.format('os.environ["LOCAL_RANK"]'), "--memory", "4MiB")
    assert lines(outcome) == ["cuda:0 2.0 1"] * 2
    finding = shell.run(2, body.format('"1"')).finding("duplicate-device", [0, 1])
    assert "on device 1 of node 0" in finding["message"]


# They differ from launch to launch, or name things that are not here.
VARYING = "PORT RUN_ID NAMESPACE JOBID JOB_ID CLUSTER_NAME PARTITION JOB_NAME ERROR_FILE"
# srun sets these only if it is asked for GPUs.
ON_REQUEST = {"SLURM_GPUS_ON_NODE", "SLURM_STEP_GPUS"}
DUMP = """import json, os
with open(f"{os.getpid()}.env", "w") as file:
    json.dump(dict(os.environ), file)
"""


@pytest.mark.parametrize(
    ("launcher", "rank", "families"),
    [
        ("mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_ PMIX_"),
        pytest.param(
            "torchrun",
            "RANK",
            "RANK ROLE_ LOCAL_ GROUP_ WORLD_ MASTER_ TORCHELASTIC_ TORCH_NCCL_",
            marks=pytest.mark.slow,
        ),
        pytest.param("srun", "SLURM_PROCID", "SLURM", marks=pytest.mark.slow),
    ],
)
def test_the_variables_are_the_real_launchers(shell, request, launcher, rank, families):
    def variables_under(*words, **extra):
        assert shell.call(*words, "dump.py", **extra).status == 0
        found = [json.loads(file.read_text()) for file in shell.folder.glob("*.env")]
        for file in shell.folder.glob("*.env"):
            file.unlink()
        return sorted(found, key=lambda one: one[rank])

    (shell.folder / "dump.py").write_text(DUMP)
    name, extra = os.uname().nodename, {}
    if launcher == "srun":
        real, extra = ["srun", "-n", 2, sys.executable], request.getfixturevalue("cluster")
    elif launcher == "mpirun":
        real = [
            "mpirun",
            "--allow-run-as-root",
            "--bind-to",
            "none",
            "-H",
            "localhost:2",
            sys.executable,
        ]
    else:
        real = TORCHRUN.split()
    theirs = variables_under(*real, **extra)
    ours = variables_under("manyrank", "run", "-H", f"{name}:2", "-n", 2, "--as", launcher)
    assert len(theirs) == len(ours) == 2
    for played, expected in zip(ours, theirs, strict=True):
        names = {key for key in played if key.startswith(tuple(families.split()))} - ON_REQUEST
        assert len(names) >= 9 and names <= expected.keys()
        fixed = [key for key in names if not key.endswith(tuple(VARYING.split()))]
        assert {key: played[key] for key in fixed} == {key: expected[key] for key in fixed}
        assert ("RANK" in played, "MASTER_ADDR" in played) == (
            "RANK" in expected,
            "MASTER_ADDR" in expected,
        )
        # All that the real one says of ranks and sizes.
        ends = ("RANK", "SIZE", "NTASKS", "NODES", "PROCID", "LOCALID", "NODEID", "NODELIST")
        assert {
            key for key in expected.keys() - shell.environment.keys() if key.endswith(ends)
        } <= names


@pytest.mark.slow
def test_horovodruns_variables_are_those_that_its_code_makes(horovod):
    """conda-forge's build has only the MPI controller, under which mpirun sets the variables."""
    program = """if True:
        import json
        from horovod.runner import gloo_run
        from horovod.runner.common.util import hosts
        slots = hosts.get_host_assignments(hosts.parse_hosts("a:1,b:3,c:2"), 6)
        print(json.dumps([gloo_run.create_slot_env_vars(slot) for slot in slots]))
    """
    expected = json.loads(subprocess.check_output([horovod / "python", "-c", program]))
    launch = Launch("horovodrun", hosts.place(hosts.read_list("a:1,b:3,c:2"), None, None), 0)
    modes = dict.fromkeys(("HOROVOD_CONTROLLER", "HOROVOD_CPU_OPERATIONS"), "gloo")
    assert [launch.variables(rank) for rank in range(6)] == [one | modes for one in expected]
