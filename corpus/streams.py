"""Memory that two streams use in no order. On a GPU these are right until the link is slow."""

import torch
import torch.distributed as dist

from corpus.case import case, device, ones


@case("stream-race", 4, says="call wait()")
def handle_is_dropped(rank: int, fixed: bool) -> None:
    gradient = ones(4)
    work = dist.all_reduce(gradient, async_op=True)  # <-
    if fixed:
        work.wait()
    gradient /= 4  # <-


@case("stream-race", 2, says="recv writes it")
def message_is_read_before_wait(rank: int, fixed: bool) -> None:
    inbox = ones(4)
    ops = [dist.P2POp(dist.isend, ones(4), 1 - rank), dist.P2POp(dist.irecv, inbox, 1 - rank)]
    works = dist.batch_isend_irecv(ops)  # <-
    for work in works if fixed else []:
        work.wait()
    inbox.sum().item()  # <-


@case("stream-race", 2, blamed=[0], says="send reads it")
def send_buffer_is_refilled(rank: int, fixed: bool) -> None:
    buffer = ones(4)
    if rank == 1:
        dist.recv(buffer, 0)
        return
    work = dist.isend(buffer, 1)  # <-
    if fixed:
        work.wait()
    buffer.zero_()  # <-
    if not fixed:
        work.wait()


@case("stream-race", 3, says="two calls of one group")
def ring_sends_and_receives_in_one_buffer(rank: int, fixed: bool) -> None:
    block = ones(4)
    inbox = torch.empty_like(block) if fixed else block
    ops = [
        dist.P2POp(dist.isend, block, (rank + 1) % 3),
        dist.P2POp(dist.irecv, inbox, (rank - 1) % 3),
    ]
    for work in dist.batch_isend_irecv(ops):  # <-
        work.wait()


@case("stream-race", 2, says="make the second stream wait")
def bucket_is_refilled_while_a_side_stream_reduces_it(rank: int, fixed: bool) -> None:
    bucket, main, side = ones(4), torch.cuda.current_stream(), torch.cuda.Stream()
    side.wait_stream(main)
    with torch.cuda.stream(side):
        dist.all_reduce(bucket)  # <-
    if fixed:
        main.wait_stream(side)
    bucket.fill_(2)  # <-


@case("stream-race", 2, says="wait_stream")
def side_stream_starts_before_its_input_is_ready(rank: int, fixed: bool) -> None:
    gradient, side = ones(4), torch.cuda.Stream()
    gradient *= 2  # <-
    if fixed:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        dist.all_reduce(gradient)  # <-
    side.synchronize()


@case("stream-race", 2)
def event_is_recorded_too_early(rank: int, fixed: bool) -> None:
    x, side = ones(4), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        early = side.record_event()
        dist.all_reduce(x)  # <-
        late = side.record_event()
    (late if fixed else early).wait()
    x.sum()  # <-


@case("stream-race", 2)
def buckets_overlap_by_one_element(rank: int, fixed: bool) -> None:
    flat = ones(8)
    work = dist.all_reduce(flat[: 4 if fixed else 5], async_op=True)  # <-
    flat[4:].mul_(2)  # <-
    work.wait()


@case("use-after-free", 2, says="record_stream")
def temporary_is_freed_under_a_side_stream(rank: int, fixed: bool) -> None:
    shard, whole, side = ones(4), ones(8), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        dist.all_gather_into_tensor(whole, shard)  # <-
    if fixed:
        shard.record_stream(side)
    del shard  # <-
    torch.zeros(4, device="cuda")  # <-


@case("use-after-free", 2)
def prefetched_batch_returns_to_the_copy_stream(rank: int, fixed: bool) -> None:
    main, copying = torch.cuda.current_stream(), torch.cuda.Stream()
    for _ in range(3):
        with torch.cuda.stream(copying):
            batch = torch.ones(4).pin_memory().to("cuda", non_blocking=True)  # <-
        main.wait_stream(copying)
        if fixed:
            batch.record_stream(main)
        dist.all_reduce(batch.sum())  # <-


@case("use-after-free", 2)
def storage_is_released_before_wait(rank: int, fixed: bool) -> None:
    gradient, shard = ones(8), ones(4)
    work = dist.reduce_scatter_tensor(shard, gradient, async_op=True)  # <-
    if fixed:
        work.wait()
    gradient.untyped_storage().resize_(0)  # <-
    torch.zeros(8, device=device())  # <-
    if not fixed:
        work.wait()
