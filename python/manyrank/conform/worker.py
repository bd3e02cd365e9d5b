"""One rank of a recording. Some launcher has started them all."""

import ctypes
import hashlib
import os
import sys
import tempfile
import threading
import time
from pathlib import Path

from manyrank import real_nccl
from manyrank.cluster.variables import Place, launch_mark
from manyrank.conform import cases
from manyrank.conform.cases import Case
from manyrank.conform.libraries import Cuda, LibraryError, Nccl, UniqueId
from manyrank.conform.recording import Recording, World

FUNCTIONS = {
    "all_reduce": "ncclAllReduce",
    "reduce": "ncclReduce",
    "reduce_scatter": "ncclReduceScatter",
    "broadcast": "ncclBroadcast",
    "all_gather": "ncclAllGather",
    "gather": "ncclGather",
    "scatter": "ncclScatter",
    "all_to_all": "ncclAlltoAll",
}
HOST_SCALAR = 1


def record(path: Path, place: Place, seconds: float) -> None:
    """Rank 0 writes the file. All ranks must see its folder, where they exchange NCCL's id."""
    marks = hashlib.sha256(os.fsencode(launch_mark()))
    id_file = path.with_name(f".{path.name}.{marks.hexdigest()[:12]}.id")
    with tempfile.TemporaryDirectory(prefix="manyrank-conform-") as folder:
        log = Path(folder, "nccl.log")
        real_nccl.pin()
        real_nccl.log_to(log)
        os.environ["NCCL_BUFFSIZE"] = str(cases.BUFFER_BYTES)
        if seconds:
            limit = threading.Timer(seconds, _give_up, (place, seconds, id_file, log))
            limit.daemon = True
            limit.start()
        recording = _Worker(place, id_file).run(log)
    if recording:
        recording.write(path)


def _give_up(place: Place, seconds: float, id_file: Path, log: Path) -> None:
    print(f"manyrank: stall: rank {place.rank} has not finished in {seconds:g} s", file=sys.stderr)
    id_file.unlink(missing_ok=True)
    log.unlink(missing_ok=True)
    log.parent.rmdir()
    os._exit(3)


class _Worker:
    def __init__(self, place: Place, id_file: Path) -> None:
        self._place, self._cuda, self._nccl = place, Cuda(), Nccl()
        if os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1":
            real_nccl.check_version("shared", self._nccl.version)
        self._gpu = self._cuda.select(place.local_rank)
        self._comm = ctypes.c_void_p()
        try:
            unique = self._agree_on_id(id_file)
            self._nccl.call(
                "ncclCommInitRank", ctypes.byref(self._comm), place.ranks, unique, place.rank
            )
        finally:
            if place.rank == 0:
                id_file.unlink(missing_ok=True)

    def run(self, log: Path) -> Recording | None:
        rank, ranks, cuda = self._place.rank, self._place.ranks, self._cuda
        chosen = list(filter(self._is_possible, cases.cases_for(ranks)))
        sizes = [case.output_size(rank, ranks) for case in chosen]
        # All first: these calls wait for the device, and ranks that share one take turns on it.
        inputs = [cuda.upload(case.input(rank, ranks)) for case in chosen]
        outputs = [cuda.allocate(size) for size in sizes]
        for case, source, target in zip(chosen, inputs, outputs, strict=True):
            self._enqueue(case, source, target)
        digests = self._gather(
            [cases.digest_of(data) for data in map(cuda.download, outputs, sizes)]
        )
        self._nccl.call("ncclCommDestroy", self._comm)
        if rank != 0:
            return None
        rings = real_nccl.rings_in(log)
        if not rings:
            raise LibraryError("NCCL's log names no ring, so the order of its sums is unknown")
        return Recording(
            "nccl" if self._nccl.is_real else "manyrank",
            real_nccl.name_version(self._nccl.version),
            self._gpu.name,
            self._gpu.architecture,
            cases.BUFFER_BYTES,
            [World(ranks, rings[0], dict(zip(map(str, chosen), digests, strict=True)))],
        )

    def _agree_on_id(self, file: Path) -> UniqueId:
        if self._place.rank == 0:
            unique = UniqueId()
            self._nccl.call("ncclGetUniqueId", ctypes.byref(unique))
            file.write_bytes(bytes(unique))
            return unique
        while not file.exists() or len(data := file.read_bytes()) < ctypes.sizeof(UniqueId):
            time.sleep(0.02)
        return UniqueId.from_buffer_copy(data)

    def _is_possible(self, case: Case) -> bool:
        has_type = "float8" not in case.type or (
            self._gpu.architecture >= 90 and self._nccl.version >= 22400
        )
        return has_type and self._nccl.has(FUNCTIONS[case.collective])

    def _enqueue(self, case: Case, source: ctypes.c_void_p, target: ctypes.c_void_p) -> None:
        op, call = ctypes.c_int(case.op_number), self._nccl.call
        if case.op == "premul_sum":
            scale = case.scale(), case.type_number, HOST_SCALAR
            call("ncclRedOpCreatePreMulSum", ctypes.byref(op), *scale, self._comm)
        words = [source, target, ctypes.c_size_t(case.count), case.type_number]
        words += [op] * (case.op != "copy")
        words += [cases.ROOT] * (case.collective in ("reduce", "broadcast", "gather", "scatter"))
        call(FUNCTIONS[case.collective], *words, self._comm, None)
        if case.op == "premul_sum":
            call("ncclRedOpDestroy", op, self._comm)

    def _gather(self, own: list[bytes]) -> list[str]:
        width, size = len(own[0]), sum(map(len, own))
        target = self._cuda.allocate(size * self._place.ranks)
        self._enqueue(
            Case("all_gather", "uint8", "copy", size), self._cuda.upload(b"".join(own)), target
        )
        every = self._cuda.download(target, size * self._place.ranks)
        return [
            cases.digest_of(
                b"".join(every[at : at + width] for at in range(first, len(every), size))
            ).hex()
            for first in range(0, size, width)
        ]
