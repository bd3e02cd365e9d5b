"""`manyrank run` in place of torchrun, and of python."""

import json
import socket

import pytest


@pytest.mark.fresh
def test_ranks_get_torchruns_variables_and_their_arguments(shell):
    script = shell.write(
        """
        import json
        names = "RANK LOCAL_RANK GROUP_RANK WORLD_SIZE LOCAL_WORLD_SIZE".split()
        dist.all_reduce(x := join() * ones(1))
        seen = [*(int(os.environ[name]) for name in names), torch.cuda.device_count(), x.item()]
        print(json.dumps([seen, __name__, sys.argv]))
        """
    )
    arguments = ["-n", "--help", "two words", "$HOME"]
    outcome = shell.call("manyrank", "run", "-n", 4, "--nodes", 2, script, *arguments).clean()
    assert sorted(map(json.loads, outcome.out.splitlines())) == [
        [[rank, rank % 2, rank // 2, 4, 2, 2, 6], "__main__", [script, *arguments]]
        for rank in range(4)
    ]
    assert outcome.err == "manyrank: no findings in 4 NCCL calls on 4 ranks\n"


@pytest.mark.fresh
def test_a_module_runs_and_its_files_are_flushed(shell):
    (shell.folder / "package").mkdir()
    shell.write(
        """
        import atexit
        log = open("log" + os.environ["RANK"], "w")
        log.write(__spec__.name)
        atexit.register(print, "bye")
        """,
        "package/train.py",
    )
    outcome = shell.call("manyrank", "run", "-n", 2, "-m", "package.train").unchecked()
    assert outcome.out == "bye\nbye\n"
    assert (shell.folder / "log1").read_text() == "package.train"
    assert "nothing was checked" in outcome.err


@pytest.mark.fresh
def test_unseeded_ranks_draw_different_numbers(shell):
    outcome = shell.run(
        3,
        """
        import random, numpy
        print(torch.rand(1).item(), torch.rand(1, device="cuda").item(), numpy.random.rand(),
              random.random())
        """,
    ).unchecked()
    assert len(set(outcome.out.split())) == 12


@pytest.mark.fresh
def test_output_comes_in_whole_lines(shell):
    outcome = shell.run(
        3,
        """
        rank = join()
        for _ in range(20):
            print(str(rank) * 5000, end="", flush=True)
            dist.barrier()
        print()
        """,
    ).clean()
    assert sorted(outcome.out.splitlines()) == [str(rank) * 100_000 for rank in range(3)]


def test_gloo_calls_and_compile_are_mentioned_once(shell):
    outcome = shell.run(
        2,
        """
        join(backend="cpu:gloo,cuda:nccl")
        x, y = torch.ones(1), torch.compile(lambda t: t * 2)(ones(1))
        dist.all_reduce(x)
        dist.all_reduce(y)
        assert (x.item(), y.item()) == (2, 4)
        """,
    ).clean()
    assert outcome.report["unchecked_groups"] == []
    assert outcome.report["checked_calls"] == outcome.report["gloo_calls"] == 2
    assert outcome.err.count("and 2 Gloo calls") == outcome.err.count("Inductor") == 1


def test_a_script_may_name_its_own_port(shell):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    outcome = shell.run(2, f'os.environ["MASTER_PORT"] = "{port}"\njoin()\ndist.barrier()')
    assert outcome.clean().report["checked_calls"] == 2


# Rank 1 has 256 and the others 0.75. In bfloat16, the next value above 256 is 258.
@pytest.mark.parametrize(
    ("options", "total"),
    [
        ([], 256),  # ((256 + 0.75) + 0.75) + 0.75
        (["--ring", "0,2,3,1"], 258),  # ((0.75 + 0.75) + 256) + 0.75
        (["--algo", "ring;allreduce:tree"], 258),  # 0.75 + (256 + (0.75 + 0.75))
        (["--order", "exact"], 258),
    ],
)
def test_the_order_of_reduction_can_be_chosen(shell, options, total):
    body = """
        value = 256 if join() == 1 else 0.75
        dist.all_reduce(x := ones(1, dtype=torch.bfloat16) * value)
        print(int(x.item()))
        """
    assert shell.run(4, body, *options).clean().out == f"{total}\n" * 4


def test_an_order_that_cannot_be_reproduced_is_rounded_once_and_named(shell):
    body = """
        x = (256 if join() == 1 else 1) * ones(1, dtype=torch.bfloat16)
        dist.all_reduce(x)
        print(x.item())
        """
    outcome = shell.run(3, body, "--algo", "nvls").clean()
    assert outcome.out == "258.0\n" * 3  # 256 + 1 alone rounds back to 256
    assert "NVLS adds inside the switch" in outcome.err


def test_poison_can_be_switched_off(shell):
    outcome = shell.run(1, 'print(torch.empty(1, device="cuda").item())', "--no-poison")
    assert outcome.clean().out == "0.0\n"


@pytest.mark.parametrize(
    ("body", "words"), [("sys.exit(7)", "exited with status 7"), ("def broken(:", "SyntaxError")]
)
def test_a_failing_script_gives_status_one(shell, body, words):
    assert words in shell.run(1, body).finding("rank-failed", [0], status=1)["message"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("run -n 2 missing.py", "no script 'missing.py'"),
        ("run -n 2 -m missing", "no module named 'missing'"),
        ("run -n 0 script.py", "from 1 to 512"),
        ("run -n 513 script.py", "from 1 to 512"),
        ("run -n 99999999999999999999 script.py", "from 1 to 512"),
        ("run -n 65 script.py", "at most 64 devices"),
        ("run -n two script.py", "'two' is not a valid integer"),
        ("run -n 8 --nodes 3 script.py", "8 ranks do not divide evenly into 3 nodes"),
        ("run -n 2 --nodes 0 script.py", "not 0"),
        ("run -n 2 --memory lots script.py", "'lots' is not a size"),
        ("run -n 2 --timeout soon script.py", "number of seconds"),
        ("run -n 2 --report no/such/r.json script.py", "there is no folder"),
        ("run -n 2 --algo star script.py", "'star' is none of Ring, Tree"),
        ("run -n 2 --ring 0,0 script.py", "each rank from 0 on once"),
        ("run -n 2 --arch 75 script.py", "not 75"),
        ("run script.py", "Missing option"),
        ("exec --devices 65 -- true", "at most 64 devices"),
        ("exec --devices 2 -- no-such-command", "no command 'no-such-command'"),
    ],
)
@pytest.mark.fresh
def test_bad_input_is_refused(shell, words, cause):
    shell.write("print('ran')")
    outcome = shell.call("manyrank", *words.split())
    assert (outcome.status, outcome.out) == (2, "")
    assert cause in outcome.err
    assert "Traceback" not in outcome.err
