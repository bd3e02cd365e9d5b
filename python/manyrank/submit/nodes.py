"""What puts a process on a simulated node, among the cluster's commands."""

import os
import shlex
import shutil
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from manyrank.build.extension import NATIVE
from manyrank.cluster import running_ranks
from manyrank.cluster.job_folder import Allocation, JobFolder
from manyrank.cluster.labels import HOST_VARIABLE, HOSTS_VARIABLE
from manyrank.cluster.mistakes import CALLER_VARIABLE
from manyrank.cluster.variables import PLACES
from manyrank.job_address import (
    NODE_STAND_INS,
    STAND_IN_PROGRAMS,
    STAND_INS,
    JobAddress,
    published_job,
)
from manyrank.submit.surroundings import SEARCH_PATHS

PROGRAM = Path(__file__).with_name("bin") / "program"
# It is run by its path. With -m, a user's random.py in the present folder would be imported.
MAIN = Path(__file__).with_name("programs") / "__main__.py"
LIBRARY = NATIVE / "libmanyrank_nodes.so"
# Scripts call these by their whole paths too.
SYSTEM_COMMANDS = ("/sbin/ip", "/usr/sbin/ip", "/sbin/ifconfig", "/usr/sbin/ifconfig")


def own_command(*words: str) -> list[str]:
    return [sys.executable, str(MAIN), *words]


def install_commands(folder: JobFolder, names: Iterable[str]) -> None:
    """Puts them on this process's PATH."""
    (programs := folder.path / "bin").mkdir()
    for name in names:
        (programs / name).symlink_to(PROGRAM)
    (folder.path / "program.py").symlink_to(MAIN)
    os.environ["PATH"] = _with_first([str(programs)], "PATH", os.environ)


def prepare(folder: JobFolder, on_gpu: bool) -> None:
    """For environment_on(). Call in the job's host, after install_commands()."""
    # The loader cannot preload from a path with a space, which the package's may have.
    (folder.path / LIBRARY.name).symlink_to(LIBRARY)
    paths = {path.name: path for path in (folder.path / "bin").iterdir()}
    paths |= {name: paths[os.path.basename(name)] for name in SYSTEM_COMMANDS}
    paths |= {} if on_gpu else {path.name: path for path in Path(STAND_IN_PROGRAMS).iterdir()}
    # In bash a function comes before PATH, which a script may change. It also knows its caller.
    caller = f'{CALLER_VARIABLE}="${{BASH_LINENO[0]-}}:${{BASH_SOURCE[1]-}}"'
    lines = [f"source {shlex.quote(os.environ.get('BASH_ENV') or os.devnull)}"]
    lines += [f'{name}() {{ {caller} {shlex.quote(str(paths[name]))} "$@"; }}' for name in paths]
    (folder.path / "functions.sh").write_bytes(os.fsencode("\n".join(lines)))
    folder.add("login", dict(os.environ))


def real_command(name: str) -> str | None:
    """The first on PATH that is no job's stand-in."""
    found = filter(None, (shutil.which(name, path=folder) for folder in os.get_exec_path()))
    return next((path for path in found if not PROGRAM.samefile(path)), None)


def as_after_login(folder: JobFolder) -> dict[str, str | None]:
    """Undoes what the scheduler and the script have set, since ssh passes none of it on."""
    login = folder.notes("login")[0]
    kept = ("MANYRANK_", "LD_PRELOAD", "OMPI_MCA_", *SEARCH_PATHS)
    return {name: login.get(name) for name in os.environ if not name.startswith(kept)}


def environment_on(
    node: int,
    variables: Mapping[str, str | None],
    folder: JobFolder,
    allocation: Allocation,
    may_hold_ranks: bool = True,
) -> dict[str, str]:
    """This process's own with `variables`, and with manyrank's paths, which a script may reset."""
    job, host = published_job(), allocation.hosts[node]
    if job.on_gpu:
        variables = {**variables, "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES")}
    own = {name: value for name, value in {**os.environ, **variables}.items() if value is not None}
    own.setdefault(HOSTS_VARIABLE, ",".join(one.name for one in allocation.hosts))
    own.setdefault("PYTHONUNBUFFERED", "1")  # so that a rank that is ended has lost no output
    paths = [str(folder.path / "bin"), *[STAND_IN_PROGRAMS] * (not job.on_gpu)]
    preloads = own.get("LD_PRELOAD", "").replace(" ", ":").split(":")
    preloads.append(str(folder.path / LIBRARY.name))
    if not running_ranks.are_all_running():
        is_absent = _is_absent(node, variables, allocation, may_hold_ranks)
        own["PYTHONPATH"] = running_ranks.python_path(own.get("PYTHONPATH", ""), is_absent)
    return own | {
        **JobAddress(job.server, host.devices, node, job.on_gpu).variables(),
        HOST_VARIABLE: host.name,
        "PATH": _with_first(paths, "PATH", own),
        "PYTHONPATH": _with_first([STAND_INS, NODE_STAND_INS], "PYTHONPATH", own),
        "LD_PRELOAD": ":".join(filter(None, dict.fromkeys(preloads))),
        "BASH_ENV": str(folder.path / "functions.sh"),
        "SLURM_CONF": os.devnull,  # a real Slurm command then finds no cluster, and seeks none
    }


def _is_absent(
    node: int, variables: Mapping[str, str | None], allocation: Allocation, may_hold_ranks: bool
) -> bool:
    """Whether a dry run leaves out the task's rank, or all of its node if it is no rank itself."""
    if not may_hold_ranks:
        return False
    sizes = [host.devices for host in allocation.hosts]
    for rank, size, local in PLACES:
        # A Kubeflow pod has the job's size too, but its own index as its rank.
        if (
            variables.get(size) == str(sum(sizes))
            and local in variables
            and (own := variables.get(rank))
        ):
            return not running_ranks.among([int(own)])
    return not running_ranks.among(range(sum(sizes[:node]), sum(sizes[: node + 1])))


def _with_first(folders: list[str], name: str, variables: Mapping[str, str]) -> str:
    rest = variables[name].split(os.pathsep) if variables.get(name) else []
    return os.pathsep.join(dict.fromkeys([*folders, *rest]))
