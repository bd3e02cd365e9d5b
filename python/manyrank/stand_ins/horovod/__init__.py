"""What `import horovod.torch` gives in a job: Horovod 0.28.1's interface, over the fake NCCL."""

# ruff: noqa: F401, F403
import torch  # first, since that installs the devices

from manyrank.stand_ins.horovod.basics import *
from manyrank.stand_ins.horovod.collectives import (
    allgather,
    allreduce,
    alltoall,
    broadcast,
    grouped_allgather,
    grouped_allreduce,
    grouped_reducescatter,
    reducescatter,
)
from manyrank.stand_ins.horovod.compression import Compression
from manyrank.stand_ins.horovod.handles import (
    allgather_async,
    allreduce_,
    allreduce_async,
    allreduce_async_,
    alltoall_async,
    barrier,
    broadcast_,
    broadcast_async,
    broadcast_async_,
    grouped_allgather_async,
    grouped_allreduce_,
    grouped_allreduce_async,
    grouped_allreduce_async_,
    grouped_reducescatter_async,
    join,
    poll,
    reducescatter_async,
    sparse_allreduce_async,
    synchronize,
)
from manyrank.stand_ins.horovod.helpers import (
    allgather_object,
    broadcast_object,
    broadcast_optimizer_state,
    broadcast_parameters,
)
from manyrank.stand_ins.horovod.optimizer import DistributedOptimizer
from manyrank.stand_ins.horovod.sync_batch_norm import SyncBatchNorm
