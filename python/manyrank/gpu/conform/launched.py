"""A recording whose ranks a launcher has started, each on a GPU of its own."""

import hashlib
import os
import sys
import tempfile
import threading
from pathlib import Path

from manyrank.cluster.variables import Place, launch_mark
from manyrank.gpu import real_nccl
from manyrank.gpu.conform import cases
from manyrank.gpu.conform.libraries import Cuda, LibraryError, Nccl
from manyrank.gpu.conform.recording import Recording, World
from manyrank.gpu.conform.worker import NO_RING, Worker, set_variables


def record(path: Path, place: Place, library: str | None, seconds: float) -> None:
    """Rank 0 writes the file. All ranks must see its folder, where they exchange NCCL's id."""
    marks = hashlib.sha256(os.fsencode(launch_mark()))
    id_file = path.with_name(f".{path.name}.{marks.hexdigest()[:12]}.id")
    with tempfile.TemporaryDirectory(prefix="manyrank-conform-") as folder:
        log = Path(folder, "nccl.log")
        set_variables(log)
        if seconds:
            limit = threading.Timer(seconds, _give_up, (place, seconds, id_file, log))
            limit.daemon = True
            limit.start()
        nccl = Nccl([library] if library else [])
        worker = Worker(Cuda(), nccl, place.rank, place.ranks, place.local_rank)
        worker.join(id_file)
        digests = _digests(worker)
        worker.leave()
        rings = real_nccl.rings_in(log)
    if place.rank == 0:
        if not rings:
            raise LibraryError(NO_RING)
        Recording(**worker.about(), worlds=[World(place.ranks, rings[0], digests)]).write(path)


def _digests(worker: Worker) -> dict[str, str]:
    chosen, own = worker.possible_cases(), []
    for case, output in zip(chosen, worker.outputs(chosen), strict=True):
        if isinstance(output, LibraryError):
            raise output
        own.append(cases.digest_of(case.comparable(output)))
    width, ranks = len(own[0]), worker.all_gather(b"".join(own))
    return {
        str(case): cases.combined(rank[index * width :][:width] for rank in ranks)
        for index, case in enumerate(chosen)
    }


def _give_up(place: Place, seconds: float, id_file: Path, log: Path) -> None:
    print(f"manyrank: stall: rank {place.rank} has not finished in {seconds:g} s", file=sys.stderr)
    id_file.unlink(missing_ok=True)
    log.unlink(missing_ok=True)
    log.parent.rmdir()
    os._exit(3)
