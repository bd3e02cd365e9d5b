"""What a project's own harness does: it starts ranks for each test, and reads their exit codes."""

import multiprocessing
import tempfile

import torch
import torch.distributed as dist

# The server imports torch once, and keeps the environment that it had at the first test.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch"])


def enter(rank, size, folder):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", f"file://{folder}/store", rank=rank, world_size=size)
    total(1)


def total(count):
    x = torch.ones(count, device="cuda")
    dist.all_reduce(x)  # the sum
    return x[0].item()


def _main(body, rank, size, folder):
    enter(rank, size, folder)
    body(rank)
    dist.destroy_process_group()


def on_ranks(body, size=2):
    with tempfile.TemporaryDirectory() as folder:
        ranks = [CONTEXT.Process(target=_main, args=(body, r, size, folder)) for r in range(size)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
    return [rank.exitcode for rank in ranks]


def correct(rank):
    assert total(3) == dist.get_world_size()


def mismatch(rank):
    total(1 + rank)


def race(rank):
    x = torch.ones(1, device="cuda")
    dist.all_reduce(x, async_op=True)
    x += 1
