"""singularity and apptainer run the command in the user's own environment."""

import os
import re
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

from manyrank.cluster.job_folder import JobFolder
from manyrank.submit.grammar import Given, Grammar, last_of_each
from manyrank.submit.programs.call import Call, become

GLOBAL = Grammar("debug,d quiet,q silent,s verbose,v nocolor version config,c=")
EXEC = Grammar(
    """add-caps= allow-setuid app= apply-cgroups= authfile= bind,B= cleanenv,e compat contain,c
    containall,C cpus= cpuset-cpus= cpuset-mems= cwd,pwd= disable-cache dns= docker-login drop-caps=
    env= env-file= fakeroot,f fusemount= home,H= hostname= ipc,i keep-privs memory= mount= net,n
    network= network-args= no-eval no-home no-https no-init no-mount= no-pid no-privs no-umask nv
    nvccli oci overlay,o= passphrase pem-path= pid,p rocm scratch,S= security= sharens underlay
    unsquash userns,u uts workdir,W= writable,w writable-tmpfs"""
)
PREFIXES = ("SINGULARITY", "APPTAINER")


def main(call: Call) -> int:
    verb, *words = GLOBAL.read(call.words)[1] or [""]
    if verb not in ("exec", "run"):
        call.folder.notice(f"`{call.name} {verb}` did nothing")
        return 0
    given, rest = EXEC.read(words)
    options = last_of_each(given)
    if len(rest) < 2 or rest[1].startswith("-"):
        raise ValueError("manyrank opens no image, so it needs the command: exec IMAGE COMMAND")
    notice_image(call.folder, rest[0])
    if not options.keys() & {"nv", "nvccli"} and not _settings("_NV"):
        call.folder.notice(f"without --nv, {call.name} would not give the container the GPUs")
    specs = [*_settings("_BIND"), *_settings("_BINDPATH")]
    specs += [option.value for option in given if option.name == "bind"]
    folder = outside([options["cwd"].value], specs)[0] if "cwd" in options else ""
    variables = _variables(given)
    variables = dict(zip(variables, outside(variables.values(), specs), strict=True))
    # These are paths in the image, and would hide the user's own environment.
    for name in variables.keys() & {"PATH", "PYTHONPATH", "LD_LIBRARY_PATH"} & set(os.environ):
        variables[name] = os.environ[name] + os.pathsep + variables[name]
    become(
        outside(rest[1:], specs), os.environ | variables, folder if os.path.isdir(folder) else ""
    )


def notice_image(folder: JobFolder, image: str) -> None:
    folder.notice(f"the image {image} was not opened: its command ran in your own environment")


def outside(words: Iterable[str], mounts: Sequence[str]) -> list[str]:
    """Rewrites each word that is a path under a mount, alone or after "=". A mount is FROM:TO."""
    pairs = [spec.split(":") for specs in mounts for spec in specs.split(",")]
    sources = {pair[1].rstrip("/"): os.path.abspath(pair[0]) for pair in pairs if pair[1:]}
    if not (targets := sorted(filter(None, sources), key=len, reverse=True)):
        return list(words)
    path = re.compile(rf"^([-\w.]+=)?({'|'.join(map(re.escape, targets))})(?=/|$)")
    return [path.sub(lambda found: (found[1] or "") + sources[found[2]], word) for word in words]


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
    return dict(entry.split("=", 1) for entry in entries if re.match(r"\w+=", entry))
