"""A job whose ranks are forked from a host that has imported torch and run no op."""

import gc
import importlib
import os
import socket
import sys
import uuid
import warnings
import weakref
from abc import abstractmethod
from typing import Any

from manyrank import _core, device, extension, real_nccl
from manyrank.launch.job import Job
from manyrank.launch.relay import Relay, Writer, writer_to
from manyrank.settings import NODE_VARIABLE, Settings, UsageError, published_job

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
    "manyrank.launch.rank_process",
)
# A process that has touched a real GPU's driver cannot fork ranks, and the others may.
PRELOADED_ON_GPU = (PRELOADED[0], PRELOADED[-1])


class RanksJob(Job):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.seats = settings.topology.devices
        self._ranks: dict[int, list[int]] = {}
        self._stdouts: list[Relay] = []
        self._stderrs: list[Relay] = []
        self._store: object = None

    @abstractmethod
    def run_rank(self, rank: int) -> int:
        """The rank's program. Returns its exit status."""

    def writer_for(self, rank: int, fd: int) -> Writer | None:
        """Where a rank's output goes. A lone rank keeps the terminal, for its prompts."""
        return writer_to(fd) if self.seats > 1 else None

    def terminal(self) -> tuple[int, int]:
        """The descriptors of a debugger. Called in the child, before its output is moved."""
        return 0, os.dup(1)

    def load_torch(self) -> None:
        if not device.is_installed():
            extension.ensure_built()
        job = published_job()
        device.ranks_connect = True
        preload(*PRELOADED_ON_GPU if job.is_on_real_card else PRELOADED)
        device.move_to(job)
        if self.settings.recipe and job.is_on_real_card:
            major, minor, patch, *_ = sys.modules["torch"].cuda.nccl.version()
            try:
                real_nccl.check_version(self.settings.recipe, major * 10000 + minor * 100 + patch)
            except ValueError as error:
                raise UsageError(str(error)) from None

    def start(self) -> None:
        if self.seats > 1:
            os.environ.setdefault("OMP_NUM_THREADS", "1")
        self.load_torch()
        from torch.distributed import TCPStore

        listener = socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
        port = listener.getsockname()[1]
        os.environ.update(_job_variables(self.settings.topology, port))
        everyone = list(range(self.seats))
        for ranks in [everyone] if self.settings.threads else [[rank] for rank in everyone]:
            self._fork(ranks, listener)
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

    def child_exited(self, pid: int, status: int) -> None:
        for rank in self._ranks[pid]:
            self.server.rank_exited(rank, status)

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
        if self.settings.recipe:
            report.add_notice("over real NCCL, no call is checked")

    def _fork(self, ranks: list[int], listener: socket.socket) -> None:
        from manyrank.launch import rank_process

        seats, relays = [], []
        for rank in ranks:
            sinks = {}
            for fd, ends, kept in ((1, b"\n", self._stdouts), (2, b"\n\r", self._stderrs)):
                if write := self.writer_for(rank, fd):
                    relays.append(Relay(write, ends))
                    kept.append(relays[-1])
                    sinks[fd] = relays[-1].sink
            seats.append(
                rank_process.Seat(rank, _rank_variables(self.settings.topology, rank), sinks)
            )
        host = os.getpid()
        with warnings.catch_warnings():
            # The only other threads are the idle pools of numerical libraries.
            warnings.simplefilter("ignore", DeprecationWarning)
            pid = os.fork()
        if pid == 0:
            _limit_agent_store_to(listener.getsockname()[1])
            listener.close()
            for relay in (*self._stdouts, *self._stderrs):
                os.close(relay.source)
            rank_process.live(self, seats, host)
        self._ranks[pid] = ranks
        self.children.add(pid)
        for relay in relays:
            os.close(relay.sink)
            self.watch(relay.source, relay.pump)


def preload(*names: str) -> None:
    # A collection in a rank would write to every object's page, and so copy it.
    gc.disable()
    if missing := [name for name in names if name not in sys.modules]:
        for name in missing:
            importlib.import_module(name)
        # Each rank would spend most of a short test unregistering torch's ops as it exits.
        for finalizer in weakref.finalize._registry:  # type: ignore[attr-defined]
            finalizer.atexit = False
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
