"""The commands with which a script finds a node's name or address."""

import os
from typing import NoReturn

from manyrank.cluster import labels
from manyrank.job_address import published_job
from manyrank.submit import nodes
from manyrank.submit.grammar import Grammar, last_of_each
from manyrank.submit.programs.call import Call, become

HOSTNAME = Grammar(
    "address,ip-address,i,all-ip-addresses,I short,s fqdn,long,f,all-fqdns,A domain,d,alias,a"
)


def hostname(call: Call) -> int:
    given, rest = HOSTNAME.read(call.words)
    if rest:
        raise ValueError("a simulated node's name cannot be changed")
    options, name = last_of_each(given), os.environ[labels.HOST_VARIABLE]
    if "address" in options:
        print(_own_address())
    elif "domain" in options:
        print(name.partition(".")[2])
    else:
        print(name.partition(".")[0] if "short" in options else name)
    return 0


def ip(call: Call) -> int:
    """Any interface that the script names has the node's address."""
    words = [word for word in call.words if not word.startswith("-")]
    names = [word for word in words[1:] if word not in ("show", "list", "dev")]
    if not (words and "address".startswith(words[0]) and len(names) == 1):
        _become_real(call)
    inet = f"inet {_own_address()}/16 brd 127.77.255.255 scope global {names[0]}"
    is_one_line = "-o" in call.words or "-oneline" in call.words
    print(f"2: {names[0]}    {inet}" if is_one_line else f"2: {names[0]}: <UP>\n    {inet}")
    return 0


def ifconfig(call: Call) -> int:
    if len(call.words) != 1 or call.words[0].startswith("-"):
        _become_real(call)
    print(f"{call.words[0]}: flags=1<UP>\n        inet {_own_address()}  netmask 255.255.0.0")
    return 0


def nslookup(call: Call) -> int:
    return _look_up(call, "Name:\t{0}\nAddress: {1}")


def host(call: Call) -> int:
    return _look_up(call, "{0} has address {1}")


def dig(call: Call) -> int:
    return _look_up(call, "{1}" if "+short" in call.words else "{0}.\t0\tIN\tA\t{1}")


def _look_up(call: Call, answer: str) -> int:
    """These ask a name server themselves, and not the C library."""
    names = [word for word in call.words if labels.node_of(word) is not None]
    if not names:
        _become_real(call)
    print(answer.format(names[0], labels.resolved(names[0])))
    return 0


def _own_address() -> str:
    return labels.address_of(published_job().node, len(labels.node_names()))


def _become_real(call: Call) -> NoReturn:
    if not (real := nodes.real_command(call.name)):
        raise ValueError("manyrank's stand-in knows only the nodes' addresses")
    become([real, *call.words], os.environ)
