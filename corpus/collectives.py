"""Calls that do not match, or never come."""

import os
import signal

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

from corpus.case import case, device, ones


@case("collective-mismatch", 8, says="(6 x float32, sum)  <- the odd one out")
def one_vector_is_longer(rank: int, fixed: bool) -> None:
    x = ones(4 if fixed or rank != 0 else 6)
    dist.all_reduce(x)  # <-


@case("collective-mismatch", 4, says="disagree on the type")
def one_number_is_bfloat16(rank: int, fixed: bool) -> None:
    x = ones(1, dtype=torch.float32 if fixed or rank != 0 else torch.bfloat16)
    dist.all_reduce(x)  # <-


@case("collective-mismatch", 2, says="disagree on the reduce op")
def sum_meets_max(rank: int, fixed: bool) -> None:
    op = dist.ReduceOp.SUM if fixed or rank == 0 else dist.ReduceOp.MAX
    dist.all_reduce(ones(4), op)  # <-


@case("collective-mismatch", 3, says="disagree on the root")
def each_rank_is_its_own_root(rank: int, fixed: bool) -> None:
    dist.broadcast(ones(4), src=0 if fixed else rank)  # <-


@case("collective-mismatch", 2, says="disagree on the split sizes")
def token_counts_are_not_exchanged(rank: int, fixed: bool) -> None:
    sends = [[1, 3], [2, 2]][rank]
    receives = [[1, 2], [3, 2]][rank] if fixed else sends
    dist.all_to_all_single(ones(sum(receives)), ones(4), receives, sends)  # <-


@case("collective-mismatch", 4, says="disagree on the count")
def last_batch_is_gathered_unpadded(rank: int, fixed: bool) -> None:
    own = ones(3 if fixed or rank < 3 else 1)
    dist.all_gather([torch.empty_like(own) for _ in range(4)], own)  # <-


@case("deadlock", 4, says="rank 0 waits for ranks 1-3, which have finished")
def only_rank_0_saves_a_sharded_model(rank: int, fixed: bool) -> None:
    model = fully_shard(nn.Linear(4, 4, device=device()), mesh=init_device_mesh(device(), (4,)))
    if fixed or rank == 0:
        get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))  # <-


@case("collective-mismatch", 4, says="barrier()")
def only_rank_0_validates_through_ddp(rank: int, fixed: bool) -> None:
    model = DDP(nn.BatchNorm1d(4, device=device())).eval()
    if rank == 0:
        with torch.no_grad():
            (model.module if fixed else model)(ones(2, 4))  # <-
    dist.barrier()  # <-


@case("deadlock", 4, says="finished after")
def gather_inside_the_branch_that_prints(rank: int, fixed: bool) -> None:
    metrics = [None] * 4
    if fixed or rank == 0:
        dist.all_gather_object(metrics, {"loss": rank})  # <-


@case("deadlock", 3, says="finished after 8 NCCL calls")
def one_rank_gets_fewer_batches(rank: int, fixed: bool) -> None:
    model = DDP(nn.Linear(4, 4, device=device()))
    with model.join(enable=fixed):
        for _ in range(4 if rank < 2 else 3):
            model(ones(2, 4)).sum().backward()  # <-


@case("collective-mismatch", 4, says="Their lines first differed at collective 3")
def rank_without_tokens_skips_a_call(rank: int, fixed: bool) -> None:
    for step in range(5):
        if fixed or (rank, step) != (2, 1):
            dist.all_reduce(ones(1))
        dist.all_reduce(ones(1))  # <-
    dist.barrier()  # <-


@case("deadlock", 2, says="wait for calls that can never come")
def two_groups_in_opposite_orders(rank: int, fixed: bool) -> None:
    groups = [dist.new_group(), dist.new_group()]
    for group in groups if fixed or rank == 0 else reversed(groups):
        dist.all_reduce(ones(4), group=group)  # <-


@case("order-hazard", 2)
def two_groups_overlap_in_opposite_orders(rank: int, fixed: bool) -> None:
    groups = [dist.new_group(), dist.new_group()]
    for group in groups:
        dist.barrier(group)
    works = [
        dist.all_reduce(ones(4), group=group, async_op=True)  # <-
        for group in (groups if fixed or rank == 0 else reversed(groups))
    ]
    for work in works:
        work.wait()


@case("group-mismatch", 4, says="new_group of ranks 1, 3")
def each_rank_creates_only_its_own_group(rank: int, fixed: bool) -> None:
    halves = [0, 1] if fixed else [rank % 2]
    groups = {half: dist.new_group([half, half + 2], backend="gloo") for half in halves}  # <-
    dist.barrier(groups[rank % 2])


@case("group-mismatch", 3, says="process group 1")
def groups_are_created_in_another_order(rank: int, fixed: bool) -> None:
    wanted = [[0, 1], [1, 2]]
    for members in wanted if fixed or rank < 2 else reversed(wanted):
        dist.new_group(members)  # <-


@case("overflow", 16, says="float16")
def half_gradients_are_summed_then_divided(rank: int, fixed: bool) -> None:
    gradient = 5000 * ones(4, dtype=torch.float16) / (16 if fixed else 1)
    dist.all_reduce(gradient)  # <-
    gradient /= 1 if fixed else 16


@case("rank-failed", 4, blamed=[2], says="rank 2 was killed by SIGKILL")
def one_process_is_killed(rank: int, fixed: bool) -> None:
    for step in range(3):
        if (rank, step) == (2, 1) and not fixed:
            os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()  # <-
