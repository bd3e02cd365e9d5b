"""Real launchers' command lines, under `manyrank exec`."""

import os
import re
import shlex
import socket
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from manyrank.cluster import hosts

# By program: which launcher it is most like, and its options for a list of hosts and for a file.
_MPI = (
    "mpirun",
    "-H -host --host -hosts --hosts",
    "-hostfile --hostfile -machinefile --machinefile",
)
HOST_OPTIONS = {
    "mpirun": _MPI,
    "mpiexec": _MPI,
    "horovodrun": ("horovodrun", "-H --hosts", "-hostfile --hostfile"),
    "srun": ("srun", "-w --nodelist", "-F --nodefile"),
    "deepspeed": ("torchrun", "", "-H --hostfile"),
}
# torchrun's and accelerate's ways to name the first node.
MASTER_OPTIONS = "--master-addr --rdzv-endpoint --main-process-ip"
COUNT_OPTIONS = {
    "-np": "-n",
    "--np": "-n",
    "-n": "-n",
    "--ntasks": "-n",
    "--num-proc": "-n",
    "--num-processes": "-n",
    "--ntasks-per-node": "--nproc-per-node",
    "--nproc-per-node": "--nproc-per-node",
    "--nnodes": "--nnodes",
    "--num-machines": "--nnodes",
}
LAUNCHER_PACKAGES = ("deepspeed.launcher.", "accelerate.commands.")
# Open MPI 4 accepts these with one dash. Some builds of 5 would take them for the program.
_ONE_DASH = ("-bind-to", "-map-by", "-rank-by")


def prepare(words: Sequence[str]) -> list[str]:
    """Returns the command to run. Raises ValueError if it would leave this machine."""
    start = _start_of_launcher(words)
    if start is None:
        return list(words)
    end = next((i for i in range(start + 1, len(words)) if _starts_program(words[i])), len(words))
    _refuse_remote_hosts(_launcher_of(words[start]), words[start + 1 : end], words[end:])
    if _launcher_of(words[start]) not in ("mpirun", "mpiexec"):
        return list(words)
    return ["-" * (start < i < end and word in _ONE_DASH) + word for i, word in enumerate(words)]


def is_one_launch(words: Sequence[str]) -> bool:
    """Whether the command is a launcher, which starts one script and has nothing to go on with."""
    start = _start_of_launcher(words)
    return start is not None and not any("pytest" in word for word in words[:start])


def is_python_launcher(words: Sequence[str]) -> bool:
    """Whether this command line of Python's runs a launcher, and not a script."""
    program = next((word for word in words[1:] if not word.startswith("-")), "")
    return bool(_launcher_of(program)) or program.startswith(LAUNCHER_PACKAGES)


def settle_open_mpi(scratch: Path) -> None:
    """Lets Open MPI start more ranks than there are cores, and keeps its files in `scratch`.

    A machine with N GPUs would have N cores, and an mpirun that is killed leaves its files behind.
    Of each pair, one variable is for Open MPI 4 and one for 5.
    """
    os.environ.setdefault("OMPI_MCA_rmaps_base_oversubscribe", "1")
    os.environ.setdefault("PRTE_MCA_rmaps_default_mapping_policy", "slot:oversubscribe")
    for name in (
        "OMPI_MCA_btl_vader_backing_directory OMPI_MCA_btl_sm_backing_directory"
        " OMPI_MCA_orte_tmpdir_base PRTE_MCA_prte_tmpdir_base"
    ).split():
        os.environ.setdefault(name, str(scratch))


def _start_of_launcher(words: Sequence[str]) -> int | None:
    start = next((i for i, word in enumerate(words) if _launcher_of(word)), None)
    return None if any(word.endswith((".py", ".sh")) for word in words[:start]) else start


def _launcher_of(word: str) -> str:
    name = os.path.basename(word)
    if name in ("torchrun", "accelerate", "torch.distributed.run", "torch.distributed.launch"):
        return "torchrun"
    return (
        name.partition(".")[0]
        if re.fullmatch(rf"({'|'.join(HOST_OPTIONS)})(\.openmpi)?", name)
        else ""
    )


def _starts_program(word: str) -> bool:
    return bool(re.fullmatch(r"python[\d.]*|.*\.(py|sh)", os.path.basename(word))) or (
        "/" in word and os.path.isfile(word) and os.access(word, os.X_OK) and _is_program(word)
    )


def _is_program(path: str) -> bool:
    with open(path, "rb") as file:
        return file.read(4).startswith((b"#!", b"\x7fELF"))


def _options_of(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    for word, after in zip(words, [*words[1:], ""], strict=False):
        name, equals, value = word.partition("=")
        if word.startswith("-"):
            yield name.replace("_", "-"), value if equals else after


def remote_among(names: Sequence[str]) -> list[str]:
    own = socket.gethostname()
    here = {"", "localhost", "0.0.0.0", "::1", own, own.partition(".")[0]}
    here |= {one.address for found in psutil.net_if_addrs().values() for one in found}
    return [name for name in names if not (name in here or re.fullmatch(r"127(\.\d+){3}", name))]


def _refuse_remote_hosts(launcher: str, options: Sequence[str], program: Sequence[str]) -> None:
    like, for_list, for_file = HOST_OPTIONS.get(launcher, ("torchrun", "", ""))
    names, matching, settings = [], [], []
    for name, value in _options_of(options):
        if name in for_list.split():
            names += [host for host, _ in hosts.read_list(value)]
            matching += ["-H", value]
        elif name in for_file.split() and os.path.exists(value):
            names += [host for host, _ in hosts.read_file(Path(value))]
            matching += ["--hostfile", value]
        elif name in MASTER_OPTIONS.split():
            names.append(re.sub(r"(?<!:):\d+$", "", value).strip("[]"))
        elif name in COUNT_OPTIONS and value.isdecimal():
            matching += [COUNT_OPTIONS[name], value]
        elif name == "-x" and re.match(r"\w+=", value):
            variable, _, text = value.partition("=")
            settings.append(f"{variable}={shlex.quote(text)}")
    if remote := remote_among(names):
        script = [
            word
            for index, word in enumerate(program)
            if index or not re.match(r"(.*/)?python[\d.]*$", word)
        ]
        script = script[1:] if script[:1] == ["-u"] else script
        command = shlex.join(["manyrank", "run", *matching, "--as", like, *(script or ["SCRIPT"])])
        raise ValueError(
            f"this command names the host {remote[0]}, but `manyrank exec` is one machine, and"
            " contacts no other. This plays those hosts here:\n\n  "
            + " ".join([*settings, command])
        )
