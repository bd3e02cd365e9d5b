"""One rank of a recording."""

import ctypes
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from manyrank.gpu import real_nccl
from manyrank.gpu.conform import cases
from manyrank.gpu.conform.cases import Case
from manyrank.gpu.conform.libraries import Cuda, InvalidArgument, Nccl, UniqueId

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
NO_RING = "NCCL's log names no ring, so the order of its sums is unknown"


def set_variables(log: Path) -> None:
    """Call before NCCL is loaded."""
    real_nccl.pin()
    real_nccl.log_to(log, "INIT,ENV,GRAPH,NET,TUNING")
    os.environ["NCCL_BUFFSIZE"] = str(cases.BUFFER_BYTES)


class Worker:
    def __init__(self, cuda: Cuda, nccl: Nccl, rank: int, ranks: int, local_rank: int) -> None:
        self._cuda, self._nccl, self._rank, self._ranks = cuda, nccl, rank, ranks
        if os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1":
            real_nccl.check_version("shared", nccl.version)
        self._gpu = cuda.select(local_rank)
        self._comm = ctypes.c_void_p()

    def join(self, id_file: Path) -> None:
        """Rank 0 passes NCCL's id to the others through the file."""
        try:
            unique = self._agree_on_id(id_file)
            self._nccl.call(
                "ncclCommInitRank", ctypes.byref(self._comm), self._ranks, unique, self._rank
            )
        finally:
            if self._rank == 0:
                id_file.unlink(missing_ok=True)

    def leave(self) -> None:
        self._nccl.call("ncclCommDestroy", self._comm)

    def about(self) -> dict[str, Any]:
        """The fields of a recording that say what it was made on."""
        return {
            "source": "nccl" if self._nccl.is_real else "manyrank",
            "nccl": real_nccl.name_version(self._nccl.version),
            "gpu": self._gpu.name,
            "architecture": self._gpu.architecture,
            "buffer_bytes": cases.BUFFER_BYTES,
        }

    def possible_cases(self) -> list[Case]:
        return list(filter(self._is_possible, cases.cases_for(self._ranks)))

    def outputs(self, chosen: Sequence[Case]) -> Iterator[bytes | InvalidArgument]:
        """Each case finishes before the next starts, so that a hang or a crash has a name."""
        cuda = self._cuda
        sizes = [case.output_size(self._rank, self._ranks) for case in chosen]
        # All buffers are made before the first case, because these calls wait for the device, and
        # ranks that share a GPU take turns on it.
        inputs = [cuda.upload(case.input(self._rank, self._ranks)) for case in chosen]
        targets = [cuda.allocate(size) for size in sizes]
        for case, source, target, size in zip(chosen, inputs, targets, sizes, strict=True):
            try:
                self._enqueue(case, source, target)
            except InvalidArgument as refusal:
                yield refusal
            else:
                cuda.call("cudaDeviceSynchronize")
                yield cuda.download(target, size)

    def all_gather(self, own: bytes) -> list[bytes]:
        size = len(own)
        target = self._cuda.allocate(size * self._ranks)
        self._enqueue(Case("all_gather", "uint8", "copy", size), self._cuda.upload(own), target)
        every = self._cuda.download(target, size * self._ranks)
        return [every[at : at + size] for at in range(0, len(every), size)]

    def _agree_on_id(self, file: Path) -> UniqueId:
        if self._rank == 0:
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
