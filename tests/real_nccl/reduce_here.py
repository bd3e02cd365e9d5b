"""Makes the calls of the pickle ORDERS on our library, and replaces it with their outputs.

manyrank exec --devices RANKS -- python -m tests.real_nccl.reduce_here ORDERS
"""

import ctypes
import pickle
import sys
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path

from tests.real_nccl.calls import WIDTHS
from tests.real_nccl.driver import Driver, load_ours
from tests.real_nccl.library import UniqueId

BY_THE_POINTERS = 4  # cudaMemcpyDefault


def upload(cuda, device, data):
    cuda.cudaSetDevice(device)
    pointer = c_void_p()
    assert cuda.cudaMalloc(byref(pointer), c_size_t(len(data))) == 0
    assert cuda.cudaMemcpy(pointer, data, c_size_t(len(data)), BY_THE_POINTERS) == 0
    return pointer.value


def download(cuda, device, address, size):
    cuda.cudaSetDevice(device)
    data = ctypes.create_string_buffer(size)
    assert cuda.cudaMemcpy(data, c_void_p(address), c_size_t(size), BY_THE_POINTERS) == 0
    return data.raw


def reduce(driver, cuda, group, inputs):
    """The inputs and the outputs are bytes, for each call and each rank."""
    sizes = [call.count * WIDTHS[call.type] for call in group.calls]
    buffers = [
        [(upload(cuda, *own), upload(cuda, own[0], bytes(size))) for own in enumerate(of_call)]
        for size, of_call in zip(sizes, inputs, strict=True)
    ]
    driver.run(group, lambda rank, index: buffers[index][rank])
    return [
        [download(cuda, rank, output, size) for rank, (_, output) in enumerate(of_call)]
        for size, of_call in zip(sizes, buffers, strict=True)
    ]


def main(orders):
    ranks, splits, work = pickle.loads(orders.read_bytes())
    nccl, cuda = load_ours()
    nccl.ncclGetUniqueId(byref(unique_id := UniqueId()))
    driver = Driver(nccl, cuda.cudaSetDevice, unique_id, ranks, range(ranks), splits)
    orders.write_bytes(pickle.dumps([reduce(driver, cuda, *one) for one in work]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
