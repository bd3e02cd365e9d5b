"""Tests of one process on two virtual devices: manyrank exec --devices 2 -- pytest tests/device"""

import pytest
import torch

from manyrank import torch_compat


def pytest_collection_finish(session):
    if not torch_compat.is_installed() or torch.cuda.device_count() != 2:
        raise pytest.UsageError(__doc__)
