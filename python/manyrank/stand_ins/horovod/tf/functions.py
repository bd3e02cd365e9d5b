"""Puts steps into the graph of a tf.function, and divides them into stages once it is complete.

Nested functions, branches and loops have graphs of their own, and one that has steps ends a stage.
They take their turn because every step reads and then writes one variable, and TensorFlow keeps the
uses of a variable in program order.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager.polymorphic_function import atomic_function

from manyrank.stand_ins.horovod.tf.stages import Dependencies, Stage, Step

# The attribute of a graph that holds its turns until they are divided.
TURNS = "_manyrank_horovod_turns"


@dataclass(eq=False)
class Turn:
    """A step, and its uses of the variable."""

    step: Step
    is_alone: bool
    read: tf.Operation
    write: tf.Operation


def add(
    step: Step, inputs: Sequence[tf.Tensor], types: Sequence[tf.DType], is_alone: bool
) -> list[tf.Tensor]:
    """Returns the step's results. One that `is_alone` gets a stage of its own, and may block."""
    value = tf.raw_ops.ReadVariableOp(resource=_variable().handle, dtype=tf.float32)
    # Stateless, like Horovod's ops, so that TensorFlow drops a call whose result is unused.
    submitted = tf.numpy_function(step.submit, [value, *inputs], tf.bool, stateful=False)
    results = tf.numpy_function(step.fetch, [submitted], list(types), stateful=False)
    write = tf.raw_ops.AssignVariableOp(resource=_variable().handle, value=value)
    step.submit_op, step.fetch_op = submitted.op, results[0].op
    turn = Turn(step, is_alone, value.op, write)
    setattr(value.graph, TURNS, [*getattr(value.graph, TURNS, []), turn])
    return list(results)


@functools.cache
def _variable() -> tf.Variable:
    """Made late, since a program cannot configure TensorFlow once there is a variable."""
    with tf.init_scope(), tf.device("CPU:0"):
        return tf.Variable(0.0, trainable=False)


def install() -> None:
    """A graph is complete, with its automatic dependencies, only when it becomes a function."""
    make_function = atomic_function.from_func_graph

    @functools.wraps(make_function)
    def divide_and_make(name: str, graph: tf.Graph, *args: Any, **options: Any) -> Any:
        if turns := getattr(graph, TURNS, None):
            setattr(graph, TURNS, [])
            _divide(graph, turns)
        return make_function(name, graph, *args, **options)

    atomic_function.from_func_graph = divide_and_make


def _divide(graph: tf.Graph, turns: list[Turn]) -> None:
    ops, dependencies = graph.get_operations(), Dependencies()
    effects = [op for op in ops if op._is_stateful]
    needed = dependencies.of([tensor.op for tensor in graph.outputs] + effects)
    live = {turn.read: turn for turn in turns if turn.step.fetch_op in needed}
    own = {op for turn in turns for op in (turn.read, turn.write)}
    users = set(turns[0].read.inputs[0].consumers())
    uses = [op for op in ops if op in users]
    groups: list[list[Turn]] = [[]]
    for op in uses:
        if op not in own:
            groups.append([])
        elif turn := live.get(op):
            groups += [[turn], []] if turn.is_alone else [[*groups.pop(), turn]]

    with graph.as_default(), tf.device("CPU:0"), graph.name_scope("HorovodStage"):
        for group in filter(None, groups):
            _connect(group, Stage([turn.step for turn in group], dependencies, lambda op: op()))
    _chain(uses)  # the graph of a gradient has no automatic dependencies


def _connect(turns: list[Turn], stage: Stage) -> None:
    def begin(_trigger: Any) -> Any:
        stage.begin()
        return np.True_

    begun = tf.numpy_function(begin, turns[0].read.outputs, tf.bool)
    for step in (turn.step for turn in turns):
        # TensorFlow skips a stateless op whose output is unread, as it may be in a nested function.
        [submitted] = step.submit_op.outputs
        reader, gate = (
            tf.raw_ops.Assert(condition=submitted, data=[submitted]),
            step.gate.go_through(),
        )
        _chain([begun.op, step.submit_op, reader, gate.op, step.fetch_op, turns[-1].write])


def _chain(ops: Sequence[tf.Operation]) -> None:
    for earlier, later in itertools.pairwise(ops):
        later._add_control_input(earlier)
