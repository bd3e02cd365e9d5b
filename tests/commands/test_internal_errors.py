"""A fault of manyrank's own is never the program's `rank-failed`. Each test plants one."""

import pytest

PLANTS = {
    "in the host": "from manyrank.launch import ranks; ranks._rank_setups = None",
    "as a rank starts": "from manyrank.launch import script; script.ScriptJob.run_rank = None",
}


@pytest.mark.parametrize("place", PLANTS)
def test_an_exception_around_the_program(shell, place):
    code = f"{PLANTS[place]}; from manyrank.cli import main; main()"
    outcome = shell.call("python", "-c", code, "run", "-n", 2, shell.write(""))
    finding = outcome.finding("internal-error", [])
    assert "'NoneType' object is not callable" in finding["message"]
    assert "manyrank doctor" in finding["message"]
    assert outcome.err.count("Traceback") == 1


def test_a_rank_that_cannot_get_its_device_memory(shell):
    outcome = shell.call("sh", "-c", f"ulimit -f 1000000; manyrank run -n 1 {shell.write('')}")
    assert "File too large" in outcome.finding("internal-error", [])["message"]


def test_an_exception_that_cannot_be_printed_is_still_the_programs(shell):
    body = "class Odd(Exception):\n    __str__ = None\nraise Odd()  # raise"
    finding = shell.run(1, body).finding("rank-failed", [0], status=1)
    assert shell.sites(finding) == [(0, shell.line("raise"))]


def test_a_patch_that_meets_another_torch(shell):
    body = """
        join()
        del dist.get_backend_config
        dist.new_group()
        """
    finding = shell.run(1, body).finding("internal-error", [])
    assert "get_backend_config" in finding["message"]


def test_a_recording_that_cannot_be_written(shell):
    body = """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))
        model = torch.nn.Linear(64, 64).cuda()
        model(ones(64)).sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        """
    outcome = shell.call("manyrank", "parity", "-n", 1, shell.write(body))
    assert "cannot write its recording" in outcome.finding("internal-error", [])["message"]
    assert "Traceback" not in outcome.err


def test_a_build_that_fails_under_a_launcher(shell):
    words = ["manyrank", "exec", "--devices", 2, "sh", "-c", "python -c 'import torch' | cat"]
    cache = str(shell.folder / "cache")
    outcome = shell.call(*words, CXX="false", MANYRANK_CACHE=cache, MANYRANK_PREBUILT="0")
    assert "compiling for this torch failed" in outcome.finding("internal-error", [])["message"]
