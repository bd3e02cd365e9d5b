"""Points programs that were built against NCCL and the CUDA runtime at manyrank's stand-ins."""

import mmap
import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence

from manyrank.build.extension import NATIVE
from manyrank.gpu import card
from manyrank.launch.settings import UsageError

LIBRARIES = NATIVE / "lib"
STAND_INS_ALONE = NATIVE / "stand_ins"  # LIBRARIES may hold the C++ library too
HEADERS = NATIVE / "headers"
STAND_INS = ("libnccl.so.2", "libcudart.so.13")
ONE_CARD = "libmanyrank_one_card.so.1"


def variables_for(words: Sequence[str], on_gpu: bool = False) -> dict[str, str]:
    """Any word may name the program, as after mpirun. Raises UsageError if it cannot run.

    The search path reaches every descendant, and loses to the RPATH with which LibTorch finds its
    own CUDA libraries. So that it cannot lose to a program's RPATH, a known program gets a preload.
    """
    is_real = on_gpu and not card.is_emulated()
    # On a real GPU, the program must still find the real CUDA runtime.
    variables = (
        {} if is_real else {"LD_LIBRARY_PATH": _before(str(STAND_INS_ALONE), "LD_LIBRARY_PATH")}
    )
    if not is_real and _needs_own_cxx_library(variables):
        variables["LD_LIBRARY_PATH"] += f":{LIBRARIES}"
    needed = {name for found in _programs_among(words) for name in _stand_ins_needed(*found)}
    if needed:
        if is_real and " " in str(LIBRARIES):
            raise UsageError(f"the loader cannot preload from {LIBRARIES}, which has a space in it")
        names = [ONE_CARD] * on_gpu + sorted(needed - {STAND_INS[1]} if is_real else needed)
        # The loader splits LD_PRELOAD at spaces. If the folder has one, the library goes by its
        # bare name, which the loader looks up on the search path.
        paths = (name if " " in str(LIBRARIES) else str(LIBRARIES / name) for name in names)
        variables["LD_PRELOAD"] = ":".join(filter(None, [os.environ.get("LD_PRELOAD"), *paths]))
    return variables


def calls_mpi(words: Sequence[str]) -> bool:
    """Whether any word names a program that is linked against an MPI library."""
    return any(
        contents.find(library) >= 0
        for _, contents in _programs_among(words)
        for library in (b"\0libmpi.so.", b"\0libmpich.so.")
    )


def _needs_own_cxx_library(variables: dict[str, str]) -> bool:
    """Whether the stand-ins need the libstdc++ that a build by conda's compiler comes with.

    It is used only if the system's is too old for them.
    """
    if not (LIBRARIES / "libstdc++.so.6").exists():
        return False
    # A program has loaded its C++ library before the stand-ins can ask for theirs.
    trial = os.environ | variables | {"LD_PRELOAD": ":".join(["libstdc++.so.6", *STAND_INS])}
    return subprocess.run(["/bin/sh", "-c", ":"], env=trial, capture_output=True).returncode != 0


def _before(value: str, variable: str) -> str:
    return ":".join(filter(None, [value, os.environ.get(variable)]))


def _programs_among(words: Sequence[str]) -> Iterator[tuple[str, mmap.mmap]]:
    """The path and the contents of each compiled program that a word names."""
    for program in (word if os.path.isfile(word) else shutil.which(word) for word in words):
        if not program or not os.access(program, os.R_OK | os.X_OK):
            continue
        with open(program, "rb") as file:
            if file.read(4) == b"\x7fELF":
                with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
                    yield program, contents


def _stand_ins_needed(program: str, contents: mmap.mmap) -> list[str]:
    """Searches the whole file for names, and does not parse it.

    A library that the program opens with dlopen, and a runtime that is linked in statically, show
    only as strings: the ELF file's list of needed libraries has neither.
    """

    def names(text: str) -> bool:
        return contents.find(text.encode() + b"\0") >= 0

    if names("libc10.so"):
        return []
    # A program contains the runtime's error names only if it contains the runtime.
    if names("cudaErrorInsufficientDriver") and names("libcuda.so.1"):
        raise UsageError(
            f"{program} has the CUDA runtime linked in statically, which is nvcc's default,"
            " so manyrank cannot stand in for it. Link it again with `nvcc -cudart shared`."
        )
    if names("libcudart.so.12") or names("libcudart.so.11.0"):
        raise UsageError(f"{program} needs an older CUDA runtime; manyrank has CUDA 13's")
    return [name for name in STAND_INS if names(name)]
