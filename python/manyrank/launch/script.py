"""`manyrank run`: ranks forked from a host that has imported torch and run no op."""

import gc
import importlib
import importlib.util
import os
import socket
import sys
import uuid
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from manyrank import _core, device, extension
from manyrank.launch.job import Job
from manyrank.launch.relay import Relay
from manyrank.settings import NODE_VARIABLE, Settings, published_job

AGENT_STORE_VARIABLE = "TORCHELASTIC_USE_AGENT_STORE"

# What most training scripts import, at once or with their first optimizer step.
PRELOADED = (
    "torch",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.pipelining",
    "torch.distributed.tensor.parallel",
    "torch.distributed.tensor.debug",
)


@dataclass(frozen=True)
class Program:
    target: str
    is_module: bool
    arguments: Sequence[str]

    def module_exists(self) -> bool:
        """Looks for the top package only, since finding more would run the user's code."""
        sys.path.insert(0, os.getcwd())
        try:
            top = self.target.partition(".")[0]
            return bool(top) and importlib.util.find_spec(top) is not None
        except ValueError:
            return False
        finally:
            del sys.path[0]


class ScriptJob(Job):
    def __init__(self, settings: Settings, program: Program, quiet: bool = False) -> None:
        super().__init__(settings)
        self.seats = settings.topology.devices
        self._program = program
        self._quiet = quiet
        self._ranks: dict[int, int] = {}
        self._stdouts: list[Relay] = []
        self._stderrs: list[Relay] = []
        self._store: object = None

    def start(self) -> None:
        if self.seats > 1:
            os.environ.setdefault("OMP_NUM_THREADS", "1")
        extension.ensure_built()
        _preload()
        from torch.distributed import TCPStore

        device.move_to(published_job())

        listener = socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
        port = listener.getsockname()[1]
        os.environ.update(_job_variables(self.settings.topology, port))
        for rank in range(self.seats):
            self._fork(rank, listener)
        gc.enable()
        self.server.start()
        # As under torchrun, the launcher holds the store.
        self._store = TCPStore(
            "127.0.0.1",
            port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )

    def prepare_rank(self, rank: int) -> None:
        """Called in each rank, just before its program."""

    def child_exited(self, pid: int, status: int) -> None:
        self.server.rank_exited(self._ranks[pid], status)

    def conclude(self, report: _core.Report) -> None:
        for relay in (*self._stdouts, *self._stderrs):
            relay.drain()
        # Unended lines are kept apart from what follows them, and otherwise left as they are.
        unended = [relay for relay in self._stdouts if relay.has_partial_line]
        for relay in unended:
            relay.flush(b"" if relay is unended[-1] else b"\n")
        for relay in self._stderrs:
            relay.flush(b"\n")
        for relay in (*self._stdouts, *self._stderrs):
            os.close(relay.source)
        self._store = None

    def _fork(self, rank: int, listener: socket.socket) -> None:
        from manyrank.launch import rank_process

        # A lone rank keeps the terminal, for debuggers and prompts.
        relays = [Relay(1, b"\n"), Relay(2, b"\n\r")] if self.seats > 1 and not self._quiet else []
        host = os.getpid()
        with warnings.catch_warnings():
            # The only other threads are the idle pools of numerical libraries.
            warnings.simplefilter("ignore", DeprecationWarning)
            pid = os.fork()
        if pid == 0:
            _limit_agent_store_to(listener.getsockname()[1])
            listener.close()
            for relay in (*self._stdouts, *self._stderrs, *relays):
                os.close(relay.source)
            os.environ.update(_rank_variables(self.settings.topology, rank))
            sinks = [relay.sink for relay in relays]
            if self._quiet:
                sinks = [os.open(os.devnull, os.O_WRONLY) for _ in range(2)]
            rank_process.live(self._program, rank, host, sinks, self.prepare_rank)
        self._ranks[pid] = rank
        self.children.add(pid)
        for relay, kept in zip(relays, (self._stdouts, self._stderrs), strict=False):
            os.close(relay.sink)
            kept.append(relay)
            self.watch(relay.source, relay.pump)


def _preload() -> None:
    # A collection in a rank would write to every object's page, and so copy it.
    gc.disable()
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()


def _limit_agent_store_to(own_port: int) -> None:
    """A script that names its own port would wait there forever for the launcher's store."""
    rendezvous: Any = sys.modules["torch.distributed.rendezvous"]
    create = rendezvous._create_c10d_store

    def create_store(hostname: str, port: int, *args: Any, **kwargs: Any) -> Any:
        os.environ[AGENT_STORE_VARIABLE] = str(port == own_port)
        return create(hostname, port, *args, **kwargs)

    rendezvous._create_c10d_store = create_store


def _job_variables(topology: _core.Topology, port: int) -> dict[str, str]:
    return {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(topology.devices),
        "ROLE_WORLD_SIZE": str(topology.devices),
        "LOCAL_WORLD_SIZE": str(topology.devices_per_node),
        "GROUP_WORLD_SIZE": str(topology.nodes),
        "ROLE_NAME": "default",
        "TORCHELASTIC_RUN_ID": str(uuid.uuid4()),
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        AGENT_STORE_VARIABLE: "True",
    }


def _rank_variables(topology: _core.Topology, rank: int) -> dict[str, str]:
    node, local_rank = divmod(rank, topology.devices_per_node)
    return {
        "RANK": str(rank),
        "ROLE_RANK": str(rank),
        "LOCAL_RANK": str(local_rank),
        "GROUP_RANK": str(node),
        NODE_VARIABLE: str(node),
    }
