"""Stands in for scontrol, with which scripts turn a list of hosts into names."""

import os
import sys
from collections.abc import Sequence

from manyrank.cluster import slurm_lists

# What `show job` prints, from the job's variables.
JOB_FIELDS = {
    "JobId": "SLURM_JOB_ID",
    "JobName": "SLURM_JOB_NAME",
    "Partition": "SLURM_JOB_PARTITION",
    "NodeList": "SLURM_JOB_NODELIST",
    "NumNodes": "SLURM_JOB_NUM_NODES",
    "NumTasks": "SLURM_NTASKS",
    "Command": "MANYRANK_JOB_FILE",
    "WorkDir": "SLURM_SUBMIT_DIR",
}


def main(words: Sequence[str]) -> int:
    """Raises ValueError."""
    verb, what, *rest = [*(word for word in words if not word.startswith("-")), "", ""]
    what, given = what.lower(), rest[0] if rest else ""
    if verb != "show" or not what.startswith(("hostname", "hostlist", "job")):
        print(
            f"manyrank: there is no Slurm here, so `scontrol {verb}` did nothing", file=sys.stderr
        )
    elif what.startswith("job"):
        known = {
            field: os.environ[name] for field, name in JOB_FIELDS.items() if name in os.environ
        }
        known["BatchHost"] = "".join(slurm_lists.expand(known.get("NodeList", ""))[:1])
        lines = [f"{field}={value}" for field, value in known.items()]
        print(*lines, "JobState=RUNNING", sep=" " if "-o" in words else "\n   ")
    elif what.startswith("hostlist"):
        names = slurm_lists.expand(",".join(given.split()))
        print(slurm_lists.compress(sorted(names) if what.endswith("sorted") else names))
    elif names := slurm_lists.expand(given or os.environ.get("SLURM_JOB_NODELIST", "")):
        print(*names, sep="\n")
    else:
        raise ValueError("host list is empty")
    return 0


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except ValueError as error:
        sys.exit(f"scontrol: {error}")
