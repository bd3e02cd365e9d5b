"""A marked test ends as it would without the marker, or is refused. The cases are in programs/."""

import json
import shutil
from pathlib import Path

import pytest

SUITE = Path(__file__).parent / "programs/marker"
INI = """\
[pytest]
pythonpath = site-packages
filterwarnings =
    error:ini file
    error::pytest.PytestWarning
"""
REFUSALS = {
    "different_changes": "it runs once and the ranks made different changes",
    "change_that_cannot_come_back": "that cannot leave the ranks",
    "object_of_pytest": "the fixture 'wrapped' cannot be sent to the ranks",
    "despite_xfail": "a CaptureFixture belongs to pytest's own process",
    "soft_check": "the plugin soft_plugin has recorded this in a rank",
    "log_handler": "add the handler inside the test",
    "dispatch_mode": "enter it inside the test",
    "patch": "the patch of library.MODE cannot be sent to the ranks",
    "mock_that_threads_would_share": "the patch of time.ctime, but ranks that are threads",
}


def run_suite(shell, *words, **variables):
    """Returns pytest's output, and each test's outcome and report by its name."""
    shutil.copytree(SUITE, shell.folder, dirs_exist_ok=True)
    (shell.folder / "suite_conftest.py").rename(shell.folder / "conftest.py")
    (shell.folder / "site-packages").mkdir(exist_ok=True)
    (shell.folder / "soft_plugin.py").rename(shell.folder / "site-packages/soft_plugin.py")
    (shell.folder / "pytest.ini").write_text(INI)
    outcome = shell.call(
        "python", "-m", "pytest", "-q", "-Werror:command line", *words, **variables
    )
    assert outcome.status == 1, outcome.out + outcome.err
    return outcome.out, json.loads((shell.folder / "outcomes.json").read_text())


def words_of(name):
    """test_failed_some_case[1] gives "failed" and "some_case"."""
    return name.partition("test_")[2].partition("[")[0].partition("_")[::2]


@pytest.mark.slow
@pytest.mark.parametrize("host", [[], ["--manyrank-threads"]])
def test_the_marker_changes_no_outcome(shell, host):
    _, plain = run_suite(shell, "alike.py")
    assert {name: one for name, one in plain.items() if one[0] != words_of(name)[0]} == {}
    out, marked = run_suite(shell, "alike.py", *host, MARK="1")
    assert marked.keys() == plain.keys()
    assert {name: one for name, one in marked.items() if one[0] != plain[name][0]} == {}
    # Nor does a test fail merely because it was refused.
    assert [name for name, (_, report) in marked.items() if " the ranks" in report] == []
    assert out.count("FutureWarning: seen once in the summary") == 1


def test_ranks_that_end_differently_and_what_is_refused(shell):
    _, outcomes = run_suite(shell, "marked_only.py", "seeded_module.py")
    wrong, refused = {}, set()
    for name, (outcome, report) in outcomes.items():
        expected, case = words_of(name)
        if expected == "refused":
            refused.add(case)
            outcome = "refused" if outcome == "failed" and REFUSALS[case] in report else outcome
        if outcome != expected:
            wrong[name] = report
    assert wrong == {}
    assert refused == REFUSALS.keys()
