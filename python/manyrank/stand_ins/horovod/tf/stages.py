"""Runs the Horovod calls of a graph, in whichever order they become possible.

Horovod's ops are asynchronous, and TensorFlow has few threads, so no op may block while another
could still submit a call. Each call is therefore a submission, a gate that holds no thread, and an
op that fetches the results. The last submission that can come without a new result does the waiting
for all. A rank that waits has thus submitted all that it can, whatever the threads did, and a
deadlock is as certain as in eager code.
"""

import functools
import itertools
import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from manyrank.stand_ins.horovod.coordinator import Call
from manyrank.stand_ins.horovod.errors import Missing
from manyrank.stand_ins.horovod.session import current
from manyrank.stand_ins.horovod.tf.sites import Caller

# Runs the op that a function makes, there and then, and returns its value.
Run = Callable[[Callable[[], Any]], Any]

_gate_numbers = itertools.count()


class Gate:
    """A queue, since TensorFlow's ops wait for one without a thread. Each method makes an op."""

    def __init__(self) -> None:
        self._name = f"manyrank_horovod_{next(_gate_numbers)}"

    def open(self) -> Any:
        return tf.raw_ops.QueueEnqueueV2(handle=self._handle(), components=[True])

    def is_open(self) -> tf.Tensor:
        return tf.raw_ops.QueueSizeV2(handle=self._handle())

    def go_through(self) -> tf.Tensor:
        """Waits until it is open, and closes it."""
        return tf.raw_ops.QueueDequeueV2(handle=self._handle(), component_types=[tf.bool])[0]

    def _handle(self) -> tf.Tensor:
        with tf.device("CPU:0"):
            return tf.raw_ops.FIFOQueueV2(component_types=[tf.bool], shared_name=self._name)


@dataclass(eq=False)
class Step:
    """One op of Horovod's."""

    start: Callable[..., list[Call]]  # gets the arrays of its inputs
    results_of: Callable[[list[Call]], Any]
    at_line: Caller
    gate: Gate = field(default_factory=Gate)
    stage: "Stage | None" = None  # that is running it
    calls: list[Call] = field(default_factory=list)
    is_fetched: bool = True
    submit_op: tf.Operation = None
    fetch_op: tf.Operation = None

    def submit(self, _trigger: Any, *arrays: Any) -> Any:
        if self.stage is None:
            raise Missing("calls in a session's callables or partial runs: use Session.run")
        self.stage.submit(self, arrays)
        return np.True_

    def fetch(self, _submitted: Any) -> Any:
        calls, self.calls, self.is_fetched = self.calls, [], True
        return self.results_of(calls)


class Dependencies:
    """Of the ops of a graph. Nothing needs the op of a tensor that is fed."""

    def __init__(self, fed: Collection[Any] = ()) -> None:
        @functools.cache
        def parents(op: tf.Operation) -> list[tf.Operation]:
            return [one.op for one in op.inputs if one.ref() not in fed] + list(op.control_inputs)

        self._parents = parents

    def of(self, roots: Iterable[tf.Operation]) -> set[tf.Operation]:
        """With the roots themselves."""
        found, unvisited = set(), list(roots)
        while unvisited:
            if (op := unvisited.pop()) not in found:
                found.add(op)
                unvisited += self._parents(op)
        return found


class Stage:
    """The steps of a graph that may be under way together, in the order of tracing."""

    def __init__(self, steps: Sequence[Step], dependencies: Dependencies, run: Run) -> None:
        self._needs: dict[Step, set[Step]] = {}  # the steps that each one's inputs come from
        for step in steps:
            earlier = dependencies.of([step.submit_op])
            self._needs[step] = {other for other in steps if other.fetch_op in earlier}
        self._run, self._lock = run, threading.Lock()
        self._unsubmitted: set[Step] = set()
        self._unfinished: set[Step] = set()

    def begin(self) -> None:
        """Before each run. An error may have ended the last one early."""
        for step in self._needs:
            step.stage = self
            if not step.is_fetched and self._run(step.gate.is_open):
                self._run(step.gate.go_through)
            while not all(call.is_done for call in step.calls):
                self._advance(step)
        self._unsubmitted, self._unfinished = set(self._needs), set(self._needs)

    def submit(self, step: Step, arrays: Sequence[Any]) -> None:
        with self._lock:
            step.calls, step.is_fetched = step.at_line(lambda: step.start(*arrays)), False
            step.stage = None
            self._unsubmitted.remove(step)
            while self._unfinished and not self._expects_submission():
                self._finish_some()

    def _expects_submission(self) -> bool:
        return any(self._needs[step].isdisjoint(self._unfinished) for step in self._unsubmitted)

    def _finish_some(self) -> None:
        waiting = self._unfinished - self._unsubmitted
        under_way = [step for step in self._needs if step in waiting]
        done = [step for step in under_way if all(call.is_done for call in step.calls)]
        if not done:
            self._advance(under_way[0])
        for step in done:
            current().wait(step.calls)  # which raises the error of a mismatch
            self._unfinished.remove(step)
            self._run(step.gate.open)

    @staticmethod
    def _advance(step: Step) -> None:
        awaited = next(call for call in step.calls if not call.is_done)
        step.at_line(lambda: current().advance(awaited))
