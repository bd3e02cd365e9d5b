"""A submitted job's variables and placing, beside those of the real Slurm and Open MPI."""

import os
import random
import re
import shutil
import subprocess

import pytest
import slurm

pytestmark = pytest.mark.slow

NODES = ["node1", "node2", "node3"]
SEEDS = range(24)
# They differ from job to job, or are the site's. An address is the node's own only here.
VARYING = re.compile(r".*(JOBID|JOB_ID|CLUSTER_NAME|PARTITION|IPADDR|COMM_HOST|CONF)")
# All that tells of sizes and places.
TELLING = re.compile(
    r"SLURM_(?!.*(PACK_GROUP|TRES)).*(TASKS|NODES|NODELIST|GPUS|CPUS|PROCID|LOCALID|NODEID).*"
)


def drawn_job(seed):
    """Slurm packs tasks where there are spare CPUs and GPUs, so totals here fill their nodes."""
    draw = random.Random(seed)
    nodes, gpus = draw.randint(1, 3), draw.choice([1, 2, 4])
    each = draw.choice([1, gpus])
    tasks = draw.choice(
        [
            f"-N {nodes} --ntasks-per-node={each}",
            f"--ntasks={nodes * each} --tasks-per-node {each} -c2",
            f"--nodes={nodes} -n{nodes * each} --cpus-per-task={slurm.CPUS // each}",
            f"-N{nodes}",
        ]
    )
    forms = [
        f"--gres=gpu:{gpus}",
        f"--gpus-per-node={gpus}",
        f"-G {nodes * gpus} --gpus-per-n={gpus}",
    ]
    if "task" in tasks:
        forms.append(f"--gpus-per-task={gpus // each}")
    else:
        forms.append(f"--gres=gpu:{gpus} --ntasks-per-gpu=1")
    devices = draw.choice(forms)
    extra = draw.choice(["-J 'a name'", "--mem-per-cpu=0 # -N 9", "--array=3", "--export=ALL,A=b"])
    steps = ["", draw.choice(["-N1 -n1", f"--nodes=1 --ntasks=1 -w node{nodes}", "-m cyclic"])]
    steps.append(f"-n {draw.randint(1, nodes * (each if 'task' in tasks else 1))}")
    steps.append(f"-N{nodes} -n{nodes} --ntasks-per-node=1")
    if "per-gpu" in devices:  # then Slurm refuses a step with fewer tasks than GPUs
        del steps[1:]
    elif "gres" in devices:
        steps.append(draw.choice(["--gpus-per-task=1", "--gpu-bind=single:1", "--gres=gpu:1"]))
    lines = ["#!/bin/bash", f"#SBATCH {tasks}", "", "# --nodes=9", f"#SBATCH {devices} {extra}"]
    lines += ["env -0 > $1/script", "#SBATCH --nodes=9"]
    lines += [
        f"srun {step} bash -c 'env -0 > $0.$SLURM_PROCID' $1/{n}" for n, step in enumerate(steps)
    ]
    return "\n".join(lines) + "\n"


def dumps_in(folder):
    def variables(file):
        pairs = (entry.partition("=")[::2] for entry in file.read_text().split("\0"))
        return {
            key: value
            for key, value in pairs
            if key.startswith(("SLURM", "CUDA_VIS")) or key == "A"
        }

    return {file.name: variables(file) for file in folder.iterdir()}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    assert shutil.which("slurmctld") and os.getuid() == 0, "as root, ./dev test-all installs Slurm"
    with slurm.running(tmp_path_factory.mktemp("slurm"), NODES) as variables:
        yield variables


@pytest.mark.parametrize("seed", SEEDS)
def test_a_drawn_job_is_what_slurm_makes_of_it(shell, cluster, seed):
    (shell.folder / "job").write_text(text := drawn_job(seed))
    for name in ("theirs", "ours"):
        (shell.folder / name).mkdir()
    real = shell.call("timeout", 60, "sbatch", "--wait", "job", "theirs", **cluster)
    assert real.status == 0, (text, real.err)
    shell.call("manyrank", "submit", "--silence", "nothing-checked", "job", "ours").clean()
    theirs, ours = (dumps_in(shell.folder / name) for name in ("theirs", "ours"))
    assert ours.keys() == theirs.keys(), text
    for name, expected in theirs.items():
        keys = [
            key
            for key in {*ours[name], *filter(TELLING.fullmatch, expected)}
            if not VARYING.fullmatch(key)
        ]
        differing = {
            key: (ours[name].get(key), expected.get(key))
            for key in keys
            if ours[name].get(key) != expected.get(key)
        }
        assert len(keys) > 20 and not differing, (text, name, differing)


@pytest.mark.parametrize(
    "options",
    [
        "-N2 -n5 --ntasks-per-node=2 --gres=gpu:2",
        "-N2 --gpus=3 --gpus-per-node=2",
        "-N2 --gpus=6 --gres=gpu:2",
        "-N2 --ntasks-per-node=2 --gpus-per-task=1 --gpus-per-node=4",
        "-n3 --gpus=4 --gpus-per-task=1",
        "-N3 --gpus=2",
        "--gres=gpu:1 --ntask-per-node=2",
        "--gres=gpu:1 --nodes=$N",
        "--gres=gpu:1 stray",
    ],
)
def test_what_slurm_refuses_is_refused(shell, cluster, options):
    (shell.folder / "job").write_text(f"#!/bin/bash\n#SBATCH {options}\ntrue\n")
    assert shell.call("sbatch", "--test-only", "job", **cluster).status != 0
    outcome = shell.call("manyrank", "submit", "job")
    assert outcome.status == 2 and "job, line 2: " in outcome.err


def drawn_mapping(draw):
    slots = [draw.randint(1, 4) for _ in NODES[: draw.randint(1, 3)]]
    hosts = "-H " + ",".join(f"{name}:{count}" for name, count in zip(NODES, slots, strict=False))
    ranks = draw.choice(["", f"-np {draw.randint(1, sum(slots) + 1)}"])
    each = draw.randint(1, min(slots) + 1)
    policies = [
        "",
        "--map-by slot",
        "--map-by node",
        f"-N {each}",
        f"--map-by ppr:{each}:node",
        "--pernode",
    ]
    return f"{hosts} {ranks} {draw.choice(policies)} {draw.choice(['', '', '--oversubscribe'])}"


def open_mpis_map(options):
    """It only plans, and contacts no host. Each rank's node and local rank; none if it refuses."""
    command = "mpirun --allow-run-as-root --bind-to none --display map --do-not-launch"
    agent = ["--prtemca", "plm_ssh_agent", "false", "--prtemca", "prte_do_not_resolve", "1"]
    result = subprocess.run(
        [*command.split(), *agent, *options.split(), "true"], capture_output=True, text=True
    )
    places = {}
    for node, text in re.findall(
        r"Data for node: (\w+)(.*?)(?=Data for node|\Z)", result.stdout, re.S
    ):
        ranks = sorted(map(int, re.findall(r"Process rank: (\d+)", text)))
        places |= {rank: f"{node} {local} {len(ranks)}" for local, rank in enumerate(ranks)}
    return [f"{rank} {place}" for rank, place in sorted(places.items())]


def test_drawn_ranks_are_where_open_mpi_puts_them(shell):
    draw = random.Random(0)
    drawn = [drawn_mapping(draw) for _ in range(60)]
    show = (
        "$OMPI_COMM_WORLD_RANK $(uname -n) $OMPI_COMM_WORLD_LOCAL_RANK $OMPI_COMM_WORLD_LOCAL_SIZE"
    )
    lines = [f"mpirun {options} sh -c 'echo {show}' > {n}" for n, options in enumerate(drawn)]
    (shell.folder / "job").write_text("\n".join(lines))
    shell.call("manyrank", "submit", "--nodes", 3, "--devices", 4, "job")
    expected = {options: open_mpis_map(options) for options in drawn}
    found = {
        options: sorted(
            (shell.folder / str(n)).read_text().splitlines(), key=lambda line: int(line.split()[0])
        )
        for n, options in enumerate(drawn)
    }
    assert found == expected
    assert 5 < sum(not places for places in expected.values()) < 30
