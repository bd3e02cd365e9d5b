"""srun, inside a job."""

import dataclasses
import os
import re
from collections.abc import Mapping

from manyrank.cluster import slurm_variables
from manyrank.submit import slurm_options
from manyrank.submit.grammar import Given, last_of_each
from manyrank.submit.programs import containers, srun_placing
from manyrank.submit.programs.call import Call
from manyrank.submit.submission import Task
from manyrank.submit.surroundings import outside_container, working_folder

# The job's variables that are defaults for these options.
DEFAULTS = {
    "nodes": "SLURM_JOB_NUM_NODES",
    "ntasks": "SLURM_NTASKS",
    "ntasks-per-node": "SLURM_NTASKS_PER_NODE",
    "ntasks-per-gpu": "SLURM_NTASKS_PER_GPU",
    "gpus-per-task": "SLURM_GPUS_PER_TASK",
    "gpu-bind": "SLURM_GPU_BIND",
    "distribution": "SLURM_DISTRIBUTION",
}
WITH_EFFECT = (
    *DEFAULTS,
    *"nodelist exclude relative gres gpus gpus-per-node cpus-per-task chdir export label output"
    " open-mode error input unbuffered kill-on-bad-exit container-image container-mounts"
    " container-workdir".split(),
)
UNSUPPORTED = ("multi-prog", "het-group", "nodefile", "task-prolog")
# What %j and the like stand for in the name of an output file.
PATTERNS = {
    "j": "SLURM_JOB_ID",
    "A": "SLURM_JOB_ID",
    "a": "SLURM_ARRAY_TASK_ID",
    "s": "SLURM_STEP_ID",
    "t": "SLURM_PROCID",
    "n": "SLURM_NODEID",
    "N": "SLURMD_NODENAME",
    "x": "SLURM_JOB_NAME",
    "u": "SLURM_JOB_USER",
}


def main(call: Call) -> int:
    given, command = slurm_options.SRUN.read(call.words)
    options, step = last_of_each(given), call.step
    if "version" in options:
        print("manyrank's stand-in for srun")
        return 0
    if step.allocation.scheduler != "slurm":
        raise ValueError("this job is not one of Slurm's")
    if refused := [options[name].spelling for name in UNSUPPORTED if name in options]:
        raise ValueError(f"manyrank's srun has no {refused[0]}")
    if not command:
        raise ValueError("it needs a command")
    step.notice_unused([option.spelling for option in given if option.name not in WITH_EFFECT])
    value = {name: option.value for name, option in options.items()}
    folder = value.get("chdir")
    if "container-image" in options:
        containers.notice_image(call.folder, value["container-image"])
    if "container-mounts" in options:
        inside = value.get("container-workdir", "")
        inside, *command = outside_container([inside, *command], [value["container-mounts"]])
        folder = working_folder(inside, call.folder.notice) or folder

    inherited = {
        name: Given(name, (os.environ[variable],), variable, 0)
        for name, variable in DEFAULTS.items()
        if os.environ.get(variable)
    }
    placements = srun_placing.place(step, options, inherited)
    hosts, indices = step.hosts_of([node for node, _ in placements])
    number, tasks = call.folder.add("sruns", ""), []
    for rank, (node, gpus) in enumerate(placements):
        variables = {
            **slurm_options.exported(options, call.folder.notice),
            **slurm_variables.of_node(step.allocation.hosts[node], step.allocation.cpus[node]),
            **slurm_variables.of_task(hosts, indices, rank, number, gpus),
            "SLURM_GPUS_ON_NODE": str(len({g for n, own in placements if n == node for g in own})),
        }
        if "cpus-per-task" in options:
            variables["SLURM_CPUS_PER_TASK"] = value["cpus-per-task"]
        if "ntasks-per-node" in options and hosts[0].ranks == options["ntasks-per-node"].count():
            variables["SLURM_NTASKS_PER_NODE"] = value["ntasks-per-node"]
        task = Task(node, command, {**variables}, folder)
        tasks.append(_with_streams(task, os.environ | variables, value))
    return step.run(tasks)


def _with_streams(task: Task, variables: Mapping[str, str], options: Mapping[str, str]) -> Task:
    rank, last = variables["SLURM_PROCID"], str(int(variables["SLURM_NTASKS"]) - 1)
    output, error = (_file(options.get(name, ""), variables) for name in ("output", "error"))
    source = options.get("input", "all")
    if source.isdecimal():  # the one task that gets the step's input
        source = "all" if source == rank else "none"
    return dataclasses.replace(
        task,
        label=f"{rank.rjust(len(last))}: " * ("label" in options),
        files=(output, error or output),
        appends=options.get("open-mode", variables.get("SLURM_OPEN_MODE", "")).startswith("a"),
        input=_file(source, variables) or "-",
    )


def _file(pattern: str, variables: Mapping[str, str]) -> str:
    def value(found: re.Match[str]) -> str:
        text = variables.get(PATTERNS.get(found[2], ""), "%" * (found[2] == "%"))
        return text.zfill(int(found[1] or 0)) if text.isdecimal() else text

    if pattern in ("all", "none"):
        return os.devnull * (pattern == "none")
    return re.sub(r"%([0-9]?)(.)", value, pattern.replace("%J", "%j.%s"))
