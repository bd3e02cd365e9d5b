"""A project's own tests, run as they are: each world has its own verdict."""

import re
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

PYTEST = ("-m", "pytest", "-q", "-p", "no:cacheprovider", "--junitxml", "tests.xml")
HARNESS = "import pytest\nfrom spawning import *\n"


@pytest.fixture
def shell(shell):
    shutil.copy(Path(__file__).with_name("programs") / "spawning.py", shell.folder)
    return shell


def write(shell, body, name="test_it.py"):
    shell.write(body, name)
    (shell.folder / name).write_text(HARNESS + (shell.folder / name).read_text())
    return name


def execute(shell, *words, devices=2, options=()):
    return shell.call("manyrank", "exec", "--devices", devices, *options, "--", *words)


def results(shell):
    """For each test: "passed", "skipped", or the text of its failure."""
    found = {}
    for case in ElementTree.parse(shell.folder / "tests.xml").iter("testcase"):
        marks = [one for one in case if one.tag in ("skipped", "failure", "error")]
        texts = ["skipped" if one.tag == "skipped" else one.text for one in marks]
        found[case.get("name")] = "\n".join(texts) or "passed"
    return found


def summary(outcome):
    return [
        (one["kind"], one["severity"], one["ranks"], one.get("test", "").partition("::")[2])
        for one in outcome.report["findings"]
    ]


BUGS = """
def swallow(rank):
    with pytest.raises(RuntimeError, match="^collective-mismatch"):
        mismatch(rank)

def leave_early(rank):
    sys.exit(7) if rank else total(1)

def visit(rank):
    torch.ones(1, device="cuda:0")

def test_mismatch():
    assert on_ranks(mismatch) == [0, 0]

def test_correct():
    assert on_ranks(correct) == [0, 0]

def test_swallowed():
    assert on_ranks(swallow) == [0, 0]

def test_peer_is_left_waiting():
    assert on_ranks(leave_early)[1] == 7

def test_warning():
    assert on_ranks(visit) == [0, 0]

def test_race_in_pytest_itself():
    x = torch.ones(1, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        x += 1
    torch.cuda.synchronize()

def test_last():
    assert torch.ones(2, device="cuda").sum().item() == 2
    assert on_ranks(correct) == [0, 0]
"""


@pytest.mark.parametrize(
    "how", ["exec", *(pytest.param(how, marks=pytest.mark.slow) for how in ("xdist", "variable"))]
)
def test_a_finding_fails_its_test_and_the_others_go_on(shell, how):
    words = [sys.executable, *PYTEST, write(shell, BUGS), *["-n", "2"] * (how == "xdist")]
    if how == "variable":
        outcome = shell.call(*words, MANYRANK_DEVICES="2")
    else:
        outcome = execute(shell, *words)
    assert outcome.status == 3, outcome.out + outcome.err
    assert "4 failed, 3 passed" in outcome.out
    found = results(shell)
    for name in ("test_mismatch", "test_swallowed"):
        assert re.search(r"collective-mismatch: .*\n  rank 0 +spawning.py:\d+", found[name])
    assert "rank-failed: rank 1 exited with status 7" in found["test_peer_is_left_waiting"]
    assert found["test_race_in_pytest_itself"].startswith("stream-race")
    assert sorted(summary(outcome)) == [
        ("collective-mismatch", "error", [0, 1], "test_mismatch"),
        ("collective-mismatch", "error", [0, 1], "test_swallowed"),
        ("foreign-device", "warning", [1], "test_warning"),
        ("rank-failed", "error", [1], "test_peer_is_left_waiting"),
        ("stream-race", "error", [0], "test_race_in_pytest_itself"),
    ]
    worlds = [one["world"] for one in outcome.report["findings"] if "world" in one]
    assert (len(set(worlds)), outcome.report["worlds"]) == (4, 6)
    assert re.search(r"manyrank: in world \d, test_it.py::test_mismatch:\n", outcome.err)


def test_ranks_that_end_badly_and_leave_no_peer_waiting_are_for_the_test_to_judge(shell):
    test = """
        def skip(rank):
            sys.exit(81)

        def fail(rank):
            raise ValueError

        def die(rank):
            os.kill(os.getpid(), signal.SIGTERM)

        def test_skips():
            assert on_ranks(skip) == [81, 81]
            pytest.skip("needs 4 GPUs")

        def test_expects_errors():
            assert on_ranks(fail) == [1, 1]
            assert on_ranks(die) == [-signal.SIGTERM] * 2
    """
    outcome = execute(shell, sys.executable, *PYTEST, write(shell, test)).clean()
    assert results(shell) == {"test_skips": "skipped", "test_expects_errors": "passed"}
    assert not [notice for notice in outcome.report["notices"] if "rank" in notice.split()[0]]


def test_an_excuse_covers_its_own_tests_and_kinds(shell):
    test = """
        class TestOnPurpose:
            @pytest.mark.parametrize("n", [1])
            def test_mismatch(self, n):
                assert on_ranks(mismatch) == [1, 1]

        def test_race():
            assert on_ranks(race) == [0, 0]

        def test_race_too():
            on_ranks(race)

        def test_other_kind():
            on_ranks(mismatch)
    """
    (shell.folder / "pytest.ini").write_text(
        "[pytest]\nmanyrank_excuse =\n test_it.py::TestOnPurpose\n stream-race@*::test_other_kind\n"
    )
    excuse = "--manyrank-excuse=stream-race@test_it.py::test_race"
    outcome = execute(shell, sys.executable, *PYTEST, excuse, write(shell, test))
    assert "2 failed, 2 passed" in outcome.out, outcome.out
    assert [test for *_, test in summary(outcome)] == ["test_race_too", "test_other_kind"]
    assert outcome.report["excused"] == [
        "collective-mismatch in test_it.py::TestOnPurpose::test_mismatch[1]",
        "stream-race in test_it.py::test_race",
    ]


def test_an_excuse_with_an_unknown_kind_is_refused(shell):
    outcome = execute(shell, sys.executable, *PYTEST, "--manyrank-excuse=stream-rase@test_a.py")
    assert outcome.status == 1
    assert "manyrank_excuse: there is no kind 'stream-rase'" in outcome.err


@pytest.mark.slow
def test_a_pool_of_workers_starts_clean_in_its_next_world(shell):
    test = """
        def in_a_world(body, rank, folder):
            enter(rank, 2, folder)
            try:
                body(rank)
            finally:
                dist.destroy_process_group()

        @pytest.fixture(scope="module")
        def pool():
            with CONTEXT.Pool(2) as pool:
                yield pool

        @pytest.mark.parametrize("body", [race, mismatch, correct, race, correct], ids=range(5))
        def test_in_pool(pool, body, tmp_path):
            pool.starmap(in_a_world, [(body, rank, tmp_path) for rank in range(2)], 1)

        def overflow(rank):
            dist.all_reduce(torch.full((1,), 60000, dtype=torch.half, device="cuda"))

        def test_warned_at_the_end(pool, tmp_path):
            test_in_pool(pool, overflow, tmp_path)

        def test_last():
            pass
    """
    outcome = execute(shell, sys.executable, *PYTEST, write(shell, test))
    assert "3 failed, 4 passed" in outcome.out, outcome.out
    assert summary(outcome) == [
        ("stream-race", "error", [0, 1], "test_in_pool[0]"),
        ("collective-mismatch", "error", [0, 1], "test_in_pool[1]"),
        ("stream-race", "error", [0, 1], "test_in_pool[3]"),
        ("overflow", "warning", [0, 1], "test_warned_at_the_end"),
    ]


IN_RANKS = """
@pytest.fixture(autouse=True, scope="session")
def world():
    torch.cuda.set_device(int(os.environ["RANK"]))
    dist.init_process_group("nccl")

def test_fails_on_one_rank_after_its_calls():
    total(1)
    assert dist.get_rank() == 1

@pytest.mark.parametrize("again", [False, True])
def test_has_a_race(again):
    race(0)

def test_in_step():
    assert total(1) == 2

def test_fails_before_its_call():
    assert dist.get_rank() == 0, "the real mistake"
    total(2)

def test_next():
    total(3)
"""


@pytest.mark.parametrize("how", ["run", pytest.param("torchrun", marks=pytest.mark.slow)])
def test_when_ranks_run_pytest_a_failed_assertion_comes_before_its_mismatch(shell, how):
    words = [*PYTEST[:-2], write(shell, IN_RANKS)]
    if how == "run":
        outcome = shell.call("manyrank", "run", "-n", 2, *words)
    else:
        outcome = execute(
            shell,
            "torchrun",
            "--standalone",
            "--local-addr=127.0.0.1",
            "--nproc-per-node=2",
            *words,
        )
    assert [one[:3] for one in summary(outcome)] == [
        ("stream-race", "error", [0, 1]),
        ("stream-race", "error", [0, 1]),
        ("rank-failed", "error", [1]),
        ("collective-mismatch", "error", [0, 1]),
    ], outcome.err
    failure = outcome.report["findings"][2]
    assert "rank 1 failed in test_it.py::test_fails_before_its_call" in failure["message"]
    assert "AssertionError: the real mistake" in failure["message"]
    lines = (shell.folder / "test_it.py").read_text().splitlines()
    assert "the real mistake" in lines[failure["sites"][0]["line"] - 1]
    assert "FAILED test_it.py::test_in_step" not in outcome.out
    assert outcome.status == 3


def test_an_excuse_does_not_hide_that_later_tests_fail_in_the_ranks(shell):
    test = """
        def test_on_purpose():
            join()
            with pytest.raises(RuntimeError):
                mismatch(dist.get_rank())

        def test_fails():
            assert False
    """
    words = [*PYTEST[:-2], "--manyrank-excuse=*on_purpose", write(shell, test)]
    finding = shell.call("manyrank", "run", "-n", 2, *words).finding("rank-failed", [0, 1], 1)
    assert "exited with status 1" in finding["message"]


@pytest.mark.slow
def test_a_rank_that_goes_on_to_the_next_world_is_not_blamed_there(shell):
    test = """
        @pytest.fixture(autouse=True)
        def world(request):
            os.makedirs(request.node.name, exist_ok=True)
            enter(int(os.environ["RANK"]), 2, os.path.abspath(request.node.name))
            yield
            dist.distributed_c10d._abort_process_group()

        def test_first():
            assert dist.get_rank() == 1
            total(1)

        def test_second():
            correct(0)
    """
    outcome = shell.call("manyrank", "run", "-n", 2, *PYTEST[:-2], write(shell, test))
    assert [one[0] for one in summary(outcome)] == ["rank-failed", "deadlock"], outcome.err
    assert "test_second" not in outcome.out


@pytest.mark.slow
def test_a_skip_is_not_blamed_for_the_deadlock_of_other_ranks(shell):
    test = """
        def wait_for_each_other(rank):
            sys.exit(81) if rank == 2 else dist.recv(torch.ones(1, device="cuda"), 1 - rank)
            torch.cuda.synchronize()

        def test_it():
            on_ranks(wait_for_each_other, 3)
    """
    outcome = execute(shell, sys.executable, *PYTEST, write(shell, test), devices=3)
    assert summary(outcome) == [("deadlock", "error", [0, 1], "test_it")]


@pytest.mark.slow
def test_a_stall_ends_only_its_own_world(shell):
    test = """
        def wait_for_a_sleeper(rank):
            time.sleep(1000 * rank)
            total(1)

        def test_stalls():
            on_ranks(wait_for_a_sleeper)

        def test_correct():
            assert on_ranks(correct) == [0, 0]
    """
    words = [sys.executable, *PYTEST, write(shell, test)]
    outcome = execute(shell, *words, options=("--timeout", 8))
    assert summary(outcome) == [("stall", "error", [0, 1], "test_stalls")]
    assert "wait_for_a_sleeper" in results(shell)["test_stalls"]
    assert results(shell)["test_correct"] == "passed"


def test_a_command_goes_on_and_ranks_that_stay_in_a_failed_world_are_ended(shell):
    script = """
        def hide(rank):
            try:
                mismatch(rank)
            except RuntimeError:
                time.sleep(1000)

        def skip(rank):
            sys.exit(81)

        if __name__ == "__main__":
            print(on_ranks(hide), on_ranks(skip), on_ranks(correct))
    """
    outcome = execute(shell, sys.executable, write(shell, script, "script.py"))
    assert outcome.finding("collective-mismatch", [0, 1])["world"] == 1
    assert outcome.out == "[-9, -9] [81, 81] [0, 0]\n"
    assert len(outcome.report["findings"]) == 1
    assert "ranks 0-1 exited with status 81, and left no peer waiting" in outcome.report["notices"]
