"""The threads and processes that ordinary scripts start neither hide a finding nor cause one."""

import socket

import pytest

# Each keeps a thread that has used the device alive, and idle, while `step` runs.
LOOPS = {
    "pinned loader": """
        data = torch.utils.data.DataLoader(torch.ones(100, 1), num_workers=1, pin_memory=True)
        for _ in data:
            step()
        """,
    "prefetcher and an idle pool": """
        import queue, threading
        from concurrent.futures import ThreadPoolExecutor
        batches, pool = queue.Queue(1), ThreadPoolExecutor(1)
        pool.submit(lambda: (torch.cuda.set_device(rank), dist.barrier())).result()

        def prefetch():
            with torch.cuda.stream(torch.cuda.Stream(rank)):
                while True:
                    batches.put(torch.ones(1).to(rank))

        threading.Thread(target=prefetch, daemon=True).start()
        step()
        """,
    "a main thread that joins": """
        import threading
        worker = threading.Thread(target=lambda: (torch.cuda.set_device(rank), step()))
        worker.start()
        worker.join()
        """,
}
STEP = """
        rank = join()

        def step():
            dist.recv(x := ones(1), 1 - rank); x.item()  # call
"""


@pytest.mark.parametrize("loop", LOOPS)
def test_idle_threads_do_not_hide_a_deadlock(shell, loop):
    finding = shell.run(2, STEP + LOOPS[loop], "--timeout", 60).finding("deadlock", [0, 1])
    assert shell.sites(finding) == [(0, shell.line("call")), (1, shell.line("call"))]


def test_a_slow_thread_that_has_used_the_device_may_still_make_the_call(shell):
    body = """
        import threading
        rank = join(eager=False)
        first, second = dist.new_group(), dist.new_group()

        def later():
            torch.cuda.set_device(rank)
            ones(1)
            time.sleep(7)
            dist.barrier(first)

        threading.Thread(target=later).start() if rank == 0 else dist.barrier(first)
        dist.barrier(second)
        """
    shell.run(2, body).clean()


def test_a_checkpoint_writer_is_no_rank(shell):
    body = """
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

        if __name__ == "__main__":
            join()
            dist.all_reduce(x := ones(4))
            options = {"checkpoint_id": "saved", "process_group": dist.new_group(backend="gloo")}
            kind = AsyncCheckpointerType.PROCESS
            dcp.async_save({"x": x}, async_checkpointer_type=kind, **options).result()
            dist.barrier()
            dcp.load(state := {"x": ones(4)}, **options)
            print(state["x"].sum().item())
        """
    outcome = shell.call("manyrank", "run", "-n", 2, shell.write(body), MASTER_ADDR="127.0.0.1")
    assert (outcome.clean().out, outcome.report["notices"]) == ("8.0\n8.0\n", [])


SPAWN = """
    def work(rank, size):
        os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="{port}")
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl", rank=rank, world_size=size)
        dist.all_reduce(x := ones(1))
        print(x.item())

    if __name__ == "__main__":
        size = torch.cuda.device_count()
        torch.multiprocessing.start_processes(work, (size,), size, start_method="{method}")
    """


def run_spawning(shell, ranks, method):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    outcome = shell.run(ranks, SPAWN.format(port=port, method=method))
    assert "MANYRANK_DEVICES=N python SCRIPT" in outcome.err
    return outcome


def test_a_script_that_spawns_its_ranks_runs_under_one_rank(shell):
    assert run_spawning(shell, 1, "spawn").clean().out == "1.0\n"


def test_under_several_it_is_told_how_to(shell):
    outcome = run_spawning(shell, 2, "fork")
    finding = outcome.report["findings"][0]
    assert (outcome.status, finding["kind"]) == (1, "rank-failed")
    assert "each of 2 ranks would start a world of its own" in finding["message"]


def test_a_child_may_do_its_ranks_work(shell):
    body = """
        child = torch.multiprocessing.get_context("fork").Process(
            target=lambda: (join(), dist.barrier())
        )
        child.start()
        child.join()
        """
    assert shell.run(2, body).clean().report["checked_calls"] == 2


def test_a_store_gives_its_own_address_as_a_number(shell):
    """Any other answer has come from a name server."""
    body = "join()\ndist.barrier()"
    outcome = shell.call("manyrank", "run", "-n", 1, shell.write(body), TORCH_CPP_LOG_LEVEL="INFO")
    assert "has connected to [::ffff:127.0.0.1]" in outcome.clean().err
    assert "cannot be retrieved" not in outcome.err
