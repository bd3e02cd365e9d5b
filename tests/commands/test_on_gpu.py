"""--on gpu and --comm nccl. A virtual device plays the card, and the fake plays NCCL."""

import shutil
import sys
from pathlib import Path

import pytest

from manyrank.gpu import real_nccl

ROOT = Path(__file__).parents[2]
TRAIN = ROOT / "tests/gpu/train.py"


@pytest.fixture
def played(shell):
    shell.environment["MANYRANK_CARD"] = "virtual"
    return shell


def against_nccl(shell, *words):
    return shell.call("manyrank", "parity", "-n", 3, "--against", "nccl", *words)


@pytest.mark.parametrize(
    "command",
    [
        "manyrank run -n 2 --on gpu script.py",
        "manyrank run -n 2 --comm nccl script.py",
        "manyrank parity -n 2 --against nccl script.py",
        "manyrank exec --devices 2 --on gpu -- true",
        "manyrank conform out.json",
    ],
)
def test_no_gpu_is_a_usage_error(shell, command):
    shell.write("")
    outcome = shell.call(*command.split(), CUDA_VISIBLE_DEVICES="")
    assert outcome.status == 2
    assert "there is no GPU: " in outcome.err


def test_pytest_and_the_check_say_so_too(shell):
    outcome = shell.call(
        sys.executable, "-m", "pytest", "--manyrank-on=gpu", CUDA_VISIBLE_DEVICES=""
    )
    assert outcome.status == 4
    assert "there is no GPU: " in outcome.err
    outcome = shell.call(ROOT / "dev", "gpu-check", CUDA_VISIBLE_DEVICES="")
    assert outcome.status == 1
    assert outcome.out.startswith("no GPU: ")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("run --on gpu --threads", "leave out --threads"),
        ("run --on gpu --fault oom:rank=0:at=1", "use --memory"),
        ("run --comm nccl --algo tree", "--algo does not go with --comm nccl"),
        ("run --comm nccl --on cpu", "real NCCL runs on the GPU"),
        ("run --comm nccl --explore 2", "no --serial"),
        ("run --recipe hosts", "add --comm nccl"),
        ("parity --against nccl --channels 2", "--channels does not go with --against nccl"),
        ("parity --against gloo --on gpu", "for devices on the CPU"),
    ],
)
def test_options_that_do_not_go_together(played, options, cause):
    outcome = played.call("manyrank", *options.split(), "-n", 2, played.write(""))
    assert outcome.status == 2
    assert cause in outcome.err


def test_cpp_ranks_equal_the_cpu(played, built):
    outcome = played.call(built("manyrank_played_gpu_test", "tests/gpu"))
    assert outcome.status == 0, outcome.err
    assert "collectives equal the CPU's" in outcome.out


@pytest.mark.slow
@pytest.mark.skipif(
    not (shutil.which("nvcc") or Path("/usr/local/cuda/bin/nvcc").exists()), reason="no nvcc"
)
def test_the_cuda_code_links_with_the_real_runtime(shell, built):
    outcome = shell.call(built("manyrank_gpu_test", "tests/gpu"), CUDA_VISIBLE_DEVICES="")
    assert outcome.status == 1
    assert outcome.err.startswith("there is no GPU: ")


@pytest.mark.slow
def test_marked_tests(played):
    words = ["-q", "-p", "no:cacheprovider", "--manyrank-on=gpu", ROOT / "tests/gpu/test_ranks.py"]
    outcome = played.call(sys.executable, "-m", "pytest", *words)
    assert outcome.status == 0, outcome.out


@pytest.mark.parametrize(
    ("ranks", "name"),
    [
        (4, "ddp"),
        pytest.param(8, "parallel3d", marks=pytest.mark.slow),
        *(
            pytest.param(4, name, marks=pytest.mark.slow)
            for name in "fsdp1 fsdp2 tensor_parallel pipeline moe checkpoint".split()
        ),
    ],
)
def test_examples(played, ranks, name):
    outcome = played.call(
        "manyrank", "run", "-n", ranks, "--on", "gpu", ROOT / f"examples/{name}.py"
    )
    assert "matches one device" in outcome.clean().out
    assert "a virtual device played the GPU" in outcome.report["notices"]


@pytest.mark.slow
def test_exec_under_torchrun(played):
    script = played.write("""
        rank = join()
        data = torch.ones(2, device=f"cuda:{rank}")
        dist.all_reduce(data)
        print(data.device, data.tolist())
    """)
    launcher = "torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node gpu".split()
    outcome = played.call("manyrank", "exec", "--devices", 2, "--on", "gpu", *launcher, script)
    assert outcome.clean().out.splitlines() == ["cuda:0 [2.0, 2.0]"] * 2


@pytest.mark.slow
def test_parity_with_one_device(played):
    words = ["parity", "-n", 2, "--on", "gpu", ROOT / "examples/ddp.py"]
    assert played.call("manyrank", *words).clean().report["parity"]["passed"]


def test_real_nccl_is_pinned_and_limited_in_time(played):
    played.environment["NCCL_MIN_NCHANNELS"] = "4"
    body = """
        names = "HOSTID ALGO PROTO MAX_NCHANNELS MIN_NCHANNELS SOCKET_IFNAME".split()
        print(*(os.environ.get(f"NCCL_{name}") for name in names))
        time.sleep(600)
    """
    outcome = played.run(2, body, "--comm", "nccl", "--timeout", 2)
    assert "has not ended in 2 s" in outcome.finding("stall", [])["message"]
    assert sorted(outcome.out.splitlines()) == [f"rank{r} Ring Simple 1 None lo" for r in (0, 1)]


def test_rings_are_read_from_a_log_in_nccls_form(tmp_path):
    log = tmp_path / "log"
    log.write_text(
        "box:71:71 [0] NCCL INFO Channel 00/02 : 0 2 1 3\n"
        "box:71:71 [0] NCCL INFO Channel 01/02 : 0 3 1 2\n"
        "box:71:75 [0] NCCL INFO Channel 00/0 : 0[0] -> 2[0] [send] via NET/Socket/0\n"
        "box:71:71 [0] NCCL INFO Channel 00/01 :    0   1\n"
    )
    assert real_nccl.rings_in(log) == [[0, 2, 1, 3], [0, 1]]


@pytest.mark.slow
def test_the_fake_follows_the_ring_in_nccls_log(played):
    script = played.folder / "script.py"
    script.write_text(
        'import os\nif "NCCL_HOSTID" in os.environ: os.environ["MANYRANK_RING"] = "0,2,1"\n'
        + TRAIN.read_text()
    )
    outcome = against_nccl(played, script).clean()
    assert "again, with NCCL's ring 0,2,1" in outcome.err
    assert "parity with the fake in NCCL's place, bit for bit" in outcome.err
    assert outcome.report["parity"]["gradients"]["tensors"] == 4


@pytest.mark.parametrize(
    "words",
    [("--ring", "0,2,1", TRAIN), ("--arch", "80", TRAIN, "bfloat16")],
    ids=["ring", "unfused"],
)
def test_parity_notices_other_bits(played, words):
    finding = against_nccl(played, *words).finding("parity-mismatch", [0, 1, 2])
    assert finding["message"].startswith("the gradient of 0.weight at step 1 has other bits")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("join()", "recorded no tensor"),
        (
            "import manyrank; manyrank.record('time', ones(1).double() * time.time())",
            "repeat itself",
        ),
        ("import manyrank; manyrank.record(os.getenv('NCCL_HOSTID', 'a'), ones(1))", "counterpart"),
    ],
)
def test_parity_never_passes_what_it_cannot_compare(played, body, cause):
    finding = against_nccl(played, played.write(body)).finding("not-comparable", [])
    assert cause in finding["message"]
