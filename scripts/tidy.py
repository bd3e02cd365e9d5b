"""Runs clang-tidy on all C++, a folder at a time.

Most of its time goes into headers, so each folder's files are checked as one translation unit.
"""

import json
import os
import shlex
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# Targets that are checked with another, so that LibTorch's headers are read once for them.
PARTS = {"manyrank_torch_device": "manyrank_torch", "manyrank_torch_other": "manyrank_torch"}


def system_includes(compiler: str) -> list[str]:
    """clang-tidy must read the standard library of the compiler that builds the project."""
    listing = subprocess.run(
        [compiler, "-xc++", "-E", "-v", os.devnull], capture_output=True, text=True, check=True
    ).stderr
    folders = listing.split("<...> search starts here:")[1].split("End of search")[0].split()
    # The compiler's own intrinsics are no use to clang, which has its own.
    return [
        f"-isystem{folder}"
        for folder in map(os.path.normpath, folders)
        if not Path(folder, "stddef.h").exists()
    ]


def flags_of(command: str) -> list[str]:
    compiler, *words = shlex.split(command)
    folders = [words[index + 1] for index, word in enumerate(words) if word == "-isystem"]
    flags = [word for word in words if word.startswith(("-I", "-D", "-std", "-W"))]
    return [*flags, *(f"-isystem{folder}" for folder in folders), *system_includes(compiler)]


def check(unit: Path, flags: list[str]) -> bool:
    command = ["clang-tidy", "--quiet", f"--config-file={ROOT}/.clang-tidy", str(unit), "--"]
    result = subprocess.run([*command, *flags], capture_output=True, text=True)
    if result.returncode != 0:
        print(result.stdout, result.stderr, sep="", flush=True)
    return result.returncode == 0


def main(build: Path) -> int:
    groups = defaultdict(list)
    for entry in json.loads((build / "compile_commands.json").read_text()):
        target = entry["command"].split("CMakeFiles/")[1].split(".dir")[0]
        groups[PARTS.get(target, target)].append(entry)
    units, flags = [], []
    for target, entries in groups.items():
        units.append(build / f"tidy_{target}.cpp")
        units[-1].write_text("".join(f'#include "{e["file"]}"  // NOLINT\n' for e in entries))
        flags.append(flags_of(entries[0]["command"]))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        passed = list(pool.map(check, units, flags))
    print(f"clang-tidy: {sum(passed)} of {len(passed)} targets are clean")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
