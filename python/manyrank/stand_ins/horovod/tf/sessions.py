"""Puts steps into a graph of TensorFlow 1. Those that a session's run needs are one stage."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.client.session import BaseSession
from tensorflow.python.framework.c_api_util import tf_buffer

from manyrank.stand_ins.horovod.errors import HorovodInternalError, Missing
from manyrank.stand_ins.horovod.tf.stages import Dependencies, Stage, Step

# An attribute of a graph: for each step, the ops of its gate by the method that has made them.
STEPS = "_manyrank_horovod_steps"
# An attribute of a session: the stage for each choice of fetches and feeds.
STAGES = "_manyrank_horovod_stages"


def add(step: Step, inputs: Sequence[tf.Tensor], types: Sequence[tf.DType]) -> list[tf.Tensor]:
    gate = step.gate
    submitted = tf.numpy_function(step.submit, [True, *inputs], tf.bool)
    with tf.control_dependencies([submitted]):
        results = tf.numpy_function(step.fetch, [gate.go_through()], list(types))
    step.submit_op, step.fetch_op = submitted.op, results[0].op
    with tf.control_dependencies(None):
        ops = {make: make() for make in (gate.open, gate.is_open, gate.go_through)}
    setattr(submitted.graph, STEPS, getattr(submitted.graph, STEPS, {}) | {step: ops})
    return list(results)


def refuse_keras(what: str) -> None:
    if not tf.compat.v1.executing_eagerly_outside_functions():
        raise Missing(f"Keras {what} in a session's graph: leave eager execution on")


def install() -> None:
    run = BaseSession._do_run

    @functools.wraps(run)
    def run_as_stage(
        session: Any, handle: Any, targets: Any, fetches: Any, feeds: Any, *rest: Any
    ) -> Any:
        if handle is None and hasattr(session.graph, STEPS):
            roots = frozenset([*targets, *(one.op for one in fetches if one.ref() not in feeds)])
            stages, key = vars(session).setdefault(STAGES, {}), (roots, frozenset(feeds))
            if key not in stages:
                stages[key] = _stage_of(session, functools.partial(run, session, None), *key)
            stages[key].begin()
        try:
            return run(session, handle, targets, fetches, feeds, *rest)
        except tf.errors.UnknownError as error:
            if f"{HorovodInternalError.__name__}:" not in error.message:
                raise
            raise tf.errors.FailedPreconditionError(None, error.op, error.message) from None

    BaseSession._do_run = run_as_stage


def _stage_of(
    session: Any, run: Callable[..., Any], roots: frozenset[Any], feeds: frozenset[Any]
) -> Stage:
    dependencies = Dependencies(feeds)
    needed, gates = dependencies.of(roots), getattr(session.graph, STEPS)
    steps = [step for step in gates if step.fetch_op in needed]
    ops = {make: op for step in steps for make, op in gates[step].items()}
    on_this_thread = tf.compat.v1.RunOptions(inter_op_thread_pool=-1).SerializeToString()

    def run_now(make: Callable[[], Any]) -> Any:
        targets, fetches = ([], [ops[make]]) if tf.is_tensor(ops[make]) else ([ops[make]], [])
        with tf_buffer(on_this_thread) as options:
            return next(iter(run(targets, fetches, {}, options, None)), None)

    return Stage(steps, dependencies, run_now)
