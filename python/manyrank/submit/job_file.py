"""Reads a job file of any kind."""

import re
from collections.abc import Sequence
from pathlib import Path

from manyrank.submit import grid_engine, kubeflow, sbatch
from manyrank.submit.batch_script import BatchScript
from manyrank.submit.grammar import OptionError
from manyrank.submit.submission import Size, Submission

LARGEST_FILE = 4 << 20  # as Slurm has it
OTHER_SCHEDULERS = {"#PBS": "PBS", "#BSUB": "LSF", "#PJM": "Fujitsu's scheduler"}


def read(path: Path, arguments: Sequence[str], size: Size, scratch: Path) -> Submission:
    """Raises ValueError. What the job needs beside the file is written into `scratch`."""
    try:
        with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
            text = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise ValueError(f"cannot read the job file {path}: {error.strerror}") from None
    if len(text) > LARGEST_FILE or "\0" in text or not text.strip():
        raise ValueError(f"{path} is no job file: it is empty, too large, or no UTF-8 text")
    try:
        return _submission(path, text, arguments, size, scratch)
    except OptionError as error:
        lines = text.split("\n")
        shown = [n for n in error.lines if n <= len(lines)]
        quotes = [f"\n  {path}:{n}: {lines[n - 1].strip()[:200]}" for n in shown]
        where = f", line {', '.join(map(str, shown))}" if shown else ""
        raise ValueError(f"{path}{where}: {error}{''.join(quotes)}") from None


def _submission(
    path: Path, text: str, arguments: Sequence[str], size: Size, scratch: Path
) -> Submission:
    is_named_manifest = path.suffix.lower() in (".yaml", ".yml", ".json")
    if is_named_manifest or (re.search(r"^apiVersion:", text, re.M) and text[:2] != "#!"):
        if arguments:
            raise OptionError("a manifest takes no arguments: put manyrank's options before it")
        return kubeflow.read(text, size, scratch)
    script = BatchScript(path, text, arguments)
    if script.has(sbatch.PREFIX):
        return sbatch.read(script, size, scratch)
    if script.has(r"#\$\s*-"):
        return grid_engine.read(script, size, scratch)
    for prefix, scheduler in OTHER_SCHEDULERS.items():
        if script.has(prefix):
            raise OptionError(f"this script is for {scheduler}; manyrank has Slurm and Grid Engine")
    if re.search(r"\$\{?(SGE_|PE_HOSTFILE|NHOSTS|NSLOTS)", text):
        return grid_engine.read(script, size, scratch)
    return sbatch.read(script, size, scratch)
