"""The variables under which real NCCL adds in a known order, and takes N ranks on one GPU."""

import os
import re
from pathlib import Path
from typing import Literal

from manyrank.variable_names import ARCH_VARIABLE, LIKE_VARIABLE, ORDER_VARIABLE, RING_VARIABLE

Recipe = Literal["hosts", "shared"]

COMM_VARIABLE = "MANYRANK_COMM"
FIRST_SHARING_VERSION = 23000

PIN = {
    "NCCL_ALGO": "Ring",
    "NCCL_PROTO": "Simple",
    "NCCL_MAX_NCHANNELS": "1",
    # A tuner, and the kernels of symmetric windows, would overrule those three.
    "NCCL_TUNER_PLUGIN": "none",
    "NCCL_WIN_ENABLE": "0",
}
# NCCL applies these minimums after NCCL_MAX_NCHANNELS, so they would overrule it.
MINIMUMS = ("NCCL_MIN_NCHANNELS", "NCCL_MIN_NRINGS", "NCCL_MIN_CTAS")

_ON_ONE_MACHINE = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_RAS_ENABLE": "0",  # it would listen on a fixed port
}
_FAKE_ONLY = (RING_VARIABLE, ARCH_VARIABLE, ORDER_VARIABLE, LIKE_VARIABLE)
_RING_LINE = re.compile(r"NCCL INFO Channel 00/\d+ :((?: +\d+)+) *$", re.MULTILINE)


def pin() -> None:
    os.environ.update(PIN)
    for name in MINIMUMS:
        os.environ.pop(name, None)


def sharing_variables(recipe: Recipe, rank: int) -> dict[str, str]:
    """NCCL refuses two ranks with one GPU on one host, so by default each poses as a host."""
    if recipe == "hosts":
        return _ON_ONE_MACHINE | {"NCCL_HOSTID": f"rank{rank}"}
    return _ON_ONE_MACHINE | {"NCCL_MULTI_RANK_GPU_ENABLE": "1"}


def enter(recipe: Recipe, rank: int) -> None:
    """Call in a rank's process, before it uses NCCL."""
    pin()
    os.environ.update(sharing_variables(recipe, rank) | {COMM_VARIABLE: "nccl"})
    for name in _FAKE_ONLY:  # on an emulated GPU, the fake takes NCCL's place
        os.environ.pop(name, None)


def check_version(recipe: Recipe, version: int) -> None:
    if recipe == "shared" and version < FIRST_SHARING_VERSION:
        raise ValueError(
            f"--recipe shared needs NCCL 2.30 or newer, but this is {name_version(version)}."
            " The default, --recipe hosts, is for any version."
        )


def name_version(code: int) -> str:
    return f"{code // 10000}.{code // 100 % 100}.{code % 100}"


def log_to(file: Path, subjects: str = "INIT") -> None:
    os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS=subjects, NCCL_DEBUG_FILE=str(file))


def rings_in(file: Path) -> list[list[int]]:
    """The first ring of each communicator in which the log's process is rank 0."""
    text = file.read_text(errors="replace") if file.exists() else ""
    return [list(map(int, ranks.split())) for ranks in _RING_LINE.findall(text)]
