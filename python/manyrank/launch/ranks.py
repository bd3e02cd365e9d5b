"""A job whose ranks are forked from a host process that has imported torch and run no op."""

import functools
import gc
import importlib
import os
import socket
import sys
import warnings
import weakref
from abc import abstractmethod
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

from manyrank import _core, torch_compat
from manyrank.build import extension
from manyrank.cluster import running_ranks
from manyrank.cluster.hosts import Host
from manyrank.cluster.labels import HOST_VARIABLE, HOSTS_VARIABLE, address_of
from manyrank.cluster.variables import Launch, forget_launchers
from manyrank.gpu import card, real_nccl
from manyrank.job_address import JobAddress, published_job
from manyrank.launch import hash_seeds
from manyrank.launch.job import Job
from manyrank.launch.rank_logs import RankLogs
from manyrank.launch.rank_setup import RankSetup
from manyrank.launch.relay import Relay, Writer, writer_to
from manyrank.launch.settings import Settings, UsageError, usage_errors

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
# A process that has used a real GPU's driver cannot fork ranks, and the other modules may use it.
PRELOADED_ON_GPU = (PRELOADED[0], PRELOADED[-1])


class RanksJob(Job):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.forked_ranks = settings.ranks
        self._ranks: dict[int, list[int]] = {}
        self._stdouts: list[Relay] = []
        self._stderrs: list[Relay] = []
        self._writers: dict[tuple[int, int], Writer | None] = {}  # by rank and descriptor
        self._store: object = None
        self._interpreters: Sequence[hash_seeds.Interpreter] = ()  # by rank, if they fork the ranks
        self._write_errors: list[OSError] = []
        self._logs = RankLogs(settings.logs, self._write_errors.append)

    @abstractmethod
    def run_rank(self, rank: int) -> int:
        """The rank's program. Returns its exit status."""

    def writer_for(self, rank: int, fd: int) -> Writer | None:
        """Where a rank's output goes. A lone rank keeps the terminal, for its prompts."""
        return writer_to(fd, self._write_errors.append) if self.forked_ranks > 1 else None

    def terminal(self) -> tuple[int, int]:
        """The input and output for breakpoint().

        Called in the child before output is redirected.
        """
        return 0, os.dup(1)

    def descriptors_for(self, rank: int) -> list[int]:
        """Those of the host that the rank uses, besides its outputs."""
        return [0, 1, 2]

    def __getstate__(self) -> dict[str, Any]:
        """What another interpreter needs to fork this job's ranks. Subclasses add their part."""
        settings, controls = self.settings, self.settings.controls
        plain = {
            name: getattr(settings, name)
            for name in "ranks threads recipe launcher preload".split()
        }
        order = SimpleNamespace(
            **{name: getattr(controls, name) for name in "on_gpu serial seed dry_run".split()}
        )
        return {"settings": SimpleNamespace(controls=order, **plain)}

    def uses_virtual_devices(self) -> bool:
        return not self.settings.controls.on_gpu

    def load_torch(self) -> None:
        if not torch_compat.is_installed():
            extension.ensure_built()
        job = published_job()
        torch_compat.state.ranks_connect = True
        preload(*PRELOADED_ON_GPU if job.is_on_real_card else PRELOADED)
        from manyrank.torch_compat import installation

        # The engine is not serving yet, so a module that used a device would wait for it forever.
        installation.move_to(JobAddress("", job.devices, job.node, job.on_gpu))
        _preload_for_user(self.settings.preload)
        installation.move_to(job)
        if self.settings.recipe and job.is_on_real_card:
            major, minor, patch, *_ = sys.modules["torch"].cuda.nccl.version()
            with usage_errors():
                real_nccl.check_version(self.settings.recipe, major * 10000 + minor * 100 + patch)

    def start(self) -> None:
        if self.forked_ranks > 1:
            os.environ.setdefault("OMP_NUM_THREADS", "1")
        forget_launchers()
        if self.uses_virtual_devices():
            os.environ.pop(card.VISIBLE_VARIABLE, None)  # it is about this machine's real GPUs
        if self.settings.varies_hash_seeds and self.forked_ranks > 1:
            if self.uses_virtual_devices():
                extension.ensure_built()
            controls = self.settings.controls
            self._interpreters = hash_seeds.interpreters_for(
                self.forked_ranks, controls.seed, controls.on_gpu
            )
        self.load_torch()
        from torch.distributed import TCPStore

        address = address_of(0, self.settings.topology.nodes)
        listener = socket.create_server((address, 0), backlog=socket.SOMAXCONN)
        port = listener.getsockname()[1]
        hosts = _hosts_of(self.settings)
        everyone = _rank_setups(self.settings, self.server.address, port)
        try:
            self._route_output(everyone)
        except OSError as error:
            raise UsageError(f"cannot write logs to {self._logs.root}: {error.strerror}") from None
        for setups in [everyone] if self.settings.threads else [[setup] for setup in everyone]:
            self._fork(setups, hosts[setups[0].address.node].ranks, listener)
        for rank in set(range(self.forked_ranks)) - {setup.rank for setup in everyone}:
            self.server.rank_exited(rank, 0)
        gc.enable()
        self.server.start()
        # As under torchrun, the launcher holds the store.
        self._store = TCPStore(
            address,
            port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )

    def child_exited(self, pid: int, status: int) -> None:
        for rank in self._ranks[pid]:
            if self.settings.threads and status == 0:
                # Each thread reports its own exit. One that has not was ended by another's
                # os._exit().
                self.server.rank_vanished(rank)
            else:
                self.server.rank_exited(rank, status)

    def conclude(self, report: _core.Report) -> None:
        for relay in (*self._stdouts, *self._stderrs):
            relay.drain()
        # A last line without a newline gets one only if more output follows it.
        unended = [relay for relay in self._stdouts if relay.has_partial_line]
        for relay in unended:
            relay.flush(b"" if relay is unended[-1] else b"\n")
        for relay in self._stderrs:
            relay.flush(b"\n")
        for relay in (*self._stdouts, *self._stderrs):
            os.close(relay.source)
        self._store = None
        self._logs.close()
        if self._logs.root != self.settings.logs.folder:
            report.add_notice(os.fsencode(f"the ranks' output is in {self._logs.root}"))
        if self._write_errors:
            report.lost_output = True
            report.add_notice(f"cannot write the ranks' output: {self._write_errors[0].strerror}")
        if self.settings.recipe:
            report.add_notice("over real NCCL, no call is checked")

    def _route_output(self, setups: list[RankSetup]) -> None:
        """The options for logs are torchrun's, so they count ranks as it does."""
        settings = self.settings
        hosts = _hosts_of(settings)
        launch = Launch("torchrun", hosts, 0, settings.launch)
        for setup in setups:
            host = hosts[setup.address.node].name
            if settings.launcher == "torchrun":
                variables = setup.variables
                variables["TORCHELASTIC_ERROR_FILE"] = self._logs.error_file(variables)
            else:
                variables = launch.variables(setup.rank)
            for fd in (1, 2):
                terminal = self.writer_for(setup.rank, fd)
                self._writers[setup.rank, fd] = self._logs.writer(variables, host, fd, terminal)

    def _fork(self, setups: list[RankSetup], ranks_on_node: int, listener: socket.socket) -> None:
        """Starts one process for these ranks. There are several if the ranks are threads."""
        relays = []
        for setup in setups:
            for fd, ends, kept in ((1, b"\n", self._stdouts), (2, b"\n\r", self._stderrs)):
                if write := self._writers[setup.rank, fd]:
                    relays.append(Relay(write, ends))
                    kept.append(relays[-1])
                    setup.sinks[fd] = relays[-1].sink
        port = listener.getsockname()[1]
        live = functools.partial(self._live, setups, ranks_on_node, port, os.getpid())
        if self._interpreters:
            rank = setups[0].rank
            descriptors = [*self.descriptors_for(rank), *setups[0].sinks.values()]
            pid = self._interpreters[rank].fork(self.load_torch, live, descriptors)
        else:
            with warnings.catch_warnings():
                # The only other threads are the idle pools of numerical libraries.
                warnings.simplefilter("ignore", DeprecationWarning)
                pid = os.fork()
        if pid == 0:
            listener.close()
            for relay in (*self._stdouts, *self._stderrs):
                os.close(relay.source)
            live()
        self._ranks[pid] = [setup.rank for setup in setups]
        self.children.add(pid)
        for relay in relays:
            os.close(relay.sink)
            self.watch(relay.source, relay.pump)

    def _live(self, setups: list[RankSetup], ranks_on_node: int, port: int, host: int) -> NoReturn:
        from manyrank.launch import rank_process
        from manyrank.torch_compat import rank_children

        rank_children.become_parent(port, ranks_on_node)
        rank_children.supply_master(port, self.settings.launcher)
        rank_process.live(self, setups, host)


def preload(*names: str) -> None:
    # A garbage collection in a rank would write to every object, and so copy all shared pages.
    gc.disable()
    if missing := [name for name in names if name not in sys.modules]:
        for name in missing:
            importlib.import_module(name)
        # Each rank would spend most of a short test unregistering torch's ops as it exits.
        for finalizer in weakref.finalize._registry:  # type: ignore[attr-defined]
            finalizer.atexit = False
        gc.freeze()


def _preload_for_user(names: Sequence[str]) -> None:
    for name in names:
        try:
            preload(name)
        except Exception as error:
            raise UsageError(
                f"cannot preload {name!r}, which must be installed, and must not use a GPU when it"
                f" is imported: {type(error).__name__}: {error}"
            ) from None


def _hosts_of(settings: Settings) -> Sequence[Host]:
    nodes, size = settings.topology.nodes, settings.topology.devices_per_node
    return settings.hosts or [Host(f"node{node}", size, size) for node in range(nodes)]


def _rank_setups(settings: Settings, server: str, port: int) -> list[RankSetup]:
    hosts = _hosts_of(settings)
    launch, every = Launch(settings.launcher, hosts, port, settings.launch), []
    placements = launch.placements
    for rank in running_ranks.among(range(len(placements))):
        node, _ = placements[rank]
        address = JobAddress(server, hosts[node].devices, node, settings.controls.on_gpu)
        own = launch.variables(rank) | address.variables()
        if settings.hosts or settings.launcher != "torchrun":
            own[HOST_VARIABLE] = hosts[node].name
        if HOST_VARIABLE in own or len(hosts) > 1:
            own[HOSTS_VARIABLE] = ",".join(host.name for host in hosts)
        if settings.controls.on_gpu:
            own.pop(card.VISIBLE_VARIABLE, None)
        every.append(RankSetup(rank, address, own))
    return every
