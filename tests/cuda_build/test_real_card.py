"""As much of the real card's path as a CUDA build of torch can take without a GPU."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import torch, torch.distributed as dist
assert torch.cuda.device_count() == 2 and torch.device("cuda", 1) == torch.device("cuda:0")
assert torch.cuda._get_device_index(1) == 0 and not torch.cuda.is_available()
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
dist.all_reduce(torch.ones(1))
print(dist.ProcessGroupNCCL.__module__)
"""


def output_of(program, **variables):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "LD_LIBRARY_PATH": ""} | variables
    return subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)


@pytest.mark.parametrize(("comm", "owner"), [("fake", "manyrank"), ("nccl", "torch")])
def test_torch_keeps_its_own_cuda(comm, owner):
    assert output_of(PROGRAM, MANYRANK_ON="gpu", MANYRANK_COMM=comm).startswith(owner)


def test_conform_finds_the_real_libraries():
    program = """
from manyrank.gpu.conform import libraries, worker
nccl = libraries.Nccl()
print(nccl.is_real, all(map(nccl.has, worker.FUNCTIONS.values())))
try:
    libraries.Cuda().select(0)
except libraries.LibraryError as error:
    print(error)
"""
    assert output_of(program).startswith("True True\ncudaGetDeviceCount: ")
