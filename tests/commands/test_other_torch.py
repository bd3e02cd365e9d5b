"""What a user is told when torch is not one that manyrank knows. Each test alters this torch."""

import re

import pytest

ALTERATIONS = {
    "lacking": "after_import('torch.cuda', lambda cuda: delattr(cuda, 'temperature'))",
    "newer": "after_import('torch.version', lambda it: setattr(it, '__version__', '2.99.0'))",
    "broken": "after_import('torch.version', lambda it: 1 / 0)",
}


@pytest.fixture
def altered(shell):
    def call(alteration, *words, program="manyrank"):
        site = shell.folder / "site"
        site.mkdir(exist_ok=True)
        preamble = "from manyrank.torch_compat.import_hook import after_import\n"
        (site / "sitecustomize.py").write_text(preamble + ALTERATIONS[alteration])
        return shell.call(program, *words, PYTHONPATH=str(site))

    return call


@pytest.mark.slow
def test_a_patch_that_does_not_fit(shell, altered):
    script = shell.write("join(); dist.all_reduce(ones(1)); dist.destroy_process_group()")
    (notice,) = altered("lacking", "run", "-n", 2, script).clean().report["notices"]
    assert "do not fit torch" in notice and "`manyrank doctor`" in notice
    doctor = altered("lacking", "doctor")
    assert doctor.status == 0
    listing = r"^patches +WARNING +1 of \d+ do not fit this torch\n +torch\.cuda\.temperature is"
    assert re.search(listing, doctor.out, re.MULTILINE)


@pytest.mark.slow
def test_a_marked_test_warns_of_a_patch_that_does_not_fit(shell, altered):
    body = "import pytest\n@pytest.mark.manyrank(2)\ndef test_nothing(): pass"
    (shell.folder / "test_clean.py").write_text(body)
    outcome = altered("lacking", "-m", "pytest", "test_clean.py", program="python")
    assert "1 passed" in outcome.out
    assert "RuntimeWarning: some of manyrank's patches do not fit" in outcome.out


def test_a_torch_newer_than_any_tested(shell, altered):
    outcome = altered("newer", "run", "-n", 2, shell.write("ones(1)"))
    assert outcome.status == 0
    assert outcome.err.count("manyrank: torch 2.99.0 is newer than") == 1


def test_the_doctor_outlives_a_torch_that_does_not_import(altered):
    doctor = altered("broken", "doctor")
    assert doctor.status == 1
    assert re.search(r"^patches +MISSING +not checked: ZeroDivisionError", doctor.out, re.MULTILINE)
    assert re.search(r"^launchers ", doctor.out, re.MULTILINE)
