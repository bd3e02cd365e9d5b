"""horovodrun, which gives its ranks the variables of Horovod's Gloo controller."""

import os
from pathlib import Path

from manyrank.cluster import hosts as host_lists
from manyrank.cluster import labels
from manyrank.cluster.variables import Launch
from manyrank.submit.grammar import Grammar, last_of_each
from manyrank.submit.programs.call import Call
from manyrank.submit.submission import Task

HOROVODRUN = Grammar(
    """np,num-proc= H,hosts= hostfile= check-build,cb version,v disable-cache start-timeout=
    network-interface,network-interfaces= output-filename= verbose config-file= ssh-port,p=
    ssh-identity-file,i= fusion-threshold-mb= cycle-time-ms= cache-capacity= hierarchical-allreduce
    no-hierarchical-allreduce hierarchical-allgather no-hierarchical-allgather torus-allreduce
    no-torus-allreduce autotune no-autotune autotune-log-file= autotune-warmup-samples=
    autotune-steps-per-sample= autotune-bayes-opt-max-samples= autotune-gaussian-process-noise=
    min-np,min-num-proc= max-np,max-num-proc= slots-per-host= elastic-timeout= reset-limit=
    blacklist-cooldown-range== timeline-filename= timeline-mark-cycles no-timeline-mark-cycles
    no-stall-check stall-check stall-check-warning-time-seconds= stall-check-shutdown-time-seconds=
    mpi-threads-disable no-mpi-threads-disable mpi-args= tcp binding-args= num-nccl-streams=
    thread-affinity= gloo-timeout-seconds= log-level= log-with-timestamp log-without-timestamp
    log-hide-timestamp no-log-hide-timestamp prefix-output-with-timestamp,prefix-timestamp
    host-discovery-script= gloo mpi jsrun""",
    any_dashes=True,
)


def main(call: Call) -> int:
    given, command = HOROVODRUN.read(call.words)
    options, step = last_of_each(given), call.step
    if options.keys() & {"check-build", "version"}:
        print("manyrank's stand-in for Horovod 0.28.1")
        return 0
    if "host-discovery-script" in options:
        raise ValueError("manyrank's stand-in for Horovod has no elastic training")
    if "np" not in options or not command:
        raise ValueError("it needs -np and a command")
    step.notice_unused([one.spelling for one in given if one.name not in ("np", "H", "hostfile")])
    ranks = options["np"].count()
    if "hostfile" in options:
        mentions = host_lists.read_file(Path(options["hostfile"].value))
    else:  # with no hosts, it takes this one alone, whatever the scheduler has granted
        mentions = host_lists.read_list(
            options["H"].value if "H" in options else f"localhost:{ranks}"
        )
    placed = host_lists.place(mentions, ranks, None)
    nodes = step.nodes_named([host.name for host in placed])
    placement = [node for node, host in zip(nodes, placed, strict=True) for _ in range(host.ranks)]
    hosts, indices = step.hosts_of(placement)
    launch = Launch("horovodrun", hosts, 0, nodes=indices)
    meeting = {
        "HOROVOD_GLOO_RENDEZVOUS_ADDR": os.environ[labels.HOST_VARIABLE],
        "HOROVOD_GLOO_RENDEZVOUS_PORT": str(20000 + step.number),  # nothing listens there
    }
    return step.run(
        [
            Task(node, command, {**launch.variables(r), **meeting})
            for r, node in enumerate(placement)
        ]
    )
