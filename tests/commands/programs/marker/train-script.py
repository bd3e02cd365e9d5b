"""No import statement finds this file. The conftest.py loads it as train_script."""

import torch

DTYPE = torch.float32


def dtype():
    return DTYPE
