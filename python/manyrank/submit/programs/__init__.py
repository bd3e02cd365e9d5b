"""The stand-ins for a cluster's commands.

Each is a function of a Call that returns the exit status, and raises ValueError for wrong usage.
"""

MPI_LAUNCHERS = ("mpirun", "mpiexec")
CONTAINERS = ("singularity", "apptainer")
# They would ask or change a real cluster.
WITHOUT_EFFECT = "module ml sbatch scancel squeue sinfo sacct sstat seff qsub qdel qstat dcgmi"

# By the command's name: the module here, and its function. Only the one in use is imported.
COMMANDS = {
    "srun": "srun.main",
    "horovodrun": "horovodrun.main",
    "ssh": "remote_shells.ssh",
    "qrsh": "remote_shells.qrsh",
    "pdsh": "remote_shells.pdsh",
    "hostname": "queries.hostname",
    "scontrol": "queries.scontrol",
    **dict.fromkeys(MPI_LAUNCHERS, "mpirun.main"),
    **dict.fromkeys(CONTAINERS, "containers.main"),
    **dict.fromkeys(WITHOUT_EFFECT.split(), "queries.do_nothing"),
}
# Those that only manyrank calls.
OWN_PROGRAMS = {"script": "start.script", "pods": "start.pods", "mpi-rank": "start.mpi_rank"}
