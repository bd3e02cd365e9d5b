"""The names and addresses of the simulated nodes, all of which are this machine's loopback.

dropin/nodes does for any process of a submitted job what install() does for Python.
"""

import functools
import ipaddress
import os
import platform
import socket
from collections.abc import Callable
from typing import Any

# The name of this process's node, if the job's nodes have names.
HOST_VARIABLE = "MANYRANK_HOST"
# The names of all nodes with commas between them. Other names of a node follow it after "=".
HOSTS_VARIABLE = "MANYRANK_HOSTS"
LOOPBACK = "127.0.0.1"
# On each node, these mean that node itself.
OWN_NAMES = ("localhost", "localhost.localdomain", LOOPBACK, "::1", "0.0.0.0", "::")
# Several nodes get addresses of their own, so that an address still tells which one was meant.
_FIRST_ADDRESS = ipaddress.ip_address("127.77.0.1")


def node_names() -> list[list[str]]:
    return [node.split("=") for node in os.environ.get(HOSTS_VARIABLE, "").split(",") if node]


def address_of(node: int, nodes: int) -> str:
    return str(_FIRST_ADDRESS + node) if nodes > 1 else LOOPBACK


def node_of(host: object) -> int | None:
    """The node that has this name or address."""
    if not isinstance(host, str):
        return None
    name, nodes = host.lower(), node_names()
    labels = [(node, label.lower()) for node, names in enumerate(nodes) for label in names]
    exact = (node for node, label in labels if name in (label, address_of(node, len(nodes))))
    return next(exact, next((node for node, label in labels if _is_name_of(label, name)), None))


def resolved(name: Any) -> Any:
    """The address for a node's name. Anything else comes back as it is."""
    node = None if name in OWN_NAMES else node_of(name)
    return name if node is None else address_of(node, len(node_names()))


def _is_name_of(label: str, name: str) -> bool:
    """A name may have a domain, or what a site adds for its fast network, as in node1-ib."""
    if label.startswith(f"{name}."):
        return not label[0].isdecimal()
    return (
        label[-1].isdecimal() and name.startswith(label) and not name[len(label) :][:1].isdecimal()
    )


@functools.cache
def install() -> None:
    def own_name() -> str:
        return os.environ[HOST_VARIABLE]

    def by_name(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda host, *args, **options: function(resolved(host), *args, **options)

    def by_address(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(self: socket.socket, *args: Any) -> Any:
            *first, last = args
            if isinstance(last, tuple) and last:
                last = (resolved(last[0]), *last[1:])
            return method(self, *first, last)

        return call

    def with_entry(look_up: Callable[[str], Any]) -> Callable[[str], Any]:
        def entry(host: str) -> Any:
            node = node_of(host)
            return look_up(host) if node is None else (node_names()[node][0], [], [resolved(host)])

        return entry

    socket.gethostname = platform.node = own_name
    for name in ("getaddrinfo", "gethostbyname"):
        setattr(socket, name, by_name(getattr(socket, name)))
    for name in ("gethostbyname_ex", "gethostbyaddr"):
        setattr(socket, name, with_entry(getattr(socket, name)))
    for name in ("bind", "connect", "connect_ex", "sendto"):
        setattr(socket.socket, name, by_address(getattr(socket.socket, name)))
