"""Starts a compiled MPI program's ranks with the real mpirun, all on this machine.

Started in any other way, each would take itself for the only rank.
"""

import dataclasses
import os
from collections.abc import Sequence

from manyrank.cluster import commands, labels
from manyrank.cluster.job_folder import JobFolder
from manyrank.submit import nodes
from manyrank.submit.processes import Outcome, Processes
from manyrank.submit.submission import Task

# The real launcher's own values must stay, except for those that tell of the node.
OWN_VARIABLES = ("OMPI_", "PMIX_")


def run(tasks: Sequence[Task], folder: JobFolder, step: int) -> Outcome:
    """Raises ValueError."""
    if not (mpirun := nodes.real_command("mpirun")):
        raise ValueError("its program is linked against MPI, and needs Open MPI's mpirun on PATH")
    folder.notice(
        "a compiled MPI program ran under the real mpirun, to which all nodes are one, and MPI's"
        " own calls were not checked"
    )
    topic = f"tasks-{step}"
    folder.add(topic, [dataclasses.asdict(task) for task in tasks])
    commands.settle_open_mpi(folder.path)
    # With these, it would ask the scheduler or ssh to start the ranks.
    hidden = (
        "SLURM",
        "SGE_",
        "PE_HOSTFILE",
        "JOB_ID",
        "OMPI_MCA_orte_default",
        labels.HOST_VARIABLE,
    )
    outside = {name: value for name, value in os.environ.items() if name.startswith(hidden)}
    folder.add(topic, outside)
    words = [mpirun, "--allow-run-as-root", "--bind-to", "none", "-np", str(len(tasks))]
    words += nodes.own_command("mpi-rank", topic)
    variables = {name: value for name, value in os.environ.items() if name not in outside}
    return Processes([Task(0, words, input="-")], lambda task: variables).run()


def own_task(folder: JobFolder, topic: str) -> tuple[Task, dict[str, str]]:
    """What a process that the real mpirun has started is to run, and with which variables."""
    tasks, hidden = folder.notes(topic)
    task = Task(**tasks[int(os.environ["OMPI_COMM_WORLD_RANK"])])
    own = {
        name: value
        for name, value in task.variables.items()
        if "_LOCAL_" in name or not name.startswith(OWN_VARIABLES)
    }
    return task, nodes.environment_on(task.node, hidden | own, folder, folder.allocation())
