"""Kills one rank of an endless, mixed job at a random moment, as often as the argument says."""

import os
import random
import sys
import threading
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

import manyrank

RANKS = 4
PIDS = int(Path("/proc/sys/kernel/pid_max").read_text())


def endless(rank):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8).cuda())
    large = torch.zeros(1 << 19, device="cuda")
    while True:
        model(torch.ones(2, 8, device="cuda")).sum().backward()
        pair, _ = dist.new_subgroups(2)
        work = dist.all_reduce(large, async_op=True)
        ring = [
            dist.P2POp(dist.isend, torch.ones(3, device="cuda"), (rank + 1) % RANKS),
            dist.P2POp(dist.irecv, torch.empty(3, device="cuda"), (rank - 1) % RANKS),
        ]
        for one in (work, *dist.batch_isend_irecv(ring)):
            one.wait()
        dist.all_gather_object([None, None], rank, pair)
        dist.barrier()


def kill(server, rank, delay):
    while len(children := server.children()) <= rank:
        time.sleep(0.001)
    victim = sorted(children, key=lambda child: (child.pid - server.pid) % PIDS)[rank]
    time.sleep(delay)
    victim.kill()


manyrank.run(lambda rank: None, RANKS)
(server,) = psutil.Process().children()
draws, runs, files = random.Random(0), int(sys.argv[1]), server.num_fds()
for _ in range(runs):
    rank = draws.randrange(RANKS)
    threading.Thread(target=kill, args=(server, rank, 0.4 * draws.random() ** 2)).start()
    try:
        manyrank.run(endless, RANKS, timeout=30)
    except manyrank.FindingError as error:
        assert str(error).startswith(f"rank-failed: rank {rank} was killed by SIGKILL"), error
    assert not server.children()
assert server.num_fds() <= files + RANKS, os.listdir(f"/proc/{server.pid}/fd")
print("named", runs)
