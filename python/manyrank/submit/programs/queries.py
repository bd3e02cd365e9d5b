"""The commands that start nothing."""

import os

from manyrank.cluster import labels
from manyrank.cluster import scontrol as slurm_control
from manyrank.job_address import published_job
from manyrank.submit.grammar import Grammar, last_of_each
from manyrank.submit.programs.call import Call

HOSTNAME = Grammar(
    "address,ip-address,i,all-ip-addresses,I short,s fqdn,long,f,all-fqdns,A domain,d,alias,a"
)


def hostname(call: Call) -> int:
    given, rest = HOSTNAME.read(call.words)
    if rest:
        raise ValueError("a simulated node's name cannot be changed")
    options, name = last_of_each(given), os.environ[labels.HOST_VARIABLE]
    if "address" in options:
        print(labels.address_of(published_job().node, len(labels.node_names())))
    elif "domain" in options:
        print(name.partition(".")[2])
    else:
        print(name.partition(".")[0] if "short" in options else name)
    return 0


def scontrol(call: Call) -> int:
    return slurm_control.main(call.words)


def do_nothing(call: Call) -> int:
    call.folder.notice(f"`{call.name}` did nothing")
    return 0
