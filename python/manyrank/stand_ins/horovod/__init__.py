"""What `import horovod.torch` gives in a job: Horovod 0.28.1's interface, over the fake NCCL."""

# ruff: noqa: F401
from typing import Any

import torch  # first, since that installs the devices

from manyrank.stand_ins.horovod.basics import (
    Compression,
    cross_rank,
    cross_size,
    global_process_set,
    init,
    is_homogeneous,
    is_initialized,
    local_rank,
    local_size,
    rank,
    shutdown,
    size,
)
from manyrank.stand_ins.horovod.basics import Missing as _Missing
from manyrank.stand_ins.horovod.collectives import (
    allgather,
    allgather_async,
    allreduce,
    allreduce_,
    allreduce_async,
    allreduce_async_,
    alltoall,
    alltoall_async,
    barrier,
    broadcast,
    broadcast_,
    broadcast_async,
    broadcast_async_,
    grouped_allgather,
    grouped_allgather_async,
    grouped_allreduce,
    grouped_allreduce_,
    grouped_allreduce_async,
    grouped_allreduce_async_,
    grouped_reducescatter,
    grouped_reducescatter_async,
    join,
    poll,
    reducescatter,
    reducescatter_async,
    synchronize,
)
from manyrank.stand_ins.horovod.helpers import (
    allgather_object,
    broadcast_object,
    broadcast_optimizer_state,
    broadcast_parameters,
)
from manyrank.stand_ins.horovod.optimizer import DistributedOptimizer
from manyrank.stand_ins.horovod.requests import Adasum, Average, Max, Min, Product, Sum
from manyrank.stand_ins.horovod.session import HorovodInternalError

# It poses as a build with NCCL and Gloo.
_BUILT = dict.fromkeys("cuda_built gloo_built gloo_enabled".split(), True) | {"nccl_built": 22705}
_NOT_BUILT = "mpi_built mpi_enabled rocm_built ddl_built ccl_built".split()


def __getattr__(name: str) -> Any:
    if name in _BUILT or name in _NOT_BUILT:
        return lambda: _BUILT.get(name, False)
    raise _Missing(f"horovod.torch.{name}")
