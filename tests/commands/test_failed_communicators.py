"""What a C program is told when a finding ends its communicator, and how it goes on."""

import sys

PROGRAM = """
import ctypes, os
from ctypes import byref, c_size_t, c_void_p

nccl, cuda = ctypes.CDLL("libnccl.so.2"), ctypes.CDLL("libcudart.so.13")
class Id(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_ubyte * 128)]
ids = [Id() for _ in range(3)]
for one in ids:
    nccl.ncclGetUniqueId(byref(one))
rank = 1 if os.fork() == 0 else 0

def init(which, device):
    cuda.cudaSetDevice(device)
    return (comm := c_void_p()), nccl.ncclCommInitRank(byref(comm), 2, ids[which], rank)

def all_reduce(comm, count):
    cuda.cudaMalloc(byref(data := c_void_p()), c_size_t(64))
    return nccl.ncclAllReduce(data, data, c_size_t(count), 7, 0, comm, None)

_, on_one_device = init(0, 0)
comm, second = init(1, rank)
all_reduce(comm, 1)
if rank == 0:
    all_reduce(comm, 1)
destroyed = nccl.ncclCommDestroy(comm)
comm, third = init(2, rank)
results = rank, on_one_device, second, destroyed, third, all_reduce(comm, 1)
os.write(1, b"%r\\n" % ((*results, nccl.ncclCommDestroy(comm)),))
if rank == 0:
    os.wait()
"""


def test_a_failed_init_or_destroy_says_so_and_the_next_communicator_starts_clean(shell):
    outcome = shell.call("manyrank", "exec", "--devices", 2, "--", sys.executable, "-c", PROGRAM)
    kinds = [one["kind"] for one in outcome.report["findings"]]
    assert kinds == ["duplicate-device", "deadlock"], outcome.err
    invalid_usage, remote_error = 5, 6
    expected = [(rank, invalid_usage, 0, remote_error, 0, 0, 0) for rank in range(2)]
    assert sorted(outcome.out.splitlines()) == list(map(repr, expected))
