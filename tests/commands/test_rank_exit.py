"""A rank ends as a Python process does."""

import gzip
import zipfile

import pytest

LIBRARY = """
    import gzip, zipfile
    NAME = os.environ["RANK"]
    archive = zipfile.ZipFile(f"library{NAME}.zip", "w")
    packed = gzip.open(f"library{NAME}.gz", "wt")
    """
SCRIPT = """
    import atexit, json, threading, types, zipfile
    import library

    class Results:
        def __del__(self):
            note(json.dumps(["finalized"]))

    def note(text):
        with open(f"notes{{library.NAME}}", "a") as file:
            print(text, file=file)

    def save():
        time.sleep(0.3)
        if dist.is_initialized():
            dist.destroy_process_group()
        note("saved")

    results = Results()
    trainer = types.SimpleNamespace(archive=zipfile.ZipFile(f"own{{library.NAME}}.zip", "w"))
    for archive in (library.archive, trainer.archive):
        archive.writestr("a.txt", "text")
    del archive
    library.packed.write("text")
    threading.Timer(0.5, note, ["thread"]).start()
    atexit.register(save)
    join()
    dist.barrier()
    {ending}
    """
ENDINGS = {
    "returns": "pass",
    "is referred to by torch": "torch.kept = note, library",
    "is interrupted": "library.NAME == '1' or signal.raise_signal(signal.SIGINT)",
    "raises": "assert library.NAME == '1'; dist.barrier()",
}


@pytest.mark.parametrize(
    ("ending", "host"),
    [
        *((ending, "processes") for ending in ENDINGS),
        *((ending, "threads") for ending in ENDINGS if ending != "is interrupted"),
    ],
)
@pytest.mark.fresh  # the order of finalizers depends on what the collector has seen
def test_handlers_finish_and_objects_are_finalized(shell, host, ending):
    shell.write(LIBRARY, "library.py")
    script = SCRIPT.format(ending=ENDINGS[ending])
    outcome = shell.run(2, script, *["--threads"] * (host == "threads"))
    if ending in ("raises", "is interrupted"):
        outcome.finding("rank-failed", [0], status=1)
    else:
        outcome.clean()
    assert "Exception ignored" not in outcome.err
    for rank in [0] if ending == "raises" else [0, 1]:
        notes = (shell.folder / f"notes{rank}").read_text()
        assert notes.split() == ["thread", "saved", '["finalized"]']
        for name in (f"library{rank}.zip", f"own{rank}.zip"):
            assert zipfile.ZipFile(shell.folder / name).read("a.txt") == b"text"
        assert gzip.decompress((shell.folder / f"library{rank}.gz").read_bytes()) == b"text"


def test_a_thread_rank_awaits_its_tasks_and_leaves_its_daemons_quietly(shell):
    body = """
        import concurrent.futures as futures, threading
        results, threads = [join()], futures.ThreadPoolExecutor()
        processes = futures.ProcessPoolExecutor(1, torch.multiprocessing.get_context("fork"))
        processes.submit(time.sleep, 0)
        dist.barrier()
        torch.kept = lambda: results

        def beat():
            while results:
                time.sleep(0.01)

        threading.Thread(target=beat, daemon=True).start()
        threads.submit(lambda: (time.sleep(0.5), open(f"saved{results}", "w").close()))
        time.sleep(results[0])
        """
    outcome = shell.run(2, body, "--threads").clean()
    assert sorted(path.name for path in shell.folder.glob("saved*")) == ["saved[0]", "saved[1]"]
    assert "Error" not in outcome.err


def test_a_handler_that_waits_for_a_peer_is_woken_by_the_finding(shell):
    body = """
        import atexit
        atexit.register(print, "saved")
        atexit.register(dist.barrier)
        assert join() == 1
        time.sleep(1000)
        """
    outcome = shell.run(2, body)
    outcome.finding("rank-failed", [0], status=1)
    assert (outcome.out, outcome.report["notices"]) == ("saved\n", [])


@pytest.mark.slow
def test_a_peers_finding_lets_a_rank_under_a_launcher_finish_its_handlers(shell):
    ends = """
        import atexit
        atexit.register(lambda: (open("ended", "w"), time.sleep(5), print("saved")))
        join(0, 1)
        """
    shell.write(ends, "ends.py")
    shell.write(
        """
        while not os.path.exists("ended"):
            time.sleep(0.05)
        with torch.cuda.stream(torch.cuda.Stream()):
            x = ones(1)
        x.neg()
        """
    )
    words = ["manyrank", "exec", "--devices", 1, "sh", "-c", "python ends.py & python script.py"]
    outcome = shell.call(*words)
    outcome.finding("stream-race", [0])
    assert outcome.out == "saved\n"


def test_a_failed_rank_under_a_launcher_finishes_its_handlers(shell):
    body = """
        import atexit
        atexit.register(lambda: (time.sleep(4), print("saved")))
        join(0, 1)
        raise ValueError("the loss is NaN")
        """
    outcome = shell.call("manyrank", "exec", "--devices", 1, "python", shell.write(body))
    outcome.finding("rank-failed", [0], status=1)
    assert outcome.out == "saved\n"


@pytest.mark.slow
def test_a_handler_that_never_ends_is_killed_and_named(shell):
    outcome = shell.run(1, "import atexit\natexit.register(time.sleep, 1000)\n1 / 0")
    outcome.finding("rank-failed", [0], status=1)
    assert "exit handlers were killed" in outcome.err


@pytest.mark.parametrize(
    ("leave", "sites"),
    [("os._exit(0)", ["fails"]), ("__import__('posix')._exit(0)", ["call", "call"])],
)
def test_one_threads_abrupt_exit_hides_no_failure(shell, leave, sites):
    body = f"""
        rank = join()
        dist.barrier()  # call
        if rank == 0:
            __import__("threading").Timer(1000, print).start()
            try:
                {leave}
            finally:
                print("unwound")
        time.sleep(1)
        assert False  # fails
        """
    outcome = shell.run(2, body, "--threads")
    finding = outcome.finding("rank-failed", [1] if sites == ["fails"] else [0, 1], status=1)
    assert [line for _, line in shell.sites(finding)] == [shell.line(mark) for mark in sites]
    assert outcome.out == ""
