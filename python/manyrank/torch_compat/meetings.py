"""Where ranks meet. All nodes are this machine, so only a check shows a wrong address."""

import traceback
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from manyrank.cluster import arrivals, commands, labels, mistakes
from manyrank.cluster.job_folder import submitted_job
from manyrank.job_address import published_job
from manyrank.torch_compat import failures, rank_children
from manyrank.torch_compat.registry import Patches

STORES = Patches("a simulated node's name must mean this machine, and localhost only its own node")

PARAMETERS = ("port", "world_size", "is_master")  # of TCPStore, after the host's name
NODE_KEY = "manyrank/node"
ADVICE = (
    "On a cluster they would wait for good. Give them all the name of the first node, as"
    " MASTER_ADDR or as the launcher's address."
)

# A launcher has said for itself whom it waits for.
is_launcher = False


def node_meant_by(host: str) -> int | None:
    """None for a real address of this machine, which does not tell."""
    if host in labels.OWN_NAMES:
        return published_job().node
    if (node := labels.node_of(host)) is None and submitted_job() and commands.remote_among([host]):
        mistakes.report(
            f"the ranks meet at {host}, which is no node of this job",
            "The scheduler chooses the nodes, so take the name from its list of hosts.",
            _users_site(),
        )
        raise dist.DistNetworkError(f"manyrank contacts no other host, such as {host}")
    return node


@STORES.wrap("torch.distributed.TCPStore.__init__")
def _create_store(
    create: Callable[..., None], store: Any, /, host_name: str, *args: Any, **options: Any
) -> None:
    given = dict(zip(PARAMETERS, args, strict=False)) | options
    nodes = len(labels.node_names())
    node = node_meant_by(host_name) if nodes else None
    address = labels.resolved(host_name)
    if nodes > 1 and node is not None:
        if given.get("port") == rank_children.port_of_hosts_store():
            if node != 0:
                _report_disagreement(host_name)
            node, address = None, labels.address_of(0, nodes)
        elif given.get("is_master") and node != published_job().node:
            mistakes.report(
                f"the ranks meet at {host_name}, but a process on another node takes itself for"
                " rank 0, and waits for them there",
                "On a cluster they would wait for good. Name the node of rank 0, and see that each"
                " task reads its own rank: the job's script sees only that of the first.",
                _users_site(),
            )
    size = 0 if is_launcher else given.get("world_size") or 0
    leave = arrivals.arrive(arrivals.Arrival(str(given.get("port")), size, "a rank", "rank"))
    try:
        create(store, address, *args, **options)
    except RuntimeError as error:
        # Without a size, it is a launcher that only tries whether it is the first.
        is_taken = given.get("world_size") and "already in use" in str(error)
        if nodes > 1 and is_taken and (folder := submitted_job()):
            folder.notice(
                f"port {given.get('port')} was taken. Unlike real nodes, these share ports"
            )
        raise
    finally:
        leave()
    if nodes > 1 and node is not None:
        # The base class's method is not watched, so this use gives the ranks no order.
        first = dist.Store.compare_set(store, NODE_KEY, "", f"{node} {host_name}").decode().split()
        if int(first[0]) != node:
            _report_disagreement(host_name, first[1])


def _report_disagreement(*hosts: str) -> None:
    own = [host for host in hosts if host in labels.OWN_NAMES]
    what = (
        f"ranks on several nodes meet at {own[0]}, which on each node is that node itself"
        if own
        else "the ranks of one launch look for each other on different nodes"
    )
    mistakes.report(what, ADVICE, _users_site())


def _users_site() -> mistakes.Site | None:
    frames = [] if is_launcher else traceback.extract_stack()
    own = [frame for frame in frames if failures.is_users_file(frame.filename)]
    return mistakes.Site(own[-1].filename, own[-1].lineno or 0) if own else None
