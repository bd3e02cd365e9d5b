"""singularity, apptainer and shifter run the command in the user's own environment."""

import os
import re
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from manyrank.cluster.job_folder import JobFolder
from manyrank.submit.grammar import Given, Grammar, last_of_each
from manyrank.submit.programs.call import Call, become
from manyrank.submit.surroundings import (
    assignments,
    behind_own_paths,
    outside_container,
    working_folder,
)

GLOBAL = Grammar("debug,d quiet,q silent,s verbose,v nocolor version config,c=")
EXEC = Grammar(
    """add-caps= allow-setuid app= apply-cgroups= authfile= bind,B= cleanenv,e compat contain,c
    containall,C cpus= cpuset-cpus= cpuset-mems= cwd,pwd= disable-cache dns= docker-login drop-caps=
    env= env-file= fakeroot,f fusemount= home,H= hostname= ipc,i keep-privs memory= mount= net,n
    network= network-args= no-eval no-home no-https no-init no-mount= no-pid no-privs no-umask nv
    nvccli oci overlay,o= passphrase pem-path= pid,p rocm scratch,S= shell,s=
    security= sharens underlay
    unsquash userns,u uts workdir,W= writable,w writable-tmpfs"""
)
SHIFTER = Grammar("image,i= bind,volume,V= module,m= env,e= env-file= cwd,workdir,w? clearenv,E")
PREFIXES = ("SINGULARITY", "APPTAINER")


def main(call: Call) -> int:
    verb, *words = GLOBAL.read(call.words)[1] or [""]
    if verb not in ("exec", "run", "shell"):
        call.folder.notice(f"`{call.name} {verb}` did nothing")
        return 0
    given, rest = EXEC.read(words)
    image, *command = rest or [""]
    command = ["bash", *command] if verb == "shell" else command
    if not command or (verb == "run" and not shutil.which(command[0])):
        raise ValueError("manyrank opens no image, so it needs the command: exec IMAGE COMMAND")
    options = last_of_each(given)
    if not options.keys() & {"nv", "nvccli"} and not _settings("_NV"):
        call.folder.notice(f"without --nv, {call.name} would not give the container the GPUs")
    if options.keys() & {"cleanenv", "containall", "compat"}:
        call.folder.notice(f"{call.name} passed on the variables that it was to leave out")
    _run(call, image, command, given, [*_settings("_BIND"), *_settings("_BINDPATH")])


def shifter(call: Call) -> int:
    given, command = SHIFTER.read(call.words)
    if not command:
        raise ValueError("manyrank opens no image, so it needs the command")
    images = [option.value for option in given if option.name == "image"]
    _run(call, images[-1] if images else "of shifter", command, given, [])


def notice_image(folder: JobFolder, image: str) -> None:
    folder.notice(f"the image {image} was not opened: its command ran in your own environment")


def _run(
    call: Call, image: str, command: Sequence[str], given: Sequence[Given], mounts: list[str]
) -> NoReturn:
    notice_image(call.folder, image)
    mounts += [option.value for option in given if option.name == "bind"]
    folders = outside_container([option.value for option in given if option.name == "cwd"], mounts)
    variables = _variables(given)
    variables = dict(zip(variables, outside_container(variables.values(), mounts), strict=True))
    become(
        outside_container(command, mounts),
        os.environ | behind_own_paths(variables),
        working_folder(folders[-1] if folders else "", call.folder.notice),
    )


def _settings(suffix: str) -> list[str]:
    return list(filter(None, (os.environ.get(prefix + suffix) for prefix in PREFIXES)))


def _variables(given: Sequence[Given]) -> dict[str, str]:
    entries = [
        f"{name.partition('ENV_')[2]}={value}"
        for name, value in os.environ.items()
        if name.startswith(tuple(f"{prefix}ENV_" for prefix in PREFIXES))
    ]
    for option in given:
        if option.name == "env-file":
            entries += shlex.split(Path(option.value).read_text("utf-8-sig"), comments=True)
        elif option.name == "env":
            entries += re.split(r",(?=\w+=)", option.value)
    return assignments(entries)
