"""PyTorch's own distributed tests, which ship inside torch. In this folder, run:

BACKEND=nccl WORLD_SIZE=2 manyrank exec --devices 2 -- python -m pytest test_torch_distributed.py
"""

import torch
from torch.testing._internal.distributed import distributed_test

torch.backends.cuda.matmul.allow_tf32 = False


class TestNccl(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._spawn_processes()
