"""file-race under each way of starting a job."""

import socket

import pytest

TORCHRUN = "torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2".split()
EARLY_WRITE = """
    if os.environ["RANK"] == "0":
        open("vocabulary", "w").close()  # write
    else:
        open("vocabulary").close()  # read
    join()
    dist.barrier()
    """


def race_of(outcome, ranks):
    (finding,) = outcome.report["findings"]
    assert (outcome.status, finding["severity"]) == (0, "warning"), outcome.err
    assert (finding["kind"], finding["ranks"]) == ("file-race", ranks)
    return finding


def test_both_lines_are_named_beside_the_error_that_the_race_causes(shell):
    body = """
        if join() == 0:
            open("model.pt", "w").close()  # write
        else:
            torch.load("model.pt", map_location="cpu")  # read
        dist.barrier()
        """
    kinds = {finding["kind"]: finding for finding in shell.run(2, body).report["findings"]}
    assert kinds.keys() == {"file-race", "rank-failed"}
    assert shell.sites(kinds["file-race"]) == [(0, shell.line("write")), (1, shell.line("read"))]
    assert "is in a file-race: rank 0 writes model.pt" in kinds["rank-failed"]["message"]


def test_fatal_makes_it_an_error(shell):
    body = 'join(); open("log", "w").close(); dist.barrier()'
    shell.run(2, body, "--fatal", "file-race").finding("file-race", [0, 1])


def test_each_node_may_have_a_disk_of_its_own(shell):
    body = """
        join()
        if os.environ["LOCAL_RANK"] == "0":
            open("dataset", "w").close()
        dist.barrier()
        open("dataset").close()
        """
    assert "a race if they share a disk" in shell.run(4, body, "--nodes", 2).clean().err


def test_a_rank_that_polls_for_a_file_still_stalls(shell):
    body = """
        if join() == 0:
            while not os.path.exists("never"):
                time.sleep(0.01)
        dist.barrier()
        """
    assert shell.run(2, body, "--timeout", 1).report["findings"][0]["kind"] == "stall"


@pytest.mark.slow
@pytest.mark.parametrize("start", ["exec --devices 2 --", "submit --devices 2 job"])
def test_exec_sees_what_ranks_do_before_they_use_a_device(shell, start):
    (shell.folder / "vocabulary").touch()
    (shell.folder / "job").write_text('srun "$@"')
    command = ["manyrank", *start.split()]
    finding = race_of(shell.call(*command, *TORCHRUN, shell.write(EARLY_WRITE)), [0, 1])
    assert shell.sites(finding) == [(0, shell.line("write")), (1, shell.line("read"))]


@pytest.mark.slow
def test_one_launch_may_read_what_another_wrote(shell):
    body = """
        rank = join()
        open(f"state{rank}", "w").close() if sys.argv[1] == "save" else open(f"state{1 - rank}")
        """
    launch = " ".join([*TORCHRUN, shell.write(body)])
    script = f"{launch} save && {launch} load"
    outcome = shell.call(*"manyrank exec --devices 2 -- sh -c".split(), script)
    assert "file-race" not in [finding["kind"] for finding in outcome.report["findings"]]
    assert outcome.status == 0, outcome.err


@pytest.mark.slow
def test_a_barrier_of_multiprocessing_is_not_seen_and_so_trusted(shell):
    body = """
        def main(rank, barrier):
            join(rank, 2)
            if rank == 0:
                open("data", "w").close()
            barrier.wait()
            open("data").close()
            dist.barrier()

        if __name__ == "__main__":
            barrier = torch.multiprocessing.get_context("spawn").Barrier(2)
            torch.multiprocessing.spawn(main, (barrier,), 2)
        """
    outcome = shell.call(*"manyrank exec --devices 2 -- python".split(), shell.write(body))
    assert "an object of multiprocessing may order the ranks" in outcome.clean().err


@pytest.mark.slow
@pytest.mark.parametrize("before", [True, False])
def test_spawned_ranks_are_ordered_by_the_store_that_one_of_them_serves(shell, before):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    body = f"""
        def main(rank):
            torch.cuda.set_device(rank)
            ones(1)
            if rank == 0 and {before}:
                open("data", "w").close()
            dist.init_process_group("nccl", "tcp://127.0.0.1:{port}", rank=rank, world_size=2)
            if rank == 0 and not {before}:
                open("data", "w").close()
            if rank == 1:
                open("data").close()
            dist.barrier()

        if __name__ == "__main__":
            open("data", "w").close()
            torch.multiprocessing.start_processes(main, (), 2, start_method="fork")
        """
    outcome = shell.call(*"manyrank exec --devices 2 -- python".split(), shell.write(body))
    outcome.clean() if before else race_of(outcome, [0, 1])
