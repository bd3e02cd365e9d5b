"""`manyrank doctor`. It changes nothing, and only its child imports torch, which may be broken."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable
from importlib import metadata

from manyrank.build import extension, torch_paths
from manyrank.gpu import card, real_nccl
from manyrank.gpu.conform.libraries import LibraryError, Nccl
from manyrank.launch import settings

LAUNCHERS = "torchrun mpirun srun horovodrun deepspeed accelerate"
AUDIT_SECONDS = 300


class Missing(Exception):
    """What is missing, and what to do."""


class Doubtful(Exception):
    """Why something may not work, though jobs can run."""


def examine() -> tuple[list[str], bool]:
    """The lines to print, and whether ranks can run on the CPU."""
    checks: list[tuple[str, Callable[[], str], bool]] = [
        (
            "manyrank",
            lambda: f"{metadata.version('manyrank')}, on Python {sys.version.split()[0]}",
            True,
        ),
        ("torch", _torch, True),
        ("patches", _patches, True),
        ("compiler", _compiler, not _is_built()),
        ("cached build", _cached_build, True),
        ("GPU", _gpu, False),
        ("CUDA kernels", _kernels, False),
        ("NCCL", _nccl, False),
        ("launchers", _launchers, False),
    ]
    lines, is_ready = [], True
    for name, check, is_needed in checks:
        try:
            mark, text = "ok", check()
        except (Missing, extension.BuildError) as error:
            mark, text = "MISSING" if is_needed else "absent", str(error)
            is_ready &= not is_needed
        except Doubtful as doubt:
            mark, text = "WARNING", str(doubt)
        lines.append(f"{name:13} {mark:8} {text}".replace("\n", "\n" + " " * 23))
    verdict = "Ready: try `manyrank run -n 4 SCRIPT`." if is_ready else "Fix what is MISSING first."
    return [*lines, "", verdict], is_ready


def _is_built() -> bool:
    try:
        return extension.is_whole(extension.cached_binary())
    except (extension.BuildError, OSError):
        return False


def _torch() -> str:
    try:
        version = extension.torch_version()
    except extension.BuildError as error:
        raise Missing(f"{error}\nRun `pip install 'torch>=2.11'`; a CPU build will do.") from None
    kind = "CUDA" if settings.has_cuda_torch() else "CPU"
    return f"{version}, a {kind} build, in {torch_paths.torch_root()}"


def _patches() -> str:
    command = [sys.executable, "-m", "manyrank.cli.patch_audit"]
    # Without its plugins, torch gets no virtual devices, and nothing has to be compiled.
    # With a safe path, the user's own files cannot take the place of a module.
    variables = os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0", "PYTHONSAFEPATH": "1"}
    try:
        child = subprocess.run(
            command, env=variables, capture_output=True, errors="replace", timeout=AUDIT_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise Missing(f"importing torch has not ended in {AUDIT_SECONDS} s") from None
    if child.returncode != 0:
        cause = child.stderr.strip().rpartition("\n")[2] or f"status {child.returncode}"
        raise Missing(f"not checked: {cause}\nFor the traceback, run `{shlex.join(command)}`.")
    audit = json.loads(child.stdout.splitlines()[-1])
    count, misfits = audit["patches"], audit["misfits"]
    summary = f"{len(misfits)} of {count} do not fit" if misfits else f"all {count} fit"
    lines = [f"{summary} this torch", *misfits, *filter(None, [audit["untested"]])]
    if len(lines) > 1:
        raise Doubtful("\n".join(lines))
    return str(lines[0])


def _compiler() -> str:
    command = extension.find_compiler()
    extension.require_python_headers()
    probe = [*command, "-std=c++20", "-fsyntax-only", "-xc++", "-"]
    source = "#include <ranges>\n#include <span>\n"
    if subprocess.run(probe, input=source, text=True, capture_output=True).returncode != 0:
        raise Missing(f"{shlex.join(command)} has no C++20\nInstall GCC 12 or newer, or set CXX.")
    banner = subprocess.run([*command, "--version"], text=True, capture_output=True).stdout
    return banner.partition("\n")[0]


def _cached_build() -> str:
    try:
        binary = extension.cached_binary()
    except (extension.BuildError, OSError):
        raise Missing("it needs torch") from None
    if extension.is_whole(binary):
        return str(binary.parent)
    if binary.exists():
        raise Missing(f"{binary} is damaged\nThe next run compiles it again, in about a minute.")
    nearest = next(folder for folder in binary.parents if os.path.exists(folder))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise Missing(
            f"cannot write to {nearest}\nSet MANYRANK_CACHE to a folder you can write to."
        )
    return f"none yet; the first run compiles it in about a minute, into {binary.parent.parent}"


def _gpu() -> str:
    try:
        gpu = card.find()
    except ValueError as error:
        raise Missing(f"{error}\nOnly --on gpu, --comm nccl and recording need one.") from None
    if not card.is_emulated() and not settings.has_cuda_torch():
        raise Missing(
            f"{gpu.name}, but torch cannot use it\nFor --on gpu, install a CUDA build of torch."
        )
    return f"{gpu.name} (sm_{gpu.architecture})"


def _kernels() -> str:
    if not (extension.NATIVE / "libmanyrank_cuda.so").exists():
        raise Missing(
            "not built\nOnly C++ ranks on a GPU need them: reinstall with nvcc on PATH, on a"
            " machine with a GPU or with -Ccmake.define.MANYRANK_CUDA=ON."
        )
    return "built, for C++ ranks on a GPU"


def _nccl() -> str:
    try:
        nccl = Nccl()
    except LibraryError:
        nccl = None
    if nccl is None or not nccl.is_real:
        raise Missing(
            "no real libnccl.so.2\nOnly --comm nccl and recording need it; a CUDA torch brings one."
        )
    return real_nccl.name_version(nccl.version)


def _launchers() -> str:
    found = [name for name in LAUNCHERS.split() if shutil.which(name)]
    if not found:
        raise Missing("none on PATH\n`manyrank run --as LAUNCHER` needs none.")
    return ", ".join(found)
