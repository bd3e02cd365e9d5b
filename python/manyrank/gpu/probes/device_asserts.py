"""Bad indices, which a kernel may answer with an assert that ends the process's use of the GPU."""

import torch.nn.functional as F
from torch import nn

from manyrank.gpu.probes.common import longs, rand, which_raise

PROBES = which_raise(
    {
        "embedding index out of range": lambda: nn.Embedding(3, 2).cuda()(longs(3)),
        "cross_entropy target out of range": lambda: F.cross_entropy(rand(2, 3), longs(0, 3)),
        "one_hot class out of range": lambda: F.one_hot(longs(5), 3),
    }
)
