"""Reads a Grid Engine batch script.

What a resource or a parallel environment stands for is each site's choice, so only the usual names
give a size.
"""

import os
import re
import socket
from collections.abc import Sequence
from pathlib import Path

from manyrank.cluster.hosts import Host
from manyrank.cluster.job_folder import Allocation
from manyrank.cluster.slurm_variables import new_job_id
from manyrank.submit.batch_script import BatchScript
from manyrank.submit.grammar import Given, Grammar, OptionError, last_of_each, without_effect
from manyrank.submit.submission import (
    NO_GPUS,
    Size,
    Submission,
    numbered_hosts,
    spread,
)
from manyrank.submit.surroundings import assignments

PREFIX = "#$"
QSUB = Grammar(
    """a= A= ac= adds=== ar= b= binding= c= C= ckpt= clear clearp= cwd dc= dl= e= g= h hard
    hold_jid= hold_jid_ad= i= j= jc= js= jsv= l= m= M= masterl= masterq= mbind= mods=== N= notify
    now= o= p= P= par= pe== pty= q= r= R= S= sc= shell= soft sync= t= tc= terse umask= v= V verify
    w= wd=""",
    any_dashes=True,
)
WITH_EFFECT = ("pe", "N", "S", "t", "v", "V", "cwd", "wd")
NODE_RESOURCE = re.compile(r"(?:^|,)(?:rt_[^=,]*|[^=,]*node[^=,]*)=(?!1(?:,|$))[0-9]")
GPU_RESOURCE = re.compile(r"(?:^|,)(?:n|num_?)?gpus?(?:_card)?=([^,]*)")


def read(script: BatchScript, size: Size, scratch: Path) -> Submission:
    given = script.options(PREFIX, QSUB)
    options, notices = last_of_each(given), script.notices
    hosts = _hosts(given, size)
    notices += without_effect(
        [one for one in given if one.name not in WITH_EFFECT and not _gpus_in(one)]
    )
    if not options.keys() & {"cwd", "wd"}:
        notices.append("without -cwd, Grid Engine would start the job in your home, and not here")

    folder = options["wd"].value if "wd" in options else ""
    name = options["N"].value if "N" in options else script.path.name
    variables: dict[str, str | None] = {
        **_exported(given),
        **_files(hosts, scratch),
        **_array(options.get("t"), notices),
        "JOB_ID": str(new_job_id()),
        "JOB_NAME": name,
        "REQUEST": name,
        "JOB_SCRIPT": str(script.path.absolute()),
        "NHOSTS": str(len(hosts)),
        "NQUEUES": str(len(hosts)),
        "NSLOTS": str(sum(host.ranks for host in hosts)),
        "PE": options["pe"].value if "pe" in options else None,
        "QUEUE": "all.q",
        "RESTARTED": "0",
        "ENVIRONMENT": "BATCH",
        "SGE_CWD_PATH": os.getcwd(),
        "SGE_O_WORKDIR": os.getcwd(),
        "SGE_O_HOST": socket.gethostname(),
        **{f"SGE_O_{one}": os.environ.get(one) for one in ("HOME", "LOGNAME", "PATH", "SHELL")},
    }
    task = script.task(scratch, variables, options["S"].value if "S" in options else "", folder)
    # A parallel environment's slots may be CPUs or whole nodes, so they limit no launcher.
    return Submission(Allocation("grid engine", hosts), [task], notices)


def _gpus_in(option: Given) -> int:
    found = GPU_RESOURCE.search(option.value) if option.name == "l" else None
    return option.count(found[1], least=0) if found else 0


def _hosts(given: Sequence[Given], size: Size) -> list[Host]:
    gpus = next(filter(None, map(_gpus_in, reversed(given))), 0)
    if not (devices := size.devices or gpus):
        lines = [option.line for option in given if option.name in ("l", "pe")]
        raise OptionError(f"{NO_GPUS}, and --nodes K", *lines)
    counts = [one for one in given if one.name == "l" and NODE_RESOURCE.search(one.value)]
    if counts and not size.nodes:
        raise OptionError(f"{counts[0]} may count the site's nodes: give --nodes K", counts[0].line)
    parallel = last_of_each(given).get("pe")
    slots = parallel.count(parallel.values[1].strip("-").partition("-")[0]) if parallel else 0
    spans_nodes = parallel and re.search("mpi|orte", parallel.value) and gpus and slots % gpus == 0
    own_nodes = slots // gpus if spans_nodes else 1
    nodes = size.nodes or own_nodes
    if spans_nodes or not slots:
        slots = nodes * devices
    return numbered_hosts([devices] * nodes, spread(max(slots, nodes), nodes))


def _exported(given: Sequence[Given]) -> dict[str, str]:
    return assignments(item for one in given if one.name == "v" for item in one.value.split(","))


def _files(hosts: Sequence[Host], scratch: Path) -> dict[str, str]:
    slots, names = scratch / "pe_hostfile", scratch / "hostlist"
    slots.write_text("".join(f"{h.name} {h.ranks} all.q@{h.name} UNDEFINED\n" for h in hosts))
    names.write_text("".join(f"{host.name}\n" for host in hosts))
    return {
        "PE_HOSTFILE": str(slots),
        "SGE_JOB_HOSTLIST": str(names),
    }


def _array(option: Given | None, notices: list[str]) -> dict[str, str]:
    names = [f"SGE_TASK_{name}" for name in ("ID", "FIRST", "LAST", "STEPSIZE")]
    if option is None:
        return dict.fromkeys(names, "undefined")
    ends, _, step = option.value.partition(":")
    first, _, last = ends.partition("-")
    values = [str(option.count(text)) for text in (first, first, last or first, step or "1")]
    notices.append(f"of the array {option.value}, only task {first} ran")
    return dict(zip(names, values, strict=True))
