"""Batch scripts and manifests under `manyrank submit`, and the cluster's commands inside them."""

import signal
import textwrap

import pytest

HEAD = "#!/bin/bash\n#SBATCH --nodes=2 --ntasks-per-node=2 --gres=gpu:2\n"
WHERE = """
    import socket
    if "RANK" not in os.environ:
        names = ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK")
        if names[0] not in os.environ:
            names = ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID")
        os.environ.update(zip(("RANK", "WORLD_SIZE", "LOCAL_RANK"), map(os.getenv, names)))
    rank = join()
    dist.all_reduce(x := ones(1))
    print("rank", rank, socket.gethostname(), x.device, x.item())
"""


def submit(shell, body, *options, head=HEAD, name="job"):
    (shell.folder / name).write_text(head + textwrap.dedent(body).lstrip("\n"))
    return shell.call("manyrank", "submit", *options, name)


def ranks(outcome):
    return sorted(line for line in outcome.clean().out.splitlines() if line.startswith("rank "))


def places(names, each):
    total = len(names) * each
    return [f"rank {n} {names[n // each]} cuda:{n % each} {total}.0" for n in range(total)]


def test_srun_starts_ranks_that_meet_at_the_first_node(shell):
    shell.write(WHERE)
    outcome = submit(
        shell,
        """
        export MASTER_ADDR=$(scontrol show hostnames | head -n 1) MASTER_PORT=2${SLURM_JOB_ID: -4}
        export GLOO_SOCKET_IFNAME=ib0
        srun --cpu-bind=cores python script.py
        """,
        "--devices",
        1,
    )
    assert ranks(outcome) == places(["node1", "node2"], 1)
    assert outcome.err.count("--cpu-bind") == 1 and "GLOO_SOCKET_IFNAME=ib0" in outcome.err


def test_any_program_sees_its_node(shell):
    outcome = submit(
        shell,
        """
        set -eu
        source /etc/profile.d/modules.sh
        sh -ec '. /usr/share/lmod/lmod/init/sh'
        module load cuda; nvidia-smi topo -m > /dev/null
        export PATH=/usr/bin:/bin PYTHONPATH=/nowhere LD_PRELOAD=
        show() { echo $(uname -n; hostname -I; getent hosts node2-ib; nvidia-smi -L | wc -l); }
        export -f show
        srun -l -n2 bash -c show | sort
        ssh -o BatchMode=yes node2 hostname
        ssh elsewhere.invalid true || echo $?
        echo typed | srun -n2 cat
        srun -N1 -n1 -w node2 -o 'out-%N-%3t' echo kept; cat out-node2-000
        """,
    ).unchecked()
    assert outcome.out.splitlines() == [
        "0: node1 127.77.0.1 127.77.0.2 node2 2",
        "1: node2 127.77.0.2 127.77.0.2 node2 2",
        *"node2 255 typed typed kept".split(),
    ]


@pytest.mark.slow
def test_the_idioms_of_computing_centres(shell):
    (shell.folder / "random.py").write_text("raise SystemExit('a file of the user has been run')")
    outcome = submit(
        shell,
        """
        set -e; source /etc/profile; command -v manyrank > /dev/null
        nslookup node1i | grep -oP '(?<=Address: ).*'
        /usr/sbin/ip a show dev bond0 | grep 'inet ' | cut -d ' ' -f 6 | cut -d / -f 1
        scontrol show JobId=$SLURM_JOB_ID | grep BatchHost | cut -d = -f 2
        squeue -j $SLURM_JOB_ID -h -o '%D %N'
        srun -N2 --ntasks-per-node=1 cat /etc/hostname | sort
        export MINE=1; ssh node2 'echo ${MINE-none} ${SLURM_JOB_ID-none}'
        echo old > $SLURM_TMPDIR/log; scp -q $SLURM_TMPDIR/log node2:$PWD/log
        srun -n1 -i $SLURM_TMPDIR/log --open-mode=append -o log tr o O
        echo 'cat log' | singularity shell --nv x.sif
        shifter --volume $SLURM_TMPDIR:/work bash -c 'cd /work && ls'
        hostname -V || true
        """,
    ).unchecked()
    assert outcome.out.split() == (
        "127.77.0.1 127.77.0.1 node1 2 node[1-2] node1 node2 none none old Old log".split()
    )


@pytest.mark.slow
def test_python_without_torch_resolves_the_nodes(shell):
    (shell.folder / "names.py").write_text(
        "import socket\nown = socket.gethostname()\naddress = socket.gethostbyname(own)\n"
        "print(address, socket.getfqdn(), socket.getnameinfo((address, 0), 0)[0])"
    )
    outcome = submit(shell, "srun -n2 python names.py | sort").unchecked()
    assert outcome.out == "127.77.0.1 node1 node1\n127.77.0.2 node2 node2\n"


@pytest.mark.slow
def test_steps_side_by_side_get_gpus_of_their_own(shell):
    step = "srun --exact -N1 -n1 --gpus=1 sh -c 'echo $SLURMD_NODENAME $CUDA_VISIBLE_DEVICES; "
    step += "touch $SLURM_STEP_ID.up; until [ $(ls *.up | wc -l) = 4 ]; do sleep 0.1; done'"
    outcome = submit(shell, f"for n in 1 2 3 4; do {step} & done; wait").unchecked()
    assert sorted(outcome.out.splitlines()) == ["node1 0", "node1 1", "node2 0", "node2 1"]


def test_a_step_that_fails_is_reported_though_the_script_goes_on(shell):
    outcome = submit(shell, "srun bash -c 'exit $((SLURM_NODEID * 7))'\necho status $?")
    finding = outcome.finding("rank-failed", [], status=1)
    assert "srun at job:3 failed: tasks 2-3 on node2 exited with status 7" in finding["message"]
    assert finding["sites"][0]["line"] == 3 and outcome.out == "status 7\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("srun -N3 true", "asks for 3 nodes, but the job has 2"),
        ("srun --gpus-per-task=2 true", "asks for 4 GPUs on node1"),
        ("srun -w gpu9 true", "gpu9 is no node"),
        ("srun --lable true", "the nearest is --label"),
        ("srun no-such-program", "exited with status 127"),
        ("ssh node2 python -c '1/0'", "task 0 on node2 exited with status 1"),
        ("torchrun --standalone --no-python false", "torchrun failed"),
        ("mpirun -np 5 true", "not enough slots for 5 ranks"),
        ("mpirun -H a,b,c true", "names 3 hosts"),
        ("srun sh -c '[ $SLURM_PROCID != 1 ] && sleep 600'", "then ended tasks 0, 2-3"),
    ],
)
def test_a_step_that_cannot_run(shell, command, cause):
    assert cause in submit(shell, f"{command}\ntrue").finding("rank-failed", [], 1)["message"]


@pytest.mark.slow
def test_the_scripts_own_status_and_a_step_that_it_ends(shell):
    body = (
        "srun sh -c 'touch up; sleep 600' &\nuntil [ -e up ]; do sleep 0.1; done\nkill $!\nexit 4"
    )
    outcome = submit(shell, body)
    assert outcome.finding("rank-failed", [], 1)["message"] == "job exited with status 4"
    assert len(outcome.report["findings"]) == 1 and "still running" not in outcome.err


@pytest.mark.slow
def test_ctrl_c_leaves_nothing(shell):
    (shell.folder / "job").write_text(HEAD + "srun sh -c 'echo up; sleep 600'")
    process = shell.start("manyrank", "submit", "job", TMPDIR=str(shell.folder))
    process.stdout.readline()
    process.send_signal(signal.SIGINT)
    assert shell.finish(process).status == 130
    assert not list(shell.folder.glob("manyrank-*"))


@pytest.mark.slow
def test_a_finding_ends_its_step_and_the_next_runs(shell):
    shell.write("""
        os.environ["LOCAL_RANK"] = "0"
        os.environ.update(RANK=os.environ["SLURM_PROCID"], WORLD_SIZE="2")
        dist.all_reduce(x := ones(1 + join() * int(sys.argv[1])))  # sum
        print(x.item())
    """)
    body = "export MASTER_ADDR=node1 MASTER_PORT=2${SLURM_JOB_ID: -4}\n"
    outcome = submit(
        shell, body + "srun python script.py 1\nsrun python script.py 0", "--devices", 1
    )
    finding = outcome.finding("collective-mismatch", [0, 1])
    assert shell.sites(finding) == [(0, shell.line("sum")), (1, shell.line("sum"))]
    assert outcome.out == "2.0\n2.0\n" and "srun at job:4 failed" in outcome.err


MEET = "first=$(srun -N1 -n1 hostname --ip-address) port=2${SLURM_JOB_ID: -4}\n"
LAUNCHERS = {
    "torchrun": "srun torchrun --nnodes 2 --nproc-per-node gpu --rdzv-backend c10d"
    " --rdzv-endpoint $first:$port script.py",
    "static": 'srun bash -c "torchrun --nnodes 2 --nproc-per-node 2 --master-addr node1'
    ' --master-port $port --node-rank \\$SLURM_NODEID script.py"',
    "accelerate": 'srun bash -c "accelerate launch --multi_gpu --num_machines 2 --num_processes 4'
    " --main_process_ip $first --main_process_port $port"
    ' --machine_rank \\$SLURM_PROCID script.py"',
    "deepspeed": 'srun bash -c "deepspeed --hostfile hosts --no_ssh --master_addr node1'
    ' --master_port $port --node_rank \\$SLURM_NODEID script.py"',
    "pdsh": "deepspeed --hostfile hosts --master_port $port script.py",
}


@pytest.mark.slow
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_real_launcher_runs_on_each_node(shell, launcher):
    shell.write(WHERE)
    (shell.folder / "hosts").write_text("node1 slots=2\nnode2 slots=2\n")
    head = "#!/bin/bash\n#SBATCH -N2 --ntasks-per-node=1 --gpus-per-node=2\n"
    outcome = submit(shell, MEET + LAUNCHERS[launcher], head=head).clean()
    found = sorted(
        line[line.index("rank ") :] for line in outcome.out.splitlines() if " cuda:" in line
    )
    assert found == places(["node1", "node2"], 2)


@pytest.mark.slow
def test_grid_engine_with_a_container(shell):
    shell.write(WHERE)
    outcome = submit(
        shell,
        """
        source /etc/profile.d/modules.sh
        mpirun -hostfile $SGE_JOB_HOSTLIST -np $NHOSTS -map-by ppr:1:node \\
          -x MASTER_ADDR=$HOSTNAME \\
          -x MASTER_PORT=2${JOB_ID: -4} -mca btl_tcp_if_include bond0 \\
          singularity exec --nv -B $PWD:/code my.sif python /code/script.py
        """,
        *"--nodes 2 --devices 2".split(),
        head="#!/bin/sh\n#$ -l rt_F=2\n#$ -cwd\n",
    )
    assert ranks(outcome) == places(["node1", "node2"], 1)
    assert outcome.err.count("the image my.sif was not opened") == 1


@pytest.mark.slow
def test_horovodrun_on_hosts_of_its_own_naming(shell):
    shell.write("""
        import socket, horovod.torch as hvd
        hvd.init()
        total = hvd.allreduce(ones(1), op=hvd.Sum).item()
        print("rank", hvd.rank(), hvd.cross_rank(), socket.gethostbyname("b.invalid"), total)
    """)
    outcome = submit(shell, "horovodrun -np 2 -H a.invalid:1,b.invalid:1 python script.py")
    assert ranks(outcome) == [f"rank {n} {n} 127.77.0.2 2.0" for n in range(2)]


@pytest.mark.slow
def test_a_compiled_mpi_program_has_all_its_ranks(shell):
    (shell.folder / "size.c").write_text("""
        #include <mpi.h>
        #include <stdio.h>
        #include <unistd.h>
        int main(void) {
          int rank, size;
          char name[99];
          MPI_Init(0, 0);
          MPI_Comm_rank(MPI_COMM_WORLD, &rank);
          MPI_Comm_size(MPI_COMM_WORLD, &size);
          gethostname(name, sizeof name);
          printf("%d %d %s\\n", rank, size, name);
          return MPI_Finalize();
        }
    """)
    assert shell.call("mpicc", "size.c", "-o", "size", OMPI_CC="cc").status == 0
    outcome = submit(shell, "mpirun ./size | sort\nsrun ./size | sort").unchecked()
    assert outcome.out.splitlines() == [f"{n} 4 node{n // 2 + 1}" for n in range(4)] * 2


REPLICAS = """
    {role}:
      replicas: {count}
      template:
        spec:
          containers:
            - command: {command}
              env: [{{name: OF_{role}, value: set}}]
              resources: {{limits: {{nvidia.com/gpu: 1}}}}
"""


def manifest(kind, key, *roles):
    text = f"apiVersion: kubeflow.org/v1\nkind: {kind}\nmetadata: {{name: sum}}\nspec:\n  {key}:"
    return text + "".join(REPLICAS.format(role=r, count=n, command=c) for r, n, c in roles)


@pytest.mark.slow
def test_an_mpi_job(shell):
    shell.write(WHERE + "    assert 'OF_Worker' in os.environ and 'OF_Launcher' not in os.environ")
    command = "[mpirun, -x, MASTER_ADDR=sum-worker-0.sum, -x, MASTER_PORT=23457, python, script.py]"
    text = manifest("MPIJob", "mpiReplicaSpecs", ("Launcher", 1, command), ("Worker", 2, "null"))
    assert ranks(submit(shell, "", head=text)) == places(["sum-worker-0", "sum-worker-1"], 1)


@pytest.mark.slow
def test_a_pytorch_job(shell):
    shell.write(WHERE)
    roles = [(role, 1, "[torchrun, script.py]") for role in ("Master", "Worker")]
    text = manifest("PyTorchJob", "pytorchReplicaSpecs", *roles)
    assert ranks(submit(shell, "", head=text)) == places(["sum-master-0", "sum-worker-0"], 1)


def test_a_script_under_exec_may_call_mpirun_and_a_container(shell):
    (shell.folder / "job").write_text(
        "mpirun --allow-run-as-root -np 2 -bind-to none"
        " apptainer exec --nv --env A=b x.sif printenv A\n"
        "mpirun -H elsewhere.invalid true"
    )
    outcome = shell.call("manyrank", "exec", "--devices", 2, "--", "bash", "job")
    assert outcome.out == "b\nb\n" and "x.sif was not opened" in outcome.err
    assert "names the host elsewhere.invalid" in outcome.finding("rank-failed", [], 1)["message"]
