"""What puts a process on a simulated node, among the cluster's commands."""

import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

from manyrank.build.extension import NATIVE
from manyrank.cluster.job_folder import Allocation, JobFolder
from manyrank.cluster.labels import HOST_VARIABLE, HOSTS_VARIABLE
from manyrank.cluster.mistakes import CALLER_VARIABLE
from manyrank.job_address import STAND_IN_PROGRAMS, STAND_INS, JobAddress, published_job

PROGRAM = Path(__file__).with_name("bin") / "program"
LIBRARY = NATIVE / "libmanyrank_nodes.so"
# In bash a function comes before PATH, to which a script may add the real commands. It also knows
# its caller's line.
FUNCTION = (
    f'() {{ {CALLER_VARIABLE}="${{BASH_LINENO[0]-}}:${{BASH_SOURCE[1]-}}"'
    ' "$MANYRANK_FOLDER/bin/NAME" "$@"; }'
)


def install_commands(folder: JobFolder, names: Iterable[str]) -> None:
    """Puts them on this process's PATH."""
    (programs := folder.path / "bin").mkdir()
    for name in names:
        (programs / name).symlink_to(PROGRAM)
    # The loader cannot preload from a path with a space, which the package's may have.
    (folder.path / LIBRARY.name).symlink_to(LIBRARY)
    os.environ["PATH"] = _with_first([str(programs)], "PATH", os.environ)


def real_command(name: str, folder: JobFolder | None) -> str | None:
    others = [one for one in os.get_exec_path() if not folder or one != str(folder.path / "bin")]
    return shutil.which(name, path=os.pathsep.join(others))


def environment_on(
    node: int, variables: Mapping[str, str | None], folder: JobFolder, allocation: Allocation
) -> dict[str, str]:
    """This process's own with `variables`, and with manyrank's paths, which a script may reset."""
    job, host = published_job(), allocation.hosts[node]
    if job.on_gpu:
        variables = {**variables, "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES")}
    own = {name: value for name, value in {**os.environ, **variables}.items() if value is not None}
    programs = folder.path / "bin"
    own |= {f"BASH_FUNC_{name}%%": FUNCTION.replace("NAME", name) for name in os.listdir(programs)}
    own.setdefault(HOSTS_VARIABLE, ",".join(one.name for one in allocation.hosts))
    own.setdefault("PYTHONUNBUFFERED", "1")  # so that a rank that is ended has lost no output
    paths = [str(programs), *[STAND_IN_PROGRAMS] * (not job.on_gpu)]
    preloads = [
        *own.get("LD_PRELOAD", "").replace(" ", ":").split(":"),
        str(folder.path / LIBRARY.name),
    ]
    return own | {
        **JobAddress(job.server, host.devices, node, job.on_gpu).variables(),
        HOST_VARIABLE: host.name,
        "PATH": _with_first(paths, "PATH", own),
        "PYTHONPATH": _with_first([STAND_INS], "PYTHONPATH", own),
        "LD_PRELOAD": ":".join(filter(None, dict.fromkeys(preloads))),
    }


def _with_first(folders: list[str], name: str, variables: Mapping[str, str]) -> str:
    rest = variables[name].split(os.pathsep) if variables.get(name) else []
    return os.pathsep.join(dict.fromkeys([*folders, *rest]))
