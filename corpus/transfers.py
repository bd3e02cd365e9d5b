"""Sends and receives."""

import torch
import torch.distributed as dist

from corpus.case import case, ones


@case("deadlock", 2, says="send(1 x float32, to rank 1) waits for rank 1")
def both_send_first(rank: int, fixed: bool) -> None:
    calls = [dist.send, dist.recv]
    for call in reversed(calls) if fixed and rank == 1 else calls:
        call(ones(1), 1 - rank)  # <-


@case("deadlock", 4)
def ring_receives_first(rank: int, fixed: bool) -> None:
    inbox, before, after = ones(4), (rank - 1) % 4, (rank + 1) % 4
    if fixed:
        ops = [dist.P2POp(dist.irecv, inbox, before), dist.P2POp(dist.isend, ones(4), after)]
        for work in dist.batch_isend_irecv(ops):
            work.wait()
    else:
        dist.recv(inbox, before)  # <-
        dist.send(ones(4), after)


@case("deadlock", 2, says="is connecting to a peer")
def first_send_should_overlap_with_compute(rank: int, fixed: bool) -> None:
    by_sender, peer = [dist.new_group(), dist.new_group()], 1 - rank
    for group in by_sender:
        dist.barrier(group)
    send = dist.P2POp(dist.isend, ones(4), peer, by_sender[0 if fixed else rank])
    receive = dist.P2POp(dist.irecv, ones(4), peer, by_sender[0 if fixed else peer])
    works = []
    for batch in [[send, receive]] if fixed else [[send], [receive]]:
        works += dist.batch_isend_irecv(batch)  # <-
    for work in works:
        work.wait()


@case("deadlock", 2, says="is connecting to a peer")
def only_one_stage_batches_its_first_exchange(rank: int, fixed: bool) -> None:
    dist.barrier()
    calls = [dist.isend, dist.irecv] if rank == 0 else [dist.irecv, dist.isend]
    ops = [dist.P2POp(call, ones(4), 1 - rank) for call in calls]
    for batch in [ops] if fixed or rank == 0 else [ops[:1], ops[1:]]:
        for work in dist.batch_isend_irecv(batch):  # <-
            work.wait()


@case("p2p-mismatch", 2, says="NCCL ignores tags")
def tags_are_received_in_another_order(rank: int, fixed: bool) -> None:
    if rank == 0:
        works = [dist.isend(ones(4), 1, tag=tag) for tag in (1, 2)]  # <-
    else:
        works = [dist.irecv(ones(4), 0, tag=tag) for tag in ((1, 2) if fixed else (2, 1))]  # <-
    for work in works:
        work.wait()


@case("p2p-mismatch", 2, says="differ in size")
def receive_buffer_is_too_large(rank: int, fixed: bool) -> None:
    if rank == 0:
        dist.send(ones(4), 1)  # <-
    else:
        dist.recv(ones(4 if fixed else 8), 0)  # <-


@case("p2p-mismatch", 2, says="differ in type")
def stage_sends_bfloat16_and_next_expects_float16(rank: int, fixed: bool) -> None:
    if rank == 0:
        dist.send(ones(4, dtype=torch.bfloat16), 1)  # <-
    else:
        dist.recv(ones(4, dtype=torch.bfloat16 if fixed else torch.float16), 0)  # <-


@case("p2p-mismatch", 2, says="differ in memory layout")
def transposed_activation_is_sent(rank: int, fixed: bool) -> None:
    if rank == 0:
        activation = ones(2, 3).t()
        dist.send(activation.contiguous() if fixed else activation, 1)  # <-
    else:
        dist.recv(ones(3, 2), 0)  # <-


@case("deadlock", 3, blamed=[1, 2], says="rank 2, which has finished")
def last_stage_receives_one_microbatch_less(rank: int, fixed: bool) -> None:
    for _ in range(3 if fixed or rank < 2 else 2):
        x = ones(4)
        if rank > 0:
            dist.recv(x, rank - 1)
        if rank < 2:
            dist.send(x, rank + 1)  # <-
