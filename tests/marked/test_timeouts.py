"""Timeouts pass while a peer is busy elsewhere, and never because tensor ops are slow."""

import os
import time
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import manyrank

SHORT = timedelta(seconds=0.15)
LONG = timedelta(minutes=1)
CAUGHT = "caught collective operation timeout"


def one():
    return torch.ones(1, device="cuda")


def connected_group(timeout, ranks=None):
    group = dist.new_group(ranks, LONG)
    if group != dist.GroupMember.NON_GROUP_MEMBER:
        dist.barrier(group)
        group._get_backend(torch.device("cuda"))._set_default_timeout(timeout)
    return group


def sleep_until(key):
    while not dist.distributed_c10d._get_default_store().check([key]):
        time.sleep(0.02)


def announce(key):
    dist.distributed_c10d._get_default_store().set(key, "")


def keep_rank_0_late(key="ready"):
    """Its delay begins only when the others are about to call, however busy the machine is."""
    if dist.get_rank() != 0:
        return announce(f"{key} {dist.get_rank()}")
    for peer in range(1, dist.get_world_size()):
        sleep_until(f"{key} {peer}")
    time.sleep(6 * SHORT.total_seconds())


def warnings_of(program, ranks=2):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        manyrank.run(program, ranks)
    return [w.message.finding for w in caught if isinstance(w.message, manyrank.FindingWarning)]


@pytest.mark.parametrize("is_blocking", [False, True])
def test_a_wait_raises_and_aborts_its_communicator(is_blocking):
    def program(rank):
        os.environ["TORCH_NCCL_BLOCKING_WAIT"] = str(is_blocking)
        group = connected_group(SHORT if is_blocking else LONG)
        if rank == 0:
            sleep_until("gave up")
        else:
            work = dist.all_reduce(one(), group=group, async_op=True)
            for _ in range(2):
                with pytest.raises(dist.DistBackendError, match=CAUGHT):
                    work.wait() if is_blocking else work.wait(SHORT)
            with pytest.raises(RuntimeError, match=r"was aborted|timed out"):
                dist.barrier(group)
            announce("gave up")
        dist.all_reduce(x := one())
        return x.item()

    assert manyrank.run(program, 2) == [2, 2]


def test_a_wait_that_may_be_caught_raises_even_in_a_deadlock():
    def program(rank):
        groups = [connected_group(LONG) for _ in range(2)]
        with pytest.raises(dist.DistBackendError, match=CAUGHT):
            dist.all_reduce(one(), group=groups[rank], async_op=True).wait(SHORT)

    manyrank.run(program, 2)


@pytest.mark.parametrize(("peer", "kind"), [(dist.barrier, "deadlock"), (None, "rank-failed")])
def test_a_wait_that_nothing_catches(peer, kind):
    def program(rank):
        group = connected_group(LONG)
        if rank == 1:
            dist.all_reduce(one(), group=group, async_op=True).wait(LONG if peer else SHORT)
        else:
            peer() if peer else sleep_until("never")

    with pytest.raises(manyrank.FindingError) as caught:
        manyrank.run(program, 2)
    assert caught.value.kind == kind
    assert peer or CAUGHT in str(caught.value)


def late_for_a_barrier(make_group):
    def program(rank):
        group = make_group()
        keep_rank_0_late()
        dist.barrier(group)

    return program


def with_set_timeout():
    group = connected_group(LONG)
    setter = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout
    setter(SHORT, group)
    return group


def split_with_timeout():
    dist.group.WORLD.bound_device_id = torch.device("cuda", dist.get_rank())
    dist.barrier()
    dist.barrier(group := dist.split_group(split_ranks=[[0, 1]], timeout=SHORT))
    return group


def unconnected():
    """A bound device, or nccl2, would create the communicator at once."""
    dist.barrier()
    dist.group.WORLD.bound_device_id = None
    return dist.new_group(None, SHORT, "nccl-legacy" if torch.__version__ >= "2.14" else "nccl")


def created_but_unused():
    dist.group.WORLD.bound_device_id = torch.device("cuda", dist.get_rank())
    dist.barrier()
    return dist.new_group(timeout=SHORT)


@pytest.mark.parametrize(
    "make_group", [with_set_timeout, split_with_timeout, unconnected, created_but_unused]
)
def test_a_groups_timeout_is_a_warning(make_group):
    (warning,) = warnings_of(late_for_a_barrier(make_group))
    assert (warning["kind"], warning["ranks"]) == ("timeout", [0, 1])
    assert "timeout of 0.15 s" in warning["message"]
    assert late_for_a_barrier.__code__.co_firstlineno + 4 in [s["line"] for s in warning["sites"]]


def test_a_late_peer_is_seen_through_a_chain_of_ranks():
    def program(rank):
        first, second = connected_group(LONG, [0, 1]), connected_group(SHORT, [1, 2])
        keep_rank_0_late()
        if rank != 2:
            dist.barrier(first)
        if rank != 0:
            dist.barrier(second)

    (warning,) = warnings_of(program, 3)
    assert (warning["kind"], warning["ranks"]) == ("timeout", [0, 2])


@pytest.mark.slow
def test_an_extension_covers_one_late_call():
    def program(rank):
        group = connected_group(SHORT)
        group._get_backend(torch.device("cuda"))._add_ephemeral_timeout(LONG)
        for call in (dist.all_reduce, lambda x, group: dist.broadcast(x, 0, group)):
            keep_rank_0_late(call.__name__)
            call(x := one(), group=group)
            x.item()

    (warning,) = warnings_of(program)
    assert "broadcast" in warning["message"]
    assert "all_reduce" not in warning["message"]


@pytest.mark.slow
def test_a_call_keeps_the_timeout_that_it_began_with():
    def program(rank):
        group = connected_group(LONG)
        keep_rank_0_late()
        dist.all_reduce(one(), group=group)
        group._get_backend(torch.device("cuda"))._set_default_timeout(SHORT)
        dist.barrier(group)

    assert warnings_of(program) == []


@pytest.mark.parametrize("size", [2, 1800], ids=["short ops", "long ops"])
def test_slow_tensor_ops_make_no_timeout_pass(size):
    def program(rank):
        matrix = torch.ones(size, size, dtype=torch.float64, device="cuda")
        group = connected_group(SHORT)
        for timeout in (timedelta(), SHORT):
            end = time.monotonic() + 3 * SHORT.total_seconds()
            while rank == 0 and time.monotonic() < end:
                matrix @ matrix
            dist.all_reduce(x := one(), group=group, async_op=True).wait(timeout)
            assert x.item() == 2

    assert warnings_of(program) == []
