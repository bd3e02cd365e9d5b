"""Makes the host name of every simulated node resolve to this machine, within a rank."""

import functools
import os
import platform
import socket
from collections.abc import Callable
from typing import Any

# The name of this rank's node, and the names of all nodes with commas between them.
HOST_VARIABLE = "MANYRANK_HOST"
HOSTS_VARIABLE = "MANYRANK_HOSTS"
LOOPBACK = "127.0.0.1"


def resolved(name: Any) -> Any:
    """The loopback address for a node's full or short name. Anything else comes back as it is."""
    labels = os.environ.get(HOSTS_VARIABLE, "").lower().split(",")
    short = [label.partition(".")[0] for label in labels if not label[:1].isdecimal()]
    return LOOPBACK if isinstance(name, str) and name and name.lower() in labels + short else name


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

    socket.gethostname = platform.node = own_name
    qualify = socket.getfqdn
    socket.getfqdn = lambda name="": (
        (name or own_name()) if resolved(name or own_name()) == LOOPBACK else qualify(name)
    )
    for name in ("getaddrinfo", "gethostbyname", "gethostbyname_ex", "gethostbyaddr"):
        setattr(socket, name, by_name(getattr(socket, name)))
    for name in ("bind", "connect", "connect_ex", "sendto"):
        setattr(socket.socket, name, by_address(getattr(socket.socket, name)))
