"""Launches that would hang or fail on a cluster, each beside one that is right."""

import pytest
from slurm import free_port

TASK = """
    names = {"RANK": "PROCID", "WORLD_SIZE": "NTASKS", "LOCAL_RANK": "LOCALID"}
    for name, slurms in names.items():
        os.environ.setdefault(name, os.environ[f"SLURM_{slurms}"])
    join()  # join
    dist.all_reduce(ones(1))
"""
SPAWNING = """
    if __name__ == "__main__":
        torch.multiprocessing.spawn(time.sleep, nprocs=2)
"""
TWO_NODES, TWO_GPUS = "-N2 --ntasks-per-node=1 --gres=gpu:1", "-n2 --gres=gpu:2"
C10D = "torchrun --rdzv-backend c10d"


def submit(shell, size, command, *options):
    shell.write(TASK)
    shell.write(SPAWNING, "spawning.py")
    (shell.folder / "job").write_text(
        f"#!/bin/bash\n#SBATCH {size}\n"
        f"export MASTER_ADDR=$(hostname) MASTER_PORT=2${{SLURM_JOB_ID: -4}}\n{command}\n"
    )
    return shell.call("manyrank", "submit", *options, "job")


MISTAKES = {
    "localhost": (TWO_NODES, "MASTER_ADDR=localhost srun python script.py", "meet at localhost"),
    "torchrun's default address": (
        TWO_NODES,
        "srun bash -c 'torchrun --nnodes 2 --node-rank $SLURM_NODEID --master-port $MASTER_PORT"
        " script.py'",
        "meet at 127.0.0.1",
    ),
    "a rendezvous at localhost": (
        TWO_NODES,
        f"srun {C10D} --nnodes 2 --rdzv-endpoint localhost:$MASTER_PORT script.py",
        "meet at localhost",
    ),
    "each node's own name": (
        TWO_NODES,
        "srun bash -c 'MASTER_ADDR=$(hostname) python script.py'",
        "on different nodes",
    ),
    "another cluster's name": (
        TWO_NODES,
        "MASTER_ADDR=gpu7.invalid srun python script.py",
        "gpu7.invalid, which is no node",
    ),
    "the script's rank": (
        TWO_NODES,
        "RANK=$SLURM_PROCID srun python script.py",
        "takes itself for rank 0",
    ),
    "more tasks than GPUs": (
        "-n2 --gres=gpu:1",
        "srun python script.py",
        "srun at job:4 starts 2 tasks on a node with 1 GPU",
    ),
    "more nodes than the job": (
        TWO_NODES,
        f"srun {C10D} --nnodes 3 --rdzv-endpoint node1:$MASTER_PORT script.py",
        "waits for 3 nodes, but the job has 2",
    ),
    "no srun": (
        TWO_NODES,
        f"{C10D} --nnodes 2 --rdzv-endpoint node1:$MASTER_PORT script.py | tee log",
        "torchrun waits for 2 nodes, but only 1 has come",
    ),
    "too large a world": (
        TWO_NODES,
        "WORLD_SIZE=4 srun python script.py",
        "waits for 4 ranks, but only 2 have come",
    ),
    "torchrun in each task": (
        TWO_GPUS,
        "srun torchrun --standalone --nproc-per-node 2 script.py",
        "each task of srun at job:4 runs torchrun, which starts 2 ranks again",
    ),
    "mp.spawn in each task": (TWO_GPUS, "srun python spawning.py", "runs mp.spawn"),
    "mpirun in each task": (TWO_GPUS, "srun mpirun sleep 600", "runs mpirun"),
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name != "mpirun in each task"))
        for name in MISTAKES
    ],
)
def test_a_mistake_is_named(shell, name):
    size, command, cause = MISTAKES[name]
    assert cause in submit(shell, size, command).finding("invalid-launch", [])["message"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "command"),
    [
        (TWO_GPUS, "MASTER_ADDR=localhost srun python script.py"),
        (TWO_NODES, "srun -n 6 true; srun bash -c 'sleep $((SLURM_NODEID * 9)); python script.py'"),
        (
            TWO_GPUS,
            "srun bash -c '[ $SLURM_PROCID = 1 ] ||"
            " torchrun --standalone --nproc-per-node 2 script.py'",
        ),
    ],
)
def test_what_only_looks_like_one(shell, size, command):
    assert submit(shell, size, command).clean().report["checked_calls"] == 2


@pytest.mark.slow
def test_a_run_of_its_own_on_each_node_is_a_warning(shell):
    command = "srun torchrun --standalone --nproc-per-node 2 --no-python true"
    outcome = submit(shell, "-N2 --gres=gpu:2", command, "--silence", "nothing-checked")
    finding = outcome.report["findings"][0]
    assert (outcome.status, finding["kind"], finding["severity"]) == (
        0,
        "invalid-launch",
        "warning",
    )


@pytest.mark.parametrize("port", ["", "MASTER_PORT=sys.argv[1]"])
@pytest.mark.parametrize("address", ["localhost", "127.0.0.1"])
def test_localhost_on_the_nodes_of_manyrank_run(shell, address, port):
    script = shell.write(
        f"os.environ.update(MASTER_ADDR={address!r}, {port})\njoin()  # join\ndist.barrier()"
    )
    outcome = shell.call("manyrank", "run", "-n", 2, "--nodes", 2, script, free_port())
    finding = outcome.finding("invalid-launch", [])
    assert f"meet at {address}" in finding["message"] and finding["sites"][0]["line"] > 0
