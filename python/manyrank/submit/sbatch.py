"""Reads a Slurm batch script."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path

from manyrank import _core
from manyrank.cluster import hosts as host_lists
from manyrank.cluster import slurm_variables
from manyrank.cluster.job_folder import Allocation
from manyrank.submit import slurm_options
from manyrank.submit.batch_script import BatchScript
from manyrank.submit.grammar import Given, OptionError, last_of_each, without_effect
from manyrank.submit.slurm_size import Layout, layout_for
from manyrank.submit.submission import Size, Submission, numbered_hosts

PREFIX = "#SBATCH"
WITH_EFFECT = (
    "nodes nodelist ntasks ntasks-per-node ntasks-per-gpu gpus gpus-per-node gpus-per-task gres"
    " tres-per-task gpu-bind distribution cpus-per-task cpus-per-gpu job-name chdir export array"
).split()
# Options whose value the script gets as it is.
PASSED_ON = {
    "cpus-per-task": "SLURM_CPUS_PER_TASK",
    "cpus-per-gpu": "SLURM_CPUS_PER_GPU",
    "gpu-bind": "SLURM_GPU_BIND",
    "distribution": "SLURM_DISTRIBUTION",
    "open-mode": "SLURM_OPEN_MODE",
    "account": "SLURM_JOB_ACCOUNT",
    "qos": "SLURM_JOB_QOS",
    "partition": "SLURM_JOB_PARTITION",
}
MEMORY = {"mem": "NODE", "mem-per-cpu": "CPU", "mem-per-gpu": "GPU"}


def read(script: BatchScript, size: Size, scratch: Path) -> Submission:
    given = script.options(PREFIX, slurm_options.SBATCH)
    options, notices = last_of_each(given), script.notices
    names = _node_names(options.get("nodelist"))
    layout = layout_for(options, len(names), size)
    hosts = numbered_hosts(layout.devices, layout.tasks or [1] * len(layout.devices))
    if len(names) >= len(hosts):
        hosts = [dataclasses.replace(host, name=names[node]) for node, host in enumerate(hosts)]
    if layout.is_open:
        notices.append(
            "tasks and GPUs were spread evenly, which Slurm promises only with --ntasks-per-node"
            " and --gpus-per-node"
        )
    if options and not script.text.startswith("#!"):
        notices.append("sbatch would refuse this script: its first line must be like #!/bin/bash")
    for image in filter(None, map(options.get, ("container-image", "image"))):
        notices.append(f"the image {image.value} was not opened")
    notices += without_effect([option for option in given if option.name not in WITH_EFFECT])

    cpus = _cpus(options, layout)
    job_id = slurm_variables.new_job_id()
    name = options["job-name"].value if "job-name" in options else script.path.name
    variables: dict[str, str | None] = {
        **slurm_options.exported(options, notices.append),
        **slurm_variables.of_job(hosts, cpus, job_id, name),
        **slurm_variables.of_node(hosts[0], cpus[0]),
        **_sizes(options, layout),
        **_memory(options),
        **_array(options.get("array"), job_id, notices),
        **{variable: options[one].value for one, variable in PASSED_ON.items() if one in options},
        "SLURM_JOB_GPUS": slurm_variables.listed(range(hosts[0].devices)),
        "ENVIRONMENT": "BATCH",
    }
    folder = options["chdir"].value if "chdir" in options else ""
    task = script.task(scratch, variables, folder=folder)
    return Submission(Allocation("slurm", hosts, bool(layout.tasks), cpus), [task], notices)


def _node_names(option: Given | None) -> list[str]:
    if option is None:
        return []
    try:
        return list(dict.fromkeys(name for name, _ in host_lists.read_list(option.value)))
    except ValueError as error:
        raise OptionError(str(error), option.line) from None


def _cpus(options: Mapping[str, Given], layout: Layout) -> list[int]:
    if "cpus-per-gpu" in options:
        return [count * options["cpus-per-gpu"].count() for count in layout.devices]
    each = options["cpus-per-task"].count() if "cpus-per-task" in options else 1
    tasks = layout.tasks or [1] * len(layout.devices)
    return [each * (layout.request.ntasks_per_node or count) for count in tasks]


def _sizes(options: Mapping[str, Given], layout: Layout) -> dict[str, str]:
    """Each is set only if the job has asked for it."""
    asked = layout.request
    values = {
        "NTASKS": sum(layout.tasks),
        "NPROCS": sum(layout.tasks),
        "NTASKS_PER_NODE": asked.ntasks_per_node,
        "NTASKS_PER_GPU": asked.ntasks_per_gpu,
        "GPUS": asked.gpus,
        "GPUS_PER_NODE": asked.gpus_per_node,
        "GPUS_PER_TASK": asked.gpus_per_task,
    }
    variables: dict[str, str] = {}
    for name, count in values.items():
        option = options.get(name.lower().replace("_", "-"))
        kind = "".join(option.value.rpartition(":")[:2]) if option else ""  # as in a100:4
        variables |= {f"SLURM_{name}": f"{kind}{count}"} if count else {}
    return variables


def _memory(options: Mapping[str, Given]) -> dict[str, str]:
    variables = {}
    for option in filter(None, map(options.get, MEMORY)):
        if not (found := re.fullmatch(r"([0-9]{1,7})(?:([KMGT])B?)?", option.value.upper())):
            raise OptionError(f"{option} needs a size like 32G", option.line)
        if int(found[1]):
            size = _core.parse_size(f"{found[1]}{found[2] or 'M'}iB")
            variables[f"SLURM_MEM_PER_{MEMORY[option.name]}"] = str(size >> 20)
    return variables


def _array(option: Given | None, job_id: int, notices: list[str]) -> dict[str, str]:
    if option is None:
        return {}
    spans = []
    for item in option.value.partition("%")[0].split(","):
        ends, _, step = item.partition(":")
        first, _, last = ends.partition("-")
        first_id, last_id = (option.count(text, least=0) for text in (first, last or first))
        spans.append(range(first_id, max(first_id, last_id) + 1, option.count(step or "1")))
    notices.append(f"of the array {option.value}, only task {spans[0][0]} ran")
    values = {
        "JOB_ID": job_id,
        "TASK_ID": spans[0][0],
        "TASK_COUNT": sum(map(len, spans)),
        "TASK_MIN": min(span[0] for span in spans),
        "TASK_MAX": max(span[-1] for span in spans),
        "TASK_STEP": spans[0].step,
    }
    return {f"SLURM_ARRAY_{name}": str(value) for name, value in values.items()}
