"""Reads Kubeflow's MPIJob and PyTorchJob, and gives the pods what their operators would."""

import dataclasses
import re
from pathlib import Path

from manyrank.cluster.hosts import Host
from manyrank.cluster.job_folder import Allocation
from manyrank.submit.grammar import OptionError
from manyrank.submit.limits import check_size
from manyrank.submit.manifest import GPU_RESOURCE, Field, Replicas, documents_in
from manyrank.submit.submission import NO_GPUS, Size, Submission

HOSTFILE = "/etc/mpi/hostfile"
DEFAULT_PORT = 23456


def read(text: str, size: Size, scratch: Path) -> Submission:
    readers = {"MPIJob": _mpi_job, "PyTorchJob": _pytorch_job}
    documents = documents_in(text)
    jobs = [one for one in documents if one["kind"].text() in readers]
    if len(jobs) != 1:
        raise OptionError(
            f"the file must have one MPIJob or PyTorchJob, and has {len(jobs)}",
            *(one["kind"].line for one in jobs or documents),
        )
    metadata = jobs[0]["metadata"]
    name = metadata["name"].text() or metadata["generateName"].text("job").rstrip("-")
    if not re.fullmatch(r"[a-z0-9][a-z0-9.-]{0,62}", name):
        raise metadata["name"].error("a job's name has up to 63 small letters, digits and dashes")
    job = _Job(name, metadata["namespace"].text("default"), jobs[0]["spec"], size, scratch, [])
    return readers[jobs[0]["kind"].text()](job)


@dataclasses.dataclass(frozen=True)
class _Job:
    name: str
    namespace: str
    spec: Field
    size: Size
    scratch: Path
    notices: list[str]

    def devices_of(self, replicas: Replicas) -> int:
        if not (devices := self.size.devices or replicas.gpus):
            raise replicas.container.error(f"{NO_GPUS}, or a limit of {GPU_RESOURCE}")
        check_size(self.size.nodes or replicas.count, devices)
        return devices

    def per_node(self, asked: int, replicas: Replicas) -> int:
        """A process for each GPU stays a process for each GPU."""
        return self.devices_of(replicas) if asked == replicas.gpus else asked


def _mpi_job(job: _Job) -> Submission:
    roles = job.spec["mpiReplicaSpecs"]
    launcher, workers = (Replicas(roles[role], job.notices) for role in ("Launcher", "Worker"))
    if not launcher.count:
        raise roles.error("mpiReplicaSpecs has no Launcher")
    own_name = f"{job.name}-launcher"
    is_worker = job.spec["runLauncherAsWorker"].text().lower() == "true" or not workers.count
    pods = [(own_name, launcher)] * is_worker
    count = job.size.nodes - is_worker if job.size.nodes else workers.count
    model = workers if workers.count else launcher
    slots = job.per_node(job.spec["slotsPerWorker"].count(1) or 1, model)
    pods += [(f"{job.name}-worker-{index}", model) for index in range(count)]
    hosts = [Host(name, job.devices_of(replicas), slots) for name, replicas in pods]

    hostfile = job.scratch / "hostfile"
    hostfile.write_text("".join(f"{host.name} slots={host.ranks}\n" for host in hosts))
    variables = {
        **launcher.variables(own_name, job.namespace),
        "K_MPI_JOB_ROLE": "launcher",
        "OMPI_MCA_orte_default_hostfile": str(hostfile),
    }
    task = launcher.task(0, variables)
    words = [word.replace(HOSTFILE, str(hostfile)) for word in task.words]
    own = [one.variables(name, job.namespace) | {"K_MPI_JOB_ROLE": "worker"} for name, one in pods]
    allocation = Allocation("kubernetes", hosts, has_asked_for_tasks=True, variables=own)
    return Submission(allocation, [dataclasses.replace(task, words=words)], job.notices)


def _pytorch_job(job: _Job) -> Submission:
    roles, elastic = job.spec["pytorchReplicaSpecs"], job.spec["elasticPolicy"]
    master, workers = (Replicas(roles[one], job.notices, "pytorch") for one in ("Master", "Worker"))
    if master.count > 1 or master.count + workers.count == 0:
        raise roles.error("pytorchReplicaSpecs needs a Master or Workers, and at most one Master")
    first, others = master if master.count else workers, workers if workers.count else master
    job.devices_of(others)
    count = job.size.nodes - master.count if job.size.nodes else workers.count
    pods = [(f"{job.name}-master-0", master)] * master.count
    pods += [(f"{job.name}-worker-{index}", others) for index in range(count)]
    hosts = [Host(name, job.devices_of(replicas), 1) for name, replicas in pods]

    processes = job.spec["nprocPerNode"].text("auto")
    if processes.isdecimal():
        processes = str(job.per_node(job.spec["nprocPerNode"].count(1), first))
    ports = [one for one in first.container["ports"] if one["name"].text() == "pytorchjob-port"]
    port = ports[0]["containerPort"].count(DEFAULT_PORT) if ports else DEFAULT_PORT
    common = {"PYTHONUNBUFFERED": "1", "PET_NNODES": str(len(pods))}
    if master.count:
        common |= {
            **dict.fromkeys(("MASTER_ADDR", "PET_MASTER_ADDR"), pods[0][0]),
            **dict.fromkeys(("MASTER_PORT", "PET_MASTER_PORT"), str(port)),
            "WORLD_SIZE": str(len(pods) * (int(processes) if processes.isdecimal() else 1)),
            "PET_NPROC_PER_NODE": processes,
        }
    if elastic:
        common |= _elastic_variables(job, pods[master.count % len(pods)][0], port, first)
    tasks = []
    for node, (name, replicas) in enumerate(pods):
        ranks = dict.fromkeys(("RANK", "PET_NODE_RANK") * master.count, str(node))
        tasks.append(replicas.task(node, replicas.variables(name, job.namespace) | common | ranks))
    return Submission(Allocation("kubernetes", hosts), tasks, job.notices)


def _elastic_variables(job: _Job, worker: str, port: int, first: Replicas) -> dict[str, str]:
    policy = job.spec["elasticPolicy"]
    least, most = policy["minReplicas"].count(0), policy["maxReplicas"].count(0)
    processes = policy["nProcPerNode"].count(0)
    values = {
        "RDZV_ENDPOINT": f"{policy['rdzvHost'].text(worker)}:{policy['rdzvPort'].count(port)}",
        "RDZV_BACKEND": policy["rdzvBackend"].text("c10d"),
        "RDZV_ID": policy["rdzvId"].text(),
        "RDZV_CONF": ",".join(f"{c['key'].text()}={c['value'].text()}" for c in policy["rdzvConf"]),
        "MAX_RESTARTS": policy["maxRestarts"].text(),
        "NPROC_PER_NODE": processes and job.per_node(processes, first),
        "NNODES": (least or most) and not job.size.nodes and f"{least or most}:{most or least}",
    }
    return {f"PET_{name}": str(value) for name, value in values.items() if value}
