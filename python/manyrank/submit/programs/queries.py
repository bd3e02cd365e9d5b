"""The scheduler's commands that start nothing."""

import os
import re

from manyrank.cluster import scontrol as slurm_control
from manyrank.submit.programs.call import Call


def scontrol(call: Call) -> int:
    return slurm_control.main(call.words)


def squeue(call: Call) -> int:
    """It has one job, and prints no header."""
    if not (
        found := re.search(r"(?:^|\0)(?:-h?o\0?|--format[=\0])([^\0]*)", "\0".join(call.words))
    ):
        return do_nothing(call)
    names = {"i": "ID", "A": "ID", "j": "NAME", "N": "NODELIST", "D": "NUM_NODES", "u": "USER"}
    fields = {key: os.environ.get(f"SLURM_JOB_{name}", "") for key, name in names.items()}
    fields |= {"B": call.folder.allocation().hosts[0].name, "T": "RUNNING", "t": "R"}
    print(re.sub(r"%[.\d]*(\w)", lambda field: fields.get(str(field[1]), "N/A"), found[1]))
    return 0


def do_nothing(call: Call) -> int:
    call.folder.notice(f"`{call.name}` did nothing")
    return 0
