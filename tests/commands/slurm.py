"""A real Slurm of one node, on loopback."""

import contextlib
import os
import socket
import subprocess
import time

CONFIGURATION = """
ClusterName=test
SlurmctldHost={name}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
SelectType=select/cons_tres
NodeName={name} NodeAddr=127.0.0.1 CPUs=8
PartitionName=main Nodes=ALL Default=YES State=UP
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def running(folder):
    """Gives the variables that its commands need."""
    name = socket.gethostname().partition(".")[0]
    ports = free_port(), free_port()
    (folder / "slurm.conf").write_text(CONFIGURATION.format(name=name, ports=ports, folder=folder))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    variables = {"SLURM_CONF": str(folder / "slurm.conf")}
    environment = os.environ | variables
    with contextlib.ExitStack() as stack:
        for daemon in ("slurmctld", "slurmd"):
            process = stack.enter_context(subprocess.Popen([daemon, "-D"], env=environment))
            stack.callback(process.terminate)
        deadline = time.monotonic() + 60
        while (
            b"idle\n"
            not in subprocess.run(["sinfo", "-ho%T"], env=environment, capture_output=True).stdout
        ):
            assert time.monotonic() < deadline, "Slurm has not started"
            time.sleep(0.2)
        yield variables
