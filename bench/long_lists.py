"""Ops on long lists of tensors: for each of CASES, rank 0 prints the least seconds of a few tries.

The argument is the length of the lists. It needs two ranks.
"""

import os
import random
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

TRIES = 5
Tensors = list[Tensor]
Case = Callable[[int], Callable[[], object]]  # makes the lists, and returns what is to be timed


def separate(length: int) -> Tensors:
    return [torch.ones(4, device="cuda") for _ in range(length)]


def views(length: int) -> Tensors:
    """Of one flat buffer, in no order of address."""
    parts = list(torch.ones(4 * length, device="cuda").split(4))
    random.Random(0).shuffle(parts)
    return parts


def on(make: Callable[[int], Tensors], op: Callable[[Tensors], object]) -> Case:
    def prepare(length: int) -> Callable[[], object]:
        tensors = make(length)
        return lambda: op(tensors)

    return prepare


def add_one(tensors: Tensors) -> None:
    torch._foreach_add_(tensors, 1)


def unscale(tensors: Tensors) -> None:
    found, scale = torch.zeros(1, device="cuda"), torch.ones(1, device="cuda")
    torch._amp_foreach_non_finite_check_and_unscale_(tensors, found, scale)


def start_all_reduce(tensors: Tensors) -> dist.Work:
    return dist.group.WORLD.allreduce_coalesced(tensors)


def during_all_reduce(op: Callable[[Tensors], object]) -> Callable[[Tensors], None]:
    def run(tensors: Tensors) -> None:
        work = start_all_reduce(tensors[::2])
        op(tensors[1::2])
        work.wait()

    return run


def add_on_two_streams(tensors: Tensors) -> None:
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    add_one(tensors[::2])
    with torch.cuda.stream(side):
        add_one(tensors[1::2])


def swap(tensors: Tensors) -> None:
    peer = 1 - dist.get_rank()
    ops = [dist.P2POp(dist.irecv if i % 2 else dist.isend, x, peer) for i, x in enumerate(tensors)]
    for work in dist.batch_isend_irecv(ops):
        work.wait()


CASES: dict[str, Case] = {
    "cat": on(separate, torch.cat),
    "stack of views": on(views, torch.stack),
    "foreach add": on(separate, add_one),
    "foreach unscale": on(separate, unscale),
    "foreach on two streams": on(views, add_on_two_streams),
    "coalesced all_reduce": on(views, lambda tensors: start_all_reduce(tensors).wait()),
    "batch_isend_irecv": on(views, swap),
    "cat during a transfer": on(views, during_all_reduce(torch.cat)),
    "foreach during a transfer": on(views, during_all_reduce(add_one)),
    "frees during a transfer": on(separate, during_all_reduce(torch._foreach_neg)),
}


def seconds(run: Callable[[], object]) -> float:
    dist.barrier()
    start = time.perf_counter()
    run()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def main() -> None:
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    for name, case in CASES.items():
        run = case(int(sys.argv[1]))
        least = min(seconds(run) for _ in range(TRIES))
        if dist.get_rank() == 0:
            print(f"{name}: {least}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
