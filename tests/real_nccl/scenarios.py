"""Valid and invalid uses of NCCL's API by two processes, and what each should return.

    python -m tests.real_nccl.scenarios REAL_LIBRARY NO_GPU_LIBRARY
    manyrank exec --devices 2 -- python -m tests.real_nccl.scenarios

Either prints one line of JSON for each scenario, with what rank 0 has seen. A call holds the CPU if
it has not returned when the other rank, after a pause, makes its own.
"""

import ctypes
import json
import multiprocessing
import os
import struct
import sys
import time
from ctypes import byref, c_float, c_int, c_size_t, c_void_p

from tests.real_nccl.calls import AVG, FLOAT16, FLOAT32, SUM
from tests.real_nccl.driver import load_ours
from tests.real_nccl.library import Library, UniqueId

OK, BAD_ARGUMENT, BAD_USAGE, IN_PROGRESS = 0, 4, 5, 7
UNSET = -(2**31)
# A call that should return gets the long pause, so a busy machine cannot fail a scenario.
# The short one outlasts the half second for which NCCL's proxy thread polls.
SHORT_PAUSE, LONG_PAUSE = 0.8, 30

SCENARIOS = {}  # by name: the function, and what it should give on each release


def expect(expected, from_2_32=None):
    def add(function):
        SCENARIOS[function.__name__] = function, expected, from_2_32 or expected

    return add


def expected_of(name, version):
    return SCENARIOS[name][1 if version < 23200 else 2]


class Rank:
    def __init__(self, index, peer, nccl, cuda):
        self.index, self._peer, self.nccl = index, peer, nccl
        self.set_device, self._allocate = cuda
        self.set_device(index)
        self.data = self.allocate()
        self.pause = SHORT_PAUSE

    def allocate(self):
        self._allocate(byref(pointer := c_void_p()), c_size_t(4096))
        return pointer

    def meet(self, value=None):
        """Returns rank 0's value, once both have come."""
        self._peer.send(value)
        other = self._peer.recv()
        return other if self.index else value

    def new_id(self):
        self.nccl.ncclGetUniqueId(byref(made := UniqueId()))
        return made

    def open(self, config=None, *, connected=True):
        shared = UniqueId.from_buffer_copy(self.meet(self.index or bytes(self.new_id())))
        comm = c_void_p()
        self.nccl.ncclCommInitRankConfig(byref(comm), 2, shared, self.index, config)
        assert self.settle(comm) == OK
        if connected:
            assert self.all_reduce(comm) == OK
        self.meet()
        return comm

    def settle(self, comm):
        state = c_int(IN_PROGRESS)
        while state.value == IN_PROGRESS:
            assert self.nccl.ncclCommGetAsyncError(comm, byref(state)) == OK
            time.sleep(0.001)
        return state.value

    def all_reduce(self, comm, count=8, type=FLOAT32, op=SUM):
        return self.nccl.ncclAllReduce(self.data, self.data, c_size_t(count), type, op, comm, None)

    def transfer(self, name, comm, peer):
        return getattr(self.nccl, name)(self.data, c_size_t(8), FLOAT32, peer, comm, None)

    def in_group(self, *calls):
        """The result of each call, and of ncclGroupEnd."""
        self.nccl.ncclGroupStart()
        return [*(call() for call in calls), self.nccl.ncclGroupEnd()]

    def holds(self, call):
        """Whether rank 0's call waits for rank 1's."""
        self.meet()
        if self.index == 0:
            assert call() == OK
            self._peer.send(None)
            return self._peer.recv()
        has_waited = not self._peer.poll(self.pause)
        assert call() == OK
        self._peer.recv()
        self._peer.send(has_waited)
        return has_waited


def config(*, magic=0xCAFEBEEF, blocking=UNSET, min_ctas=UNSET, max_ctas=UNSET):
    """ncclConfig_t as NCCL 2.17 had it, which later ones must still take."""
    fields = struct.pack("QII4iQ", 40, magic, 21700, blocking, UNSET, min_ctas, max_ctas, 0)
    return ctypes.create_string_buffer(fields, 256)


@expect([BAD_ARGUMENT] * 9, from_2_32=[BAD_ARGUMENT] * 8 + [OK])
def bad_arguments_of_init(rank):
    def init(ranks=1, index=0, options=None):
        comm = c_void_p()
        result = rank.nccl.ncclCommInitRankConfig(byref(comm), ranks, rank.new_id(), index, options)
        rank.nccl.ncclCommAbort(comm)
        return result

    return [
        init(ranks=0),
        init(index=1),
        init(index=-1),
        init(options=config(magic=1)),
        init(options=config(blocking=2)),
        init(options=config(min_ctas=4, max_ctas=2)),
        rank.nccl.ncclCommInitAll(None, 1, None),
        rank.nccl.ncclGetVersion(None),
        init(options=config(min_ctas=2)),
    ]


@expect([BAD_ARGUMENT] * 9 + [OK])
def bad_arguments_of_calls(rank):
    comm, nccl, data = rank.open(), rank.nccl, rank.data
    return [
        rank.all_reduce(None),
        rank.all_reduce(comm, type=99),
        rank.all_reduce(comm, op=-1),
        rank.all_reduce(comm, op=77),
        rank.transfer("ncclSend", comm, 2),
        rank.transfer("ncclRecv", comm, -1),
        nccl.ncclBroadcast(data, data, c_size_t(8), FLOAT32, 2, comm, None),
        nccl.ncclCommCount(comm, None),
        nccl.ncclRedOpDestroy(AVG, comm),
        rank.all_reduce(comm),
    ]


@expect([OK, OK, OK, BAD_ARGUMENT])
def null_communicators(rank):
    ends = [getattr(rank.nccl, f"ncclComm{end}")(None) for end in ("Destroy", "Abort", "Finalize")]
    return [*ends, rank.nccl.ncclCommUserRank(None, byref(c_int()))]


@expect([OK, OK, BAD_ARGUMENT, OK, BAD_ARGUMENT])
def ops_of_ones_own(rank):
    comm, op, nccl = rank.open(), c_int(), rank.nccl
    return [
        nccl.ncclRedOpCreatePreMulSum(byref(op), byref(c_float(2)), FLOAT32, 1, comm),
        rank.all_reduce(comm, op=op),
        rank.all_reduce(comm, type=FLOAT16, op=op),
        nccl.ncclRedOpDestroy(op, comm),
        rank.all_reduce(comm, op=op),
    ]


@expect([BAD_USAGE, [OK, BAD_ARGUMENT, BAD_ARGUMENT], [BAD_ARGUMENT, OK, OK], [[OK, OK], OK]])
def groups(rank):
    comm = rank.open()
    return [
        rank.nccl.ncclGroupEnd(),
        rank.in_group(lambda: rank.all_reduce(comm), lambda: rank.all_reduce(comm, type=99)),
        rank.in_group(lambda: rank.nccl.ncclCommCount(comm, None), lambda: rank.all_reduce(comm)),
        rank.in_group(lambda: rank.in_group(lambda: rank.all_reduce(comm))),
    ]


@expect([[OK, OK, OK], BAD_USAGE])
def sends_to_oneself(rank):
    comm = rank.open()
    send, receive = (
        lambda name=name: rank.transfer(name, comm, rank.index) for name in ("ncclSend", "ncclRecv")
    )
    return [rank.in_group(send, receive), send()]


@expect([None, [2, 1], [1, 0]])
def colours_and_keys(rank):
    def split(colour, key):
        child = c_void_p()
        assert rank.nccl.ncclCommSplit(comm, colour, key, byref(child), None) == OK
        if not child:
            return None
        rank.nccl.ncclCommCount(child, byref(size := c_int()))
        rank.nccl.ncclCommUserRank(child, byref(index := c_int()))
        return [size.value, index.value]

    comm = rank.open(connected=False)
    return [split(-1, 0), split(-5, -rank.index), split(rank.index, 0)]


@expect([OK, BAD_ARGUMENT, BAD_ARGUMENT, OK])
def finalizing_twice(rank):
    comm, nccl = rank.open(), rank.nccl
    results = [nccl.ncclCommFinalize(comm), nccl.ncclCommFinalize(comm)]
    return [*results, nccl.ncclCommRevoke(comm, 0), nccl.ncclCommDestroy(comm)]


@expect([BAD_ARGUMENT, OK, BAD_ARGUMENT, BAD_USAGE])
def revoking(rank):
    comm, revoke = rank.open(), rank.nccl.ncclCommRevoke
    return [revoke(comm, 1), revoke(comm, 0), revoke(comm, 0), rank.all_reduce(comm)]


@expect([[OK, IN_PROGRESS], OK, IN_PROGRESS, OK])
def non_blocking(rank):
    comm = rank.open(config(blocking=0), connected=False)
    results = [rank.in_group(lambda: rank.all_reduce(comm)), rank.settle(comm)]
    return [*results, rank.all_reduce(comm), rank.settle(comm)]


def holds_on_new_communicator(rank, call, connected=True):
    comm = rank.open(connected=connected)
    return rank.holds(lambda: call(comm))


@expect(True)
def init_holds(rank):
    shared = UniqueId.from_buffer_copy(rank.meet(rank.index or bytes(rank.new_id())))
    comm = c_void_p()
    return rank.holds(lambda: rank.nccl.ncclCommInitRank(byref(comm), 2, shared, rank.index))


@expect(True)
def the_first_collective_holds(rank):
    return holds_on_new_communicator(rank, rank.all_reduce, connected=False)


@expect(False)
def a_later_collective_holds(rank):
    return holds_on_new_communicator(rank, rank.all_reduce)


@expect(False)
def an_empty_collective_holds(rank):
    return holds_on_new_communicator(rank, lambda comm: rank.all_reduce(comm, 0), connected=False)


@expect(True)
def the_first_send_holds(rank):
    name = ("ncclSend", "ncclRecv")[rank.index]
    return holds_on_new_communicator(rank, lambda comm: rank.transfer(name, comm, 1 - rank.index))


@expect(True)
def a_split_holds(rank):
    def split(comm):
        return rank.nccl.ncclCommSplit(comm, -1, 0, byref(c_void_p()), None)

    return holds_on_new_communicator(rank, split)


@expect(False, from_2_32=True)
def finalizing_holds(rank):
    return holds_on_new_communicator(rank, rank.nccl.ncclCommFinalize)


@expect(False, from_2_32=True)
def destroying_an_unused_one_holds(rank):
    comm = rank.open(connected=False)
    return rank.holds(lambda: rank.nccl.ncclCommDestroy(comm))


@expect(True)
def destroying_after_a_collective_holds(rank):
    comm = rank.open()
    return rank.holds(lambda: rank.nccl.ncclCommDestroy(comm))


@expect(True)
def destroying_after_a_send_holds(rank):
    comm = rank.open(connected=False)
    assert rank.transfer(("ncclSend", "ncclRecv")[rank.index], comm, 1 - rank.index) == OK
    return rank.holds(lambda: rank.nccl.ncclCommDestroy(comm))


@expect([[OK] * 3] * 3)
def ending_two_in_a_group_in_opposite_orders(rank):
    def end(name, comms):
        call = getattr(rank.nccl, name)
        return rank.in_group(*(lambda comm=comm: call(comm) for comm in comms))

    first, second = ([rank.open(), rank.open()][:: 1 - 2 * rank.index] for _ in range(2))
    return [
        end("ncclCommDestroy", first),
        end("ncclCommFinalize", second),
        end("ncclCommDestroy", second),
    ]


@expect(True)
def destroying_in_a_group_holds(rank):
    comm = rank.open()
    return rank.holds(lambda: max(rank.in_group(lambda: rank.nccl.ncclCommDestroy(comm))))


@expect(OK)
def limits_of_ctas_that_differ(rank):
    comm = rank.open(config(min_ctas=1 + rank.index, max_ctas=4), connected=False)
    return rank.nccl.ncclCommDestroy(comm)


@expect(False)
def aborting_holds(rank):
    comm = rank.open()
    return rank.holds(lambda: rank.nccl.ncclCommAbort(comm))


def load(paths):
    if paths:
        real = Library(*paths, connects=True)
        return real.nccl, (real.set_device, real.allocate)
    nccl, cuda = load_ours()
    return nccl, (cuda.cudaSetDevice, cuda.cudaMalloc)


def play(index, peer, paths):
    rank = Rank(index, peer, *load(paths))
    rank.nccl.ncclGetVersion(byref(version := c_int()))
    for name, (function, *_) in SCENARIOS.items():
        rank.pause = SHORT_PAUSE if expected_of(name, version.value) else LONG_PAUSE
        result = function(rank)
        if index == 0:
            print(json.dumps({name: result}), flush=True)
    rank.meet()


if __name__ == "__main__":
    ends = multiprocessing.Pipe()
    index = 1 if os.fork() == 0 else 0
    ends[1 - index].close()
    play(index, ends[index], sys.argv[1:])
    if index == 0:
        os.wait()
