import functools
import json
import warnings
from pathlib import Path

import pytest

import manyrank
from corpus.play import CASES, play

ROOT = Path(__file__).parents[2]


def assert_is_the_bug(case, finding):
    assert (finding["kind"], finding["ranks"]) == (case.kind, case.blamed), finding["message"]
    assert case.says in finding["message"]
    file = case.body.__code__.co_filename
    lines = {site["line"] for site in finding["sites"] if site["file"] == file}
    assert lines >= case.marked_lines() != set(), finding["message"]


def findings_of(case, fixed, shell):
    if case.needs_parity or case.joins:
        return findings_of_command(case, fixed, shell)
    folder = shell.folder
    body = functools.partial(play, case.name, fixed)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", manyrank.FindingWarning)
            manyrank.run(body, case.ranks, nodes=case.nodes, report=folder / "r.json")
    except manyrank.FindingError as error:
        return error.report["findings"]
    return json.loads((folder / "r.json").read_text())["findings"]


def findings_of_command(case, fixed, shell):
    command = "parity" if case.needs_parity else "run"
    words = [command, "-n", case.ranks, "--nodes", case.nodes, "-m", "corpus.play", case.name]
    outcome = shell.call("manyrank", *words, *["--fixed"] * fixed, PYTHONPATH=str(ROOT))
    assert (outcome.status == 0) == fixed, outcome.err
    return outcome.report["findings"]


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_bug_is_named_and_its_twin_passes(case, shell):
    [finding] = findings_of(case, False, shell)
    assert_is_the_bug(case, finding)
    assert findings_of(case, True, shell) == []


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_twenty_runs_give_one_finding(case, shell):
    first = findings_of(case, False, shell)
    assert_is_the_bug(case, first[0])
    for _ in range(19):
        assert findings_of(case, False, shell) == first
