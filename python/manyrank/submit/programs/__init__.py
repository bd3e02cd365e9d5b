"""The stand-ins for a cluster's commands.

Each is a function of a Call that returns the exit status, and raises ValueError for wrong usage.
"""

MPI_LAUNCHERS = ("mpirun", "mpiexec")
CONTAINERS = ("singularity", "apptainer")
# They would ask or change a real cluster.
WITHOUT_EFFECT = "module ml sbatch scancel sinfo sacct sstat seff qsub qdel qstat dcgmi".split()
# A module brings these on the cluster. They do nothing either, unless this machine has them.
PACKAGE_MANAGERS = ("conda", "mamba", "micromamba")

# By the command's name: the module here, and its function. Only the one in use is imported.
COMMANDS = {
    "srun": "srun.main",
    "horovodrun": "horovodrun.main",
    "shifter": "containers.shifter",
    **{name: f"remote_shells.{name}" for name in ("ssh", "qrsh", "pdsh", "scp")},
    **{name: f"addresses.{name}" for name in "hostname ip ifconfig nslookup host dig".split()},
    **{name: f"queries.{name}" for name in ("scontrol", "squeue")},
    **dict.fromkeys(MPI_LAUNCHERS, "mpirun.main"),
    **dict.fromkeys(CONTAINERS, "containers.main"),
    **dict.fromkeys((*WITHOUT_EFFECT, *PACKAGE_MANAGERS), "queries.do_nothing"),
}
# Those that only manyrank calls.
OWN_PROGRAMS = {"script": "start.script", "pods": "start.pods", "mpi-rank": "start.mpi_rank"}
