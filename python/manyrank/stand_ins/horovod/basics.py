"""What Horovod's interfaces for all frameworks have: starting, stopping, and a rank's place."""

import os
from collections.abc import Iterable
from typing import Any

from manyrank.cluster.variables import PLACES, Place
from manyrank.stand_ins.horovod.errors import HorovodInternalError, Missing
from manyrank.stand_ins.horovod.process_sets import (
    ProcessSet,
    add_process_set,
    global_process_set,
    remove_process_set,
)
from manyrank.stand_ins.horovod.reductions import Adasum, Average, Max, Min, Product, Sum
from manyrank.stand_ins.horovod.session import DYNAMIC_VARIABLE, Session, current
from manyrank.torch_compat.state import is_installed, native
from manyrank.torch_compat.world import World

__all__ = [
    "Adasum", "Average", "HorovodInternalError", "Max", "Min", "ProcessSet", "Product", "Sum",
    "add_process_set", "ccl_built", "cross_rank", "cross_size", "cuda_built", "ddl_built",
    "global_process_set", "gloo_built", "gloo_enabled", "init", "is_homogeneous", "is_initialized",
    "local_rank", "local_size", "mpi_built", "mpi_enabled", "mpi_threads_supported", "nccl_built",
    "rank", "remove_process_set", "rocm_built", "shutdown", "size", "start_timeline",
    "stop_timeline",
]  # fmt: skip


def init(comm: Any = None, process_sets: Any = None) -> None:
    if not is_installed():
        raise RuntimeError("manyrank's stand-in for Horovod works only with its virtual devices")
    _require_all_ranks(comm)
    if isinstance(process_sets, str) and process_sets.lower() == "dynamic":
        os.environ[DYNAMIC_VARIABLE], process_sets = "1", None
    static: list[ProcessSet] = list(process_sets or [])
    state = World.stand_in_state
    if not is_initialized():
        state["horovod inits"] = state.get("horovod inits", 0) + 1
        members = [tuple(one.ranks) for one in static if one is not global_process_set]
        state["horovod"] = Session(state["horovod inits"], members)
    # As in Horovod, a set that repeats another, or the global one, gets no id.
    ids = {members: number for number, members in current().process_sets.items() if number}
    for one in static:
        if one is not global_process_set:
            one.process_set_id = ids.pop(tuple(one.ranks), None)


def _require_all_ranks(comm: Any) -> None:
    place = Place.from_launcher() or Place(0, 1, 0)
    if comm is None or isinstance(comm, Iterable):
        ranks = list(comm or range(place.ranks))
        is_all, is_in_order = sorted(ranks) == list(range(place.ranks)), ranks == sorted(ranks)
    else:
        is_all, is_in_order = comm.Get_size() == place.ranks, comm.Get_rank() == place.rank
    if not is_all:
        raise Missing("hvd.init() on some of the ranks: use a process set")
    if not is_in_order:
        raise Missing("hvd.init() with the ranks in another order than the launcher's")


def shutdown() -> None:
    if is_initialized():
        World.stand_in_state.pop("horovod").close()


def is_initialized() -> bool:
    return "horovod" in World.stand_in_state


def rank() -> int:
    return current().rank


def size() -> int:
    return current().size


def _local_rank_of(rank: int) -> int:
    nodes = current().nodes
    return nodes[:rank].count(nodes[rank])


def local_rank() -> int:
    return _local_rank_of(rank())


def local_size() -> int:
    return current().nodes.count(current().nodes[rank()])


def _ranks_across() -> list[int]:
    own = local_rank()
    return [other for other in range(size()) if _local_rank_of(other) == own]


def cross_rank() -> int:
    return _ranks_across().index(rank())


def cross_size() -> int:
    return len(_ranks_across())


def is_homogeneous() -> bool:
    return len(set(map(current().nodes.count, current().nodes))) == 1


def start_timeline(file_path: str, mark_cycles: bool = False) -> None:
    current()
    native().notice("the stand-in for Horovod writes no timeline. Use --trace for manyrank's own.")


def stop_timeline() -> None:
    current()


# It poses as a build with NCCL and Gloo, and under mpirun or srun as one with MPI too.
def mpi_enabled() -> bool:
    found = {variable for variable, _, _ in PLACES if variable in os.environ} - {"RANK"}
    return bool(found) and "HOROVOD_RANK" not in found


def mpi_threads_supported() -> bool:
    if not mpi_enabled():
        raise ValueError("Horovod uses MPI only under mpirun or srun")
    return True


def gloo_enabled() -> bool:
    return not mpi_enabled()


def nccl_built() -> int:
    return 22705


def cuda_built() -> bool:
    return True


def rocm_built() -> bool:
    return False


mpi_built, gloo_built, ddl_built, ccl_built = mpi_enabled, cuda_built, rocm_built, rocm_built
