"""The first process of a submitted job, and of a rank that the real mpirun starts."""

import dataclasses
import os

from manyrank.cluster.mistakes import Site
from manyrank.job_address import published_job
from manyrank.launch import native_programs
from manyrank.submit import nodes, real_mpi
from manyrank.submit.programs.call import Call, become
from manyrank.submit.step import Step
from manyrank.submit.submission import Task


def script(call: Call) -> int:
    (task,) = _tasks(call)
    os.environ.update(native_programs.variables_for(task.words[:1], published_job().on_gpu))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    variables = nodes.environment_on(0, task.variables, call.folder, call.folder.allocation())
    become(task.words, variables, task.folder)


def pods(call: Call) -> int:
    return Step(call.folder, "the job", Site()).run(_tasks(call))


def mpi_rank(call: Call) -> int:
    task, variables = real_mpi.own_task(call.folder, call.words[0])
    become(task.words, variables, task.folder)


def _tasks(call: Call) -> list[Task]:
    hosts = call.folder.allocation().hosts
    return [
        dataclasses.replace(task, variables={"HOSTNAME": hosts[task.node].name, **task.variables})
        for task in (Task(**fields) for fields in call.folder.notes("tasks")[0])
    ]
