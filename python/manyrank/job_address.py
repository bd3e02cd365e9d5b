"""What a process of a job inherits from the job's host process."""

from pathlib import Path

from manyrank._core import JobAddress

__all__ = [
    "ABSENT_STAND_INS",
    "NODE_STAND_INS",
    "STAND_INS",
    "STAND_IN_PROGRAMS",
    "JobAddress",
    "published_job",
]

# A folder on the PYTHONPATH of a job's processes, with modules that only they should find.
STAND_INS = str(Path(__file__).with_name("stand_ins") / "path")
# The same for a submitted job only. Elsewhere, programs must see what is really installed.
NODE_STAND_INS = str(Path(__file__).with_name("stand_ins") / "node_path")
# The same for the processes of ranks that a dry run leaves out.
ABSENT_STAND_INS = str(Path(__file__).with_name("stand_ins") / "absent_path")
# A folder on their PATH, with programs that only they should find.
STAND_IN_PROGRAMS = str(Path(__file__).with_name("stand_ins") / "bin")


def published_job() -> JobAddress:
    """The address in this process's environment. Raises ValueError if there is none."""
    if job := JobAddress.from_environment():
        return job
    raise ValueError("this process is in no job of manyrank's")
