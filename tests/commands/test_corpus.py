from pathlib import Path

import pytest

from corpus.play import CASES

ROOT = Path(__file__).parents[2]
TRAINING = [case for case in CASES.values() if case.needs_parity]


def assert_is_the_bug(case, finding):
    assert (finding["kind"], finding["ranks"]) == (case.kind, case.blamed), finding["message"]
    assert case.says in finding["message"]
    file = case.body.__code__.co_filename
    lines = {site["line"] for site in finding["sites"] if site["file"] == file}
    assert lines >= case.marked_lines() != set(), finding["message"]


@pytest.mark.parametrize("case", TRAINING, ids=lambda case: case.name)
def test_parity_catches_the_bug_and_passes_its_twin(shell, case):
    words = ["parity", "-n", case.ranks, "--nodes", case.nodes, "-m", "corpus.play", case.name]
    bug = shell.call("manyrank", *words, PYTHONPATH=str(ROOT))
    assert bug.status == 3, bug.err
    assert_is_the_bug(case, bug.report["findings"][0])
    twin = shell.call("manyrank", *words, "--fixed", PYTHONPATH=str(ROOT)).clean()
    assert twin.report["parity"]["passed"]
