"""One thread that drives several ranks through NCCL's C API, on the real library or on ours."""

import ctypes
from ctypes import byref, c_size_t, c_void_p


def load_ours():
    """Our libnccl and libcudart, under `manyrank exec`."""
    nccl = ctypes.CDLL("libnccl.so.2")
    nccl.manyrank_stands_in()
    return nccl, ctypes.CDLL("libcudart.so.13")


class Driver:
    """`ranks` are on the devices from 0 on. A split of the world is a colour for each rank."""

    def __init__(self, nccl, set_device, unique_id, size, ranks, splits):
        self._nccl, self._set_device, self._ranks = nccl, set_device, ranks
        world = self._open(lambda comm, rank: nccl.ncclCommInitRank(comm, size, unique_id, rank))
        self._comms = {None: world}
        for index, colours in enumerate(splits):
            self._comms[index] = self._open(
                lambda comm, rank, of=colours: nccl.ncclCommSplit(
                    world[rank], of[rank], rank, comm, None
                )
            )

    def run(self, group, buffers):
        """`buffers` gives the input and the output, for a rank and the index of a call."""

        def enqueue(rank):
            for index, call in enumerate(group.calls):
                reduction = [call.reduction] if "Reduce" in call.op else []
                root = [call.root] if call.op in ("Reduce", "Broadcast") else []
                what = c_size_t(call.count), call.type, *reduction, *root
                comm = self._comms[group.split][rank]
                function = getattr(self._nccl, f"nccl{call.op}")
                self._check(function(*map(c_void_p, buffers(rank, index)), *what, comm, None))

        self._on_each(enqueue)

    def _open(self, create):
        comms = {rank: c_void_p() for rank in self._ranks}
        self._on_each(lambda rank: self._check(create(byref(comms[rank]), rank)))
        return comms

    def _on_each(self, act):
        self._check(self._nccl.ncclGroupStart())
        for device, rank in enumerate(self._ranks):
            self._set_device(device)
            act(rank)
        self._check(self._nccl.ncclGroupEnd())

    def _check(self, result):
        if result != 0:
            self._nccl.ncclGetLastError.restype = ctypes.c_char_p
            raise RuntimeError(f"NCCL returned {result}: {self._nccl.ncclGetLastError(None)}")
