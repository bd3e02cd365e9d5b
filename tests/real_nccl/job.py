"""Runs groups of calls on the real library, with a process for each node."""

import contextlib
import pickle
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

from tests.real_nccl.machines import Machine

ROOT = Path(__file__).parents[2]
ALL_SUBSYSTEMS = "INIT,ENV,GRAPH,TUNING,COLL"
PATIENCE_SECONDS = 120


@dataclass
class Job:
    """What has come of one."""

    machine: Machine
    groups: list
    logs: Path  # a folder, with a file for each node
    channels: dict  # by split and rank; see Library.channels_of()
    works: list  # rank 0's, for each call of each group; see works_of()

    def rings(self, members, split=None):
        return [list(channel["ring"]) for channel in self.channels[split, members[0]]]

    def trees(self, members, split=None):
        """Each rank's children, for each channel."""
        by_rank = [[one["children"] for one in self.channels[split, rank]] for rank in members]
        return [list(children) for children in zip(*by_rank, strict=True)]

    def log_text(self):
        return "".join(path.read_text() for path in sorted(self.logs.iterdir()))


def run_job(paths, folder, machine, groups, splits=(), **variables):
    """`paths` are those of the library and of no_gpu.cpp's. `variables` are NCCL's."""
    (logs := folder / "logs").mkdir(parents=True)
    common = machine.variables(folder) | {
        "NCCL_DEBUG": "INFO",
        "NCCL_DEBUG_SUBSYS": ALL_SUBSYSTEMS,
        "NCCL_CUMEM_ENABLE": "0",
        "NCCL_CUMEM_HOST_ENABLE": "0",
    }
    with contextlib.ExitStack() as stack:
        errors = stack.enter_context((folder / "errors").open("w"))
        nodes = []
        for index in range(machine.nodes):
            own = {"NCCL_HOSTID": f"node{index}", "NCCL_DEBUG_FILE": str(logs / f"{index}.log")}
            nodes.append(stack.enter_context(_start(common | own | variables, errors)))
            stack.callback(nodes[-1].kill)
        watchdog = threading.Timer(PATIENCE_SECONDS, lambda: [node.kill() for node in nodes])
        watchdog.start()
        stack.callback(watchdog.cancel)
        try:
            for index, node in enumerate(nodes):
                _send(node, (paths, machine, index, splits, groups))
            unique_id = pickle.load(nodes[0].stdout)
            for node in nodes:
                _send(node, unique_id)
            results = [pickle.load(node.stdout) for node in nodes]
        except (EOFError, BrokenPipeError):
            text = (folder / "errors").read_text()
            raise RuntimeError(f"the real NCCL failed or hung; see {logs}\n{text}") from None
    channels = {key: value for own, _ in results for key, value in own.items()}
    return Job(machine, groups, logs, channels, results[0][1])


def _start(variables, errors):
    command = [sys.executable, "-m", "tests.real_nccl.node"]
    pipe = subprocess.PIPE
    return subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=errors, cwd=ROOT, env=variables
    )


def _send(node, value):
    pickle.dump(value, node.stdin)
    node.stdin.flush()
