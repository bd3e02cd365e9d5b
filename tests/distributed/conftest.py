"""Tests that run on every rank: manyrank run -n 4 -m pytest -x tests/distributed"""

import os

import pytest
import torch
import torch.distributed as dist


def pytest_collection_finish(session):
    if os.environ.get("WORLD_SIZE") != "4":
        raise pytest.UsageError(__doc__)


@pytest.fixture(scope="session", autouse=True)
def rank():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    yield dist.get_rank()
    dist.destroy_process_group()
