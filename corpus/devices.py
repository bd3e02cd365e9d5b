"""Tensors in the wrong place."""

import io
import os

import torch
import torch.distributed as dist

from corpus.case import case, device, ones


def join(index: int | None) -> None:
    if device() == "cuda" and index is not None:
        torch.cuda.set_device(index)
    dist.init_process_group("nccl" if device() == "cuda" else "gloo")


@case("duplicate-device", 4, joins=True)
def no_rank_selects_a_device(rank: int, fixed: bool) -> None:
    join(rank if fixed else None)
    dist.all_reduce(ones(4))  # <-


@case("rank-failed", 2, says="No backend type associated with device type cpu")
def metric_is_kept_on_the_cpu(rank: int, fixed: bool) -> None:
    correct = torch.tensor([7], device=device() if fixed else "cpu")
    dist.all_reduce(correct)  # <-


@case("rank-failed", 4, nodes=2, blamed=[2, 3], joins=True, says="Choose the device by local rank")
def device_is_chosen_by_global_rank(rank: int, fixed: bool) -> None:
    if device() == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) if fixed else rank)  # <-
    join(None)
    dist.all_reduce(ones(4))


@case("foreign-device", 3, blamed=[1, 2], says="cuda:0, the device of rank 0")
def checkpoint_is_loaded_without_map_location(rank: int, fixed: bool) -> None:
    file = io.BytesIO()
    torch.save(ones(4), file)
    saved = [file.getvalue()]
    dist.broadcast_object_list(saved)
    torch.load(io.BytesIO(saved[0]), map_location="cpu" if fixed else None)  # <-


@case("out-of-memory", 4, blamed=[0], says="rank 0 ran out of memory")
def rank_0_gathers_everything_on_its_device(rank: int, fixed: bool) -> None:
    shard = ones(1 << 18)
    if device() == "cuda":
        torch.cuda.set_per_process_memory_fraction(
            3.5 * shard.nbytes / torch.cuda.mem_get_info()[1]
        )
    if rank != 0:
        dist.send(shard, 0)
        return
    parts = []
    for peer in range(1, 4):
        part = torch.empty_like(shard)  # <-
        dist.recv(part, peer)
        parts.append(part.cpu() if fixed else part)


@case("invalid-buffer", 2, says="overlaps its input")
def in_place_gather_from_the_wrong_block(rank: int, fixed: bool) -> None:
    whole = ones(8)
    dist.all_gather_into_tensor(whole, whole.chunk(2)[rank if fixed else 1 - rank])  # <-
