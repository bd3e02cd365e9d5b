"""The stand-in for Horovod, with TensorFlow. tests/marked has it with PyTorch."""

import textwrap
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

PROGRAM = Path(__file__).with_name("programs") / "horovod_tensorflow.py"
START = """
import tensorflow as tf
import horovod.tensorflow as hvd
hvd.init()
rank, x = hvd.rank(), tf.ones(2)
"""


def run(shell, body):
    return shell.run(2, START + textwrap.dedent(body), "--as", "horovodrun")


@pytest.mark.parametrize("threads", [1, 4])
def test_results_and_gradients(shell, threads):
    outcome = shell.call("manyrank", "run", "-n", 3, "--as", "horovodrun", PROGRAM, threads)
    assert outcome.clean().out.count("checked") == 3


def test_a_result_that_only_one_rank_uses_is_a_deadlock(shell):
    """TensorFlow drops the call from the other's graph."""
    outcome = run(
        shell,
        """
        @tf.function
        def step():
            mean = hvd.allreduce(x, name="loss")  # mean
            if rank == 0:
                tf.print(mean)
        step()
        hvd.allgather(x)  # next
        """,
    )
    finding = outcome.finding("deadlock", [0, 1])
    assert shell.sites(finding) == [(0, shell.line("mean")), (1, shell.line("next"))]
    assert "waits for hvd.allreduce('loss')" in finding["message"]


def test_a_graph_that_waits_for_a_rank_that_has_ended(shell):
    outcome = run(
        shell,
        """
        weight = tf.Variable(1.0)
        @tf.function
        def step():
            with tf.GradientTape() as tape:
                loss = weight * weight
            return hvd.DistributedGradientTape(tape).gradient(loss, [weight])  # reduce
        for _ in range(2 + rank):
            step()
        """,
    )
    assert (1, shell.line("reduce")) in shell.sites(outcome.finding("deadlock", [0, 1]))


def test_an_uncaught_mismatch_in_a_graph_is_a_finding(shell):
    outcome = run(
        shell,
        """
        @tf.function
        def step(count):
            if count > 0:
                return hvd.allreduce(tf.ones(count), name="x")  # reduce
            return x
        step(tf.constant(rank + 1))
        """,
    )
    finding = outcome.finding("collective-mismatch", [0, 1])
    assert shell.sites(finding) == [(rank, shell.line("reduce")) for rank in (0, 1)]
    assert "shape [2]" in finding["message"]
