"""Tests of one process on two virtual devices: manyrank exec --devices 2 -- pytest tests/device"""

import pytest
import torch

from manyrank import device


def pytest_collection_finish(session):
    if not device.is_installed() or torch.cuda.device_count() != 2:
        raise pytest.UsageError(__doc__)
