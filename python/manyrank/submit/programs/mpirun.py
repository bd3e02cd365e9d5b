"""mpirun and mpiexec, as Open MPI has them. The commonest options of MPICH's work too."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from manyrank.cluster import commands, slurm_variables
from manyrank.cluster import hosts as host_lists
from manyrank.cluster.hosts import Mention
from manyrank.cluster.variables import Launch
from manyrank.submit import nodes
from manyrank.submit.grammar import Given, Grammar, last_of_each
from manyrank.submit.limits import check_tasks
from manyrank.submit.programs import mpi_mapping
from manyrank.submit.programs.call import Call, become
from manyrank.submit.step import Step
from manyrank.submit.submission import Task
from manyrank.submit.surroundings import assignments

MPIRUN = Grammar(
    """np,n,c= N,npernode,ppn,perhost= pernode npersocket= H,host,hosts= map-by= rank-by=
    hostfile,machinefile,default-hostfile,f= oversubscribe nooversubscribe bynode byslot x=
    genv,env== mca,gmca,omca,gomca== wdir,wd= tag-output,l,prepend-rank version,V
    prtemca,pmixmca,gpmixmca== bind-to= bind-to-core bind-to-socket bycore allow-run-as-root
    report-bindings display= display-map display-allocation display-topo output= output-filename=
    timestamp-output merge-stderr-to-stdout stdin= prefix= noprefix path= timeout= verbose,v quiet,q
    use-hwthread-cpus cpus-per-proc,cpus-per-rank= cpu-set,cpu-list= tune= am= launch-agent=
    runtime-options= report-state-on-timeout get-stack-traces enable-recovery fwd-mpirun-port
    genvall,envall genvlist,envlist= iface= bootstrap,launcher= cpu-bind= depth,d= gpu""",
    any_dashes=True,
)
WITH_EFFECT = (
    "np N pernode npersocket H map-by rank-by hostfile oversubscribe nooversubscribe bynode byslot"
    " x genv wdir tag-output allow-run-as-root"
).split()
# What a node has is the site's. Most that have GPUs have two sockets.
SOCKETS = 2


def main(call: Call) -> int:
    step = call.step
    if step.allocation.scheduler == "none":  # under `manyrank exec`, the real one runs
        if not (real := nodes.real_command(call.name)):
            raise ValueError("it is no longer on PATH")
        become(commands.prepare([real, *call.words]), os.environ)
    parts = [
        list(part) for is_colon, part in itertools.groupby(call.words, ":".__eq__) if not is_colon
    ]
    programs = [MPIRUN.read(part) for part in parts or [[]]]
    given = [option for options, _ in programs for option in options]
    options = last_of_each(given)
    if "version" in options:
        print(f"{call.name} (Open MPI) 5.0.11, as manyrank plays it")
        return 0
    if not all(command for _, command in programs):
        raise ValueError("it needs a command")
    if len(programs) > 1 and sum(option.name in ("H", "hostfile") for option in given) > 1:
        raise ValueError("manyrank takes one list of hosts for all programs")
    step.notice_unused([option.spelling for option in given if option.name not in WITH_EFFECT])

    counts = [np.count() if (np := last_of_each(own).get("np")) else 0 for own, _ in programs]
    if len(programs) > 1 and not all(counts):
        raise ValueError("each of several programs needs -np")
    placement, slots = _placement(step, given, check_tasks(sum(counts)))
    hosts, indices = step.hosts_of(placement)
    launch = Launch("mpirun", hosts, 0, nodes=indices)
    common = _variables(given) | {
        "OMPI_UNIVERSE_SIZE": str(slots),
        "OMPI_NUM_APP_CTX": str(len(programs)),
    }
    words = [
        one
        for (_, one), n in zip(programs, counts, strict=True)
        for _ in range(n or len(placement))
    ]
    return step.run(
        [
            Task(
                node,
                words[rank],
                {**_on_node(step, node), **launch.variables(rank), **common},
                options["wdir"].value if "wdir" in options else None,
                f"[1,{rank}]: " * ("tag-output" in options),
                input=os.devnull if rank else "-",
            )
            for rank, node in enumerate(placement)
        ]
    )


def _placement(step: Step, given: Sequence[Given], ranks: int) -> tuple[list[int], int]:
    """The node of each rank, and the number of slots."""
    options = last_of_each(given)
    slots, are_known = _slots(step, given)
    policy = options["map-by"].value.lower() if "map-by" in options else ""
    settings = " ".join(
        [*os.environ.keys() & {"OMPI_MCA_rmaps_base_oversubscribe"}, policy, *map(str, given)]
    )
    mapping = mpi_mapping.Policy(
        ranks or None,
        _per_node(options, policy, step),
        is_by_node=policy.startswith("node") or "bynode" in options,
        is_ranked_by_node="rank-by" in options and options["rank-by"].value.startswith("node"),
        may_oversubscribe=not are_known or bool(re.search(r"(?<!no)oversubscribe", settings)),
    )
    counts = list(slots.values())
    if not are_known and (ranks or mapping.per_node):
        counts = [step.allocation.hosts[node].devices for node in slots]
    placed = mpi_mapping.place(counts, mapping)
    check_tasks(len(placed))
    return [list(slots)[index] for index in placed], sum(counts)


def _slots(step: Step, given: Sequence[Given]) -> tuple[dict[int, int], bool]:
    """By node, and whether the job has said how many. If not, there may be one for each CPU."""
    allocation, options = step.allocation, last_of_each(given)
    mentions: list[Mention] = []
    if "H" in options:
        lists = ",".join(option.value for option in given if option.name == "H")
        mentions = host_lists.read_list(lists)
    elif "hostfile" in options:
        mentions = host_lists.read_file(Path(options["hostfile"].value))
    named = step.nodes_named([name for name, _ in mentions])
    is_bare = len(set(named)) == len(named) and all(count is None for _, count in mentions)
    # A bare name is one slot after -H, except to MPICH, whose option is -hosts.
    if is_bare and ("H" not in options or options["H"].spelling == "-hosts"):
        granted = {
            node: allocation.hosts[node].ranks for node in named or range(len(allocation.hosts))
        }
        return granted, allocation.has_asked_for_tasks
    slots = Counter[int]()
    for node, (_, count) in zip(named, mentions, strict=True):
        slots[node] += count or 1
    return slots, True


def _per_node(options: Mapping[str, Given], policy: str, step: Step) -> int | None:
    count, unit = 0, "node"
    if found := re.match(r"ppr:([^:]*):(\w+)", policy):
        count, unit = options["map-by"].count(found[1]), found[2]
    elif "npersocket" in options:
        count, unit = options["npersocket"].count(), "socket"
    elif "N" in options:
        count = options["N"].count()
    if unit not in ("node", "socket", "package", "numa"):
        raise ValueError(f"manyrank cannot place ranks by {unit}: use ppr:N:node")
    if unit != "node":
        step.folder.notice(f"mpirun places ranks by {unit}, and a node was taken to have {SOCKETS}")
        count *= SOCKETS
    return check_tasks(count) or (1 if "pernode" in options else None)


def _on_node(step: Step, node: int) -> dict[str, str | None]:
    """A scheduler starts Open MPI's daemons with all variables. In an MPIJob, ssh starts them."""
    allocation = step.allocation
    if allocation.variables:
        return {**nodes.as_after_login(step.folder), **allocation.variables[node]}
    if allocation.scheduler != "slurm":
        return {}
    own = slurm_variables.of_node(allocation.hosts[node], allocation.cpus[node])
    del own["CUDA_VISIBLE_DEVICES"]  # the script may have chosen some
    return {**own, "SLURM_NODEID": str(node), "SLURM_PROCID": str(node)}


def _variables(given: Sequence[Given]) -> dict[str, str]:
    names = [option.value for option in given if option.name == "x"]
    variables = {name: os.environ[name] for name in names if name in os.environ}
    pairs = ["=".join(option.values) for option in given if option.name in ("x", "genv")]
    pairs += ["OMPI_MCA_" + "=".join(option.values) for option in given if option.name == "mca"]
    return variables | assignments(pairs)
