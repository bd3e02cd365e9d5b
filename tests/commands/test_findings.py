import pytest


def test_counts_differ(shell):
    outcome = shell.run(
        4,
        """
        rank = join()
        dist.all_reduce(ones(6 if rank == 0 else 4))  # call
        """,
    )
    finding = outcome.finding("collective-mismatch", [0, 1, 2, 3])
    line = shell.line("call")
    assert shell.sites(finding) == [(rank, line) for rank in range(4)]
    assert outcome.err == (
        "manyrank: collective-mismatch: the ranks disagree on the count of collective 1\n"
        f"  rank 0     script.py:{line}  all_reduce(6 x float32, sum)  <- the odd one out\n"
        f"  ranks 1-3  script.py:{line}  all_reduce(4 x float32, sum)\n"
        "  Pass the same number of elements on all ranks.\n"
    )
    assert (outcome.report["format"], outcome.report["ranks"]) == (1, 4)
    assert finding["severity"] == "error"


def test_a_subgroup_is_reported_in_global_ranks(shell):
    outcome = shell.run(
        4,
        """
        rank = join(eager=False)
        group = dist.new_group([1, 3])
        if rank % 2:
            dist.broadcast(ones(2), rank, group)  # call
        """,
    )
    finding = outcome.finding("collective-mismatch", [1, 3])
    assert shell.sites(finding) == [(1, shell.line("call")), (3, shell.line("call"))]
    assert "root of collective 1 in the group of ranks 1, 3" in finding["message"]
    assert "from rank 3" in finding["message"]


def test_split_sizes_differ(shell):
    outcome = shell.run(
        2,
        """
        rank = join()
        dist.all_to_all_single(ones(3), ones(3), [1, 2], [1, 2])  # call
        """,
    )
    finding = outcome.finding("collective-mismatch", [0, 1])
    assert shell.sites(finding) == [(0, shell.line("call")), (1, shell.line("call"))]
    assert "sends 2 x float32 to rank 1" in finding["message"]


@pytest.mark.parametrize(
    ("receive", "difference"),
    [("ones(2, 3), 0, tag=1", "tag"), ("ones(3, 2).t(), 0", "memory layout")],
)
def test_a_send_and_its_receive_differ(shell, receive, difference):
    outcome = shell.run(
        2,
        f"""
        if join(eager=False) == 0:
            dist.send(ones(2, 3), 1)  # send
        else:
            dist.recv({receive})  # receive
        """,
    )
    finding = outcome.finding("p2p-mismatch", [0, 1])
    assert shell.sites(finding) == [(0, shell.line("send")), (1, shell.line("receive"))]
    assert f"differ in {difference}" in finding["message"]


@pytest.mark.parametrize("eager", [True, False])
def test_both_ranks_send_first(shell, eager):
    outcome = shell.run(
        2,
        f"""
        rank, x = join(eager={eager}), ones(1)
        for call in (dist.recv, dist.send) if rank else (dist.send, dist.recv):
            call(x, 1 - rank)  # connects
        dist.send(x, 1 - rank)  # send
        dist.recv(x, 1 - rank)
        print(x.item())  # read
        """,
    )
    lines = shell.line("send"), shell.line("read")
    sites = shell.sites(outcome.finding("deadlock", [0, 1]))
    assert sites == [(rank, line) for rank in (0, 1) for line in lines]
    assert outcome.out == ""


def test_a_rank_runs_out_of_batches_inside_ddp(shell):
    outcome = shell.run(
        2,
        """
        rank = join()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2).cuda())
        for step in range(3 + rank):
            model(ones(2)).sum().backward()  # step
        """,
    )
    finding = outcome.finding("deadlock", [0, 1])
    assert shell.sites(finding) == [(1, shell.line("step"))]
    assert "rank 1 waits for rank 0, which has finished" in finding["message"]


def test_a_rank_never_joins(shell):
    outcome = shell.run(
        3,
        """
        if os.environ["RANK"] != "2":
            dist.init_process_group("nccl")
            dist.barrier()  # call
        """,
    )
    finding = outcome.finding("deadlock", [0, 1, 2])
    assert shell.sites(finding) == [(0, shell.line("call")), (1, shell.line("call"))]


def test_catching_the_error_does_not_hide_the_finding(shell):
    script = shell.write(
        """
        def work(rank):
            join(rank, 2)
            try:
                dist.all_reduce(ones(1 + rank))  # call
                torch.cuda.synchronize()
            except RuntimeError as error:
                print(str(error).split(":")[0])

        if __name__ == "__main__":
            torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
        """
    )
    outcome = shell.call("python", script, MANYRANK_DEVICES="2")
    assert shell.sites(outcome.finding("collective-mismatch", [0, 1]))[0] == (0, shell.line("call"))
    assert outcome.out == "collective-mismatch\n" * 2


def test_no_rank_selects_a_device(shell):
    outcome = shell.run(2, 'dist.init_process_group("nccl")\ndist.all_reduce(ones(1))  # call')
    finding = outcome.finding("duplicate-device", [0, 1])
    assert shell.sites(finding) == [(0, shell.line("call")), (1, shell.line("call"))]


def test_an_exception_is_shown_once_and_comes_first(shell):
    outcome = shell.run(
        4,
        """
        if join() == 2:
            raise KeyError("lost")  # raise
        dist.barrier()
        """,
    )
    finding = outcome.finding("rank-failed", [2], status=1)
    assert shell.sites(finding) == [(2, shell.line("raise"))]
    assert "KeyError: 'lost'" in finding["message"]
    assert outcome.err.count("Traceback") == 1


def test_a_device_chosen_by_global_rank_fails_on_the_second_node(shell):
    body = 'torch.cuda.set_device(int(os.environ["RANK"]))  # call'
    finding = shell.run(2, body, "--nodes", 2).finding("rank-failed", [1], status=1)
    assert shell.sites(finding) == [(1, shell.line("call"))]
    assert "invalid device ordinal" in finding["message"]


def test_the_memory_cap(shell):
    outcome = shell.run(1, "kept = ones(100_000)\nkept = kept.repeat(2)  # call", "--memory", "1m")
    finding = outcome.finding("out-of-memory", [0], status=1)
    assert shell.sites(finding) == [(0, shell.line("call"))]


def test_a_wait_that_the_engine_cannot_see_meets_the_watchdog(shell):
    outcome = shell.run(
        2,
        """
        if join() == 0:
            dist.barrier()  # call
        time.sleep(1000)
        """,
        "--timeout",
        2,
    )
    assert shell.sites(outcome.finding("stall", [0, 1])) == [(0, shell.line("call"))]


def test_a_second_thread_may_make_the_missing_call(shell):
    shell.run(
        2,
        """
        import threading
        rank = join(eager=False)
        first, second = dist.new_group(), dist.new_group()

        def later():
            time.sleep(0.5)
            torch.cuda.set_device(rank)
            dist.barrier(first)

        if rank == 0:
            threading.Thread(target=later).start()
        else:
            dist.barrier(first)
        dist.barrier(second)
        """,
    ).clean()
