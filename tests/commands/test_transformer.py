"""The C++ example, and through it each strategy of parallel/, simulated and on real Gloo."""

import re
import socket

import pytest

THREE_D = "8 --pp 2 --tp 2 --zero 3 --clip 0.5"
LAYOUTS = [
    "3",
    "5 --clip 0.5",
    "3 --zero 1",
    "5 --zero 2",
    "3 --zero 3 --clip 0.5",
    "5 --zero 3",
    "3 --tp 3",
    "5 --tp 5 --clip 0.5",
    "3 --pp 3 --schedule gpipe --microbatches 4",
    "5 --pp 5 --schedule 1f1b --microbatches 7",
    "3 --pp 3 --schedule interleaved --microbatches 6",
    "6 --tp 2 --zero 2",
    THREE_D,
    "12 --pp 2 --tp 2 --zero 1 --schedule interleaved",
]
TYPES = ["float64", "float32 --optimizer adam", "bfloat16 --optimizer adam"]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="module")
def transformer(built):
    return built("transformer", "tests/torch/transformer")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


def as_slurm_tasks(shell, ranks, *words):
    """Starts each rank with the variables that srun gives it. Returns rank 0's outcome."""
    job = LOOPBACK | {"MASTER_PORT": free_port(), "SLURM_NTASKS": str(ranks)}
    tasks = [
        shell.start(*words, **job, SLURM_PROCID=str(rank), SLURM_LOCALID=str(rank))
        for rank in range(int(ranks))
    ]
    first, *others = [shell.finish(task) for task in tasks]
    assert [other.err for other in others if other.status] == []
    return first


def assert_parity(outcome, dtype="float64"):
    assert outcome.status == 0, outcome.out + outcome.err
    assert "parity with one device" in outcome.out
    assert "manyrank: warning" not in outcome.err
    if dtype == "float64":
        assert float(re.search(r"by at most (\S+)", outcome.out)[1]) <= 1e-12


def cases(is_quick):
    return [
        pytest.param(layout, dtype, marks=() if is_quick(layout, dtype) else pytest.mark.slow)
        for layout in LAYOUTS
        for dtype in TYPES
    ]


@pytest.mark.parametrize(
    ("layout", "dtype"),
    cases(
        lambda layout, dtype: (
            int(layout.split()[0]) in (3, 6, 8) if dtype == "float64" else layout == "3 --tp 3"
        )
    ),
)
def test_the_simulator_matches_one_device(shell, transformer, layout, dtype):
    words = f"--ranks {layout} --dtype {dtype} --check records".split()
    assert_parity(shell.call(transformer, *words), dtype)


@pytest.mark.parametrize(
    ("layout", "dtype"), cases(lambda layout, dtype: (layout, dtype) == (THREE_D, "float64"))
)
def test_real_gloo_matches_one_device(shell, transformer, layout, dtype):
    ranks, *words = f"{layout} --dtype {dtype} --comm gloo --check records".split()
    assert_parity(as_slurm_tasks(shell, ranks, transformer, *words), dtype)


@pytest.mark.parametrize("stage", [*(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2)), 3])
def test_mixed_precision(shell, transformer, stage):
    words = f"--ranks 3 --zero {stage} --dtype mixed --optimizer adam --check records".split()
    assert_parity(shell.call(transformer, *words), "mixed")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [*TYPES, "mixed --optimizer adam"])
def test_no_false_alarm_in_3d_over_twenty_seeds(shell, transformer, dtype):
    for seed in range(20):
        words = f"--ranks 8 --pp 2 --tp 2 --zero 3 --dtype {dtype} --seed {seed} --check r{seed}"
        assert_parity(shell.call(transformer, *words.split()), dtype)


@pytest.mark.parametrize(
    "launcher",
    [
        "torchrun --master-addr 127.0.0.1 --master-port {port} --nproc-per-node 3 --no-python",
        "mpirun --allow-run-as-root --oversubscribe -n 3",
    ],
)
def test_a_launcher_gives_the_rank(shell, transformer, launcher):
    port = free_port()
    words = "--comm gloo --zero 3 --dtype float64 --check records".split()
    launch = launcher.format(port=port).split()
    assert_parity(shell.call(*launch, transformer, *words, **LOOPBACK, MASTER_PORT=port))


def test_a_schedule_of_ones_own(shell, transformer):
    (shell.folder / "v.txt").write_text(
        "0F0 0F1 3F0 3B0 3F1 3B1 0B0 0B1\n1F0 2F0 1F1 2F1 2B0 1B0 2B1 1B1\n"
    )
    words = "--ranks 2 --pp 2 --schedule v.txt --dtype float64 --check records".split()
    assert_parity(shell.call(transformer, *words))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--ranks 6 --tp 4", "dimension 'tp' of size 4 does not divide the 6 ranks"),
        ("--pp 2 --schedule bad.txt", "action 1B0 is missing"),
        ("--pp 4 --schedule interleaved", "multiple of its 4 ranks"),
        ("--steps many", "--steps needs a number"),
        ("--comm gloo", "this process has no rank"),
    ],
)
def test_nonsense_is_refused_before_anything_runs(shell, transformer, words, cause):
    (shell.folder / "bad.txt").write_text("0F0 0B0\n1F0\n")
    outcome = shell.call(transformer, *words.split())
    assert (outcome.status, outcome.out) == (2, "")
    assert cause in outcome.err
