"""`manyrank run --preload`."""

import pytest


def test_a_module_is_imported_once_for_all_ranks(shell):
    (shell.folder / "heavy.py").write_text("print('imported', flush=True)")
    script = shell.write("import heavy; join(); dist.all_reduce(ones(1))")
    words = ("run", "-n", 3, "--preload", "heavy", script)
    outcome = shell.call("manyrank", *words, PYTHONPATH=str(shell.folder)).clean()
    assert outcome.out == "imported\n"


@pytest.mark.parametrize(
    ("name", "cause"), [("absent", "No module named 'absent'"), ("eager", "must not use a GPU")]
)
def test_a_module_that_cannot_be_preloaded(shell, name, cause):
    (shell.folder / "eager.py").write_text("import torch; torch.ones(1, device='cuda')")
    words = ("run", "-n", 2, "--preload", name, shell.write(""))
    outcome = shell.call("manyrank", *words, PYTHONPATH=str(shell.folder))
    assert outcome.status == 2
    assert f"cannot preload '{name}'" in outcome.err and cause in outcome.err
