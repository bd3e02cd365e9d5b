"""Variables, folders and mounts that a job asks for, as they can be had on this machine."""

import os
import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence

SEARCH_PATHS = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH")


def assignments(items: Iterable[str]) -> dict[str, str]:
    """Of the items that are like NAME=value."""
    return dict(item.split("=", 1) for item in items if re.match(r"\w+=", item))


def behind_own_paths(variables: Mapping[str, str]) -> dict[str, str]:
    """For a container's variables, whose search paths would hide the user's own environment."""
    return {
        name: f"{os.environ[name]}{os.pathsep}{value}"
        if name in SEARCH_PATHS and name in os.environ
        else value
        for name, value in variables.items()
    }


def working_folder(path: str, notice: Callable[[str], None]) -> str | None:
    if path and not os.path.isdir(path):
        notice(f"there is no folder {path} here, so the present one stood in for it")
    return os.path.abspath(path) if os.path.isdir(path) else None


def outside_container(words: Iterable[str], mounts: Sequence[str]) -> list[str]:
    """Rewrites the paths that are under a mount. Each of `mounts` is a list of FROM:TO."""
    pairs = [spec.split(":") for specs in mounts for spec in specs.split(",")]
    sources = {pair[1].rstrip("/"): os.path.abspath(pair[0]) for pair in pairs if pair[1:]}
    if not (targets := sorted(filter(None, sources), key=len, reverse=True)):
        return list(words)
    path = re.compile(rf"""(?<![^\s=:'"])({"|".join(map(re.escape, targets))})(?![\w.-])""")

    def source(found: re.Match[str]) -> str:
        # A word with spaces may be a shell's command, in which a path must stay one word.
        is_safe = shlex.quote(sources[found[0]]) == sources[found[0]]
        return sources[found[0]] if is_safe or len(found.string.split()) == 1 else found[0]

    return [path.sub(source, word) for word in words]
