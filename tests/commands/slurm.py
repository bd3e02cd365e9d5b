"""A real Slurm on loopback, whose nodes are all this machine."""

import contextlib
import os
import socket
import stat
import subprocess
import time

CONFIGURATION = """
ClusterName=test
SlurmctldHost={name}(127.0.0.1)
SlurmctldPort={port}
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
GresTypes=gpu
{nodes}
PartitionName=main Nodes=ALL Default=YES State=UP
"""
CPUS, GPUS = 12, 4
NODE = "NodeName={} NodeHostname={} NodeAddr=127.0.0.1 Port={} CPUs={} Gres=gpu:{}"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def running(folder, nodes=()):
    """Gives the variables that its commands need. By default one node has this machine's name."""
    name = socket.gethostname().partition(".")[0]
    nodes = nodes or [name]
    lines = "\n".join(NODE.format(node, name, free_port(), CPUS, GPUS) for node in nodes)
    configuration = CONFIGURATION.format(name=name, port=free_port(), folder=folder, nodes=lines)
    (folder / "slurm.conf").write_text(configuration)
    for gpu in range(GPUS):  # Slurm wants device files, and never opens them
        os.mknod(folder / f"gpu{gpu}", stat.S_IFCHR, os.makedev(240, gpu))
    (folder / "gres.conf").write_text(
        f"Name=gpu File={folder}/gpu[0-{GPUS - 1}] Flags=nvidia_gpu_env\n"
    )
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    variables = {"SLURM_CONF": str(folder / "slurm.conf")}
    environment = os.environ | variables
    with contextlib.ExitStack() as stack:
        for daemon in (["slurmctld"], *(["slurmd", "-N", node] for node in nodes)):
            process = stack.enter_context(subprocess.Popen([*daemon, "-D"], env=environment))
            stack.callback(process.terminate)
        deadline = time.monotonic() + 60
        while (
            subprocess.run(["sinfo", "-ho%T"], env=environment, capture_output=True).stdout
            != b"idle\n"
        ):
            assert time.monotonic() < deadline, "Slurm has not started"
            time.sleep(0.2)
        yield variables
