"""One process of a job on the real library. It drives all GPUs of its node.

It reads its orders from standard input, and writes what the kernels were told to standard output,
both as pickles. The first node first writes the communicator's id, which all then read.
"""

import os
import pickle
import sys
from ctypes import byref

from tests.real_nccl.driver import Driver
from tests.real_nccl.library import Library, UniqueId, works_of


def buffers_of(_rank, index):
    """No kernel runs, so a buffer is only an address. It tells the calls of a group apart."""
    return (1 << 45) + (index << 34), (1 << 46) + (index << 34)


def main():
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # NCCL prints its version there
    paths, machine, index, splits, groups = pickle.load(sys.stdin.buffer)
    library = Library(*paths, nvls=machine.nvls, network_cards=machine.network_cards)
    if index == 0:
        library.nccl.ncclGetUniqueId(byref(unique_id := UniqueId()))
        pickle.dump(bytes(unique_id), results)
        results.flush()
    unique_id = UniqueId.from_buffer_copy(pickle.load(sys.stdin.buffer))
    ranks = range(index * machine.gpus, (index + 1) * machine.gpus)
    driver = Driver(library.nccl, library.set_device, unique_id, machine.ranks, ranks, splits)

    channels, works = {}, []
    for group in groups:
        driver.run(group, buffers_of)
        launches = [library.launches(device) for device in range(machine.gpus)]
        for rank, own in zip(ranks, launches, strict=True):
            if (group.split, rank) not in channels:
                channels[group.split, rank] = library.channels_of(own[0])
        found = {at: work for launch in launches[0] for at, work in works_of(launch).items()}
        works.append([found.get(buffers_of(0, i)[0]) for i in range(len(group.calls))])
    pickle.dump((channels, works), results)
    results.flush()
    sys.stdin.read()  # the other nodes may still need this one
    os._exit(0)


if __name__ == "__main__":
    main()
