"""The pytest plugin, as a user meets it on the command line."""

import re
import shlex
import subprocess

import pytest

SUITE = """
    import pytest

    @pytest.fixture(scope="module")
    def scale():
        return 10

    @pytest.mark.manyrank(2, 4, nodes=[1, 2])
    def test_sum(rank, world_size, scale):
        dist.all_reduce(x := scale * ones(1))
        assert x.item() == scale * world_size

    @pytest.mark.manyrank
    @pytest.mark.parametrize("world_size", [3])
    def test_size_as_a_parameter(world_size):
        assert dist.get_world_size() == 3

    class TestInAClass:
        @pytest.mark.manyrank(2, finds="deadlock")
        def test_expected(self, rank):
            if rank == 0:
                dist.barrier()

    @pytest.mark.manyrank(2)
    def test_skipped():
        pytest.skip("not today")
    """

FAILING = """
    import threading, unittest
    import pytest

    @pytest.mark.manyrank(3)
    def test_assertion(rank):
        print("I am", rank)
        assert [rank % 2, 5] == [0, 5]  # assert

    @pytest.mark.manyrank(2, finds="deadlock")
    def test_nothing_found():
        dist.barrier()

    @pytest.mark.manyrank(2)
    def test_one_skips_and_one_waits(rank):
        dist.barrier() if rank else pytest.skip()

    @pytest.fixture
    def lock():
        return threading.Lock()

    @pytest.mark.manyrank(2)
    def test_fixture(lock):
        pass

    @pytest.mark.manyrank(2, find="deadlock")
    def test_typo():
        pass

    class Old(unittest.TestCase):
        @pytest.mark.manyrank(2)
        def test_case(self):
            pass
    """


def pytest_on(shell, body, *options):
    return shell.call("python", "-m", "pytest", "-q", shell.write(body), *options)


def test_sizes_nodes_fixtures_and_expected_findings_under_xdist(shell):
    outcome = pytest_on(shell, SUITE, "-n", 2, "-rA", "-W", "error", "--manyrank-html", "pages")
    assert "6 passed, 1 skipped" in outcome.out, outcome.out
    assert "test_sum[4ranks-2nodes]" in outcome.out
    assert len(list(shell.folder.glob("pages/*.html"))) == 7


def test_failures_say_which_rank_and_why(shell):
    out = pytest_on(shell, FAILING).out
    assert "6 failed" in out, out
    for text in (
        f"rank 1  script.py:{shell.line('assert')}  AssertionError: assert [1, 5] == [0, 5]",
        "At index 0 diff: 1 != 0",
        "The test expects deadlock, but that was not found",
        "deadlock: rank 1 waits for rank 0",
        "the fixture 'lock' cannot be sent",
        "has no option 'find'",
        "not on a TestCase",
    ):
        assert text in out
    assert re.findall(r"stdout of rank (\d).*\nI am (\d)", out) == [(n, n) for n in "012"]


@pytest.mark.slow
def test_exploring_prints_a_command_that_replays(shell):
    body = """
        import pytest

        @pytest.mark.manyrank(2)
        def test_file(rank, tmp_path):
            file = tmp_path / os.environ["TORCHELASTIC_RUN_ID"]
            file.read_text() if rank else file.touch()
        """
    out = pytest_on(shell, body, "--manyrank-explore", 20).out
    command = re.search(r"To replay this order: (pytest .* \d+)\n", out)[1]
    assert "FileNotFoundError" in shell.call(*shlex.split(command)).out


def test_the_same_tests_run_on_a_real_backend(shell):
    body = """
        import pytest

        @pytest.mark.manyrank(3)
        @pytest.mark.parametrize("expected", [3, 4])
        def test_sum(rank, expected):
            assert not torch.cuda.is_available()
            dist.all_reduce(x := torch.ones(1))
            assert x.item() == expected

        @pytest.mark.manyrank(2, finds="deadlock")
        def test_would_hang(rank):
            assert False
        """
    out = pytest_on(shell, body, "--manyrank-backend", "gloo").out
    assert "1 failed, 1 passed, 1 skipped" in out, out
    assert "assert 3.0 == 4" in out
    words = ["python", "-m", "pytest", "--manyrank-backend", "nccl"]
    refused = shell.call(*words, CUDA_VISIBLE_DEVICES="")
    assert refused.status == 4
    assert "needs real GPUs" in refused.err


def test_breakpoint_gets_the_terminal_although_output_is_captured(shell):
    body = """
        import pytest

        @pytest.mark.manyrank(3)
        def test_stop(rank):
            if rank == 2:
                breakpoint()
            dist.barrier()
        """
    words = ["python", "-m", "pytest", "-q", shell.write(body)]
    process = shell.start(*words, stdin=subprocess.PIPE)
    outcome = shell.finish(process, "p rank * 21\nc\n")
    assert "(Pdb rank 2) 42" in outcome.out
    assert outcome.status == 0


def test_a_notebook_cell_shows_output_and_source(shell):
    code = """
        from IPython.core.interactiveshell import InteractiveShell
        cells = InteractiveShell.instance(colors="nocolor")
        cells.run_cell("import manyrank, torch; torch.ones(2, requires_grad=True).sum().backward()")
        cells.run_cell("def f(rank):\\n    print('cell', rank)\\n    return 6 // (2 - rank)")
        cells.run_cell("print(manyrank.run(f, ranks=2))")
        cells.run_cell("try: manyrank.run(f, ranks=3)\\nexcept Exception as e: print(e)")
        """
    out = shell.call("python", shell.write(code), IPYTHONDIR=str(shell.folder)).out
    assert "cell 1" in out
    assert "[3, 6]" in out
    assert re.search(r"rank 2  <ipython-input-\S+>:3  ZeroDivisionError", out), out
    assert "return 6 // (2 - rank)" in out


def test_a_killed_caller_leaves_nothing(shell):
    # The caller does not import torch, whose OpenMP would leave a file of its own when killed.
    code = "import manyrank, time; manyrank.run(lambda rank: (print(), time.sleep(1000)), ranks=2)"
    process = shell.start("python", "-c", code)
    process.stdout.readline()
    process.kill()
    shell.finish(process)
    assert not shell.survivors()
