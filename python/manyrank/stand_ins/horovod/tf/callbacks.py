"""`horovod.tensorflow.keras.callbacks`."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from manyrank.stand_ins.horovod.basics import rank, size
from manyrank.stand_ins.horovod.tf.collectives import allreduce, broadcast_variables
from manyrank.stand_ins.horovod.tf.sessions import refuse_keras

Logs = dict[str, Any] | None


class _Callback(tf.keras.callbacks.Callback):  # type: ignore[misc]
    def set_model(self, model: Any) -> None:
        refuse_keras("callbacks")
        super().set_model(model)


class BroadcastGlobalVariablesCallback(_Callback):
    """Broadcasts after the first batch, when the optimizer has made its variables."""

    def __init__(self, root_rank: int, device: str = "", local_variables: Any = None) -> None:
        super().__init__()
        self.root_rank, self.broadcast_done = root_rank, False
        self._local = [] if local_variables is None else tf.nest.flatten(local_variables)

    def register_local_var(self, var: Any) -> None:
        self._local.append(var)

    def on_batch_end(self, batch: int, logs: Logs = None) -> None:
        if self.broadcast_done:
            return
        local = set(map(id, self._local))
        broadcast_variables(
            [one for one in self.model.weights if id(one) not in local], self.root_rank
        )
        state = self.model.optimizer.variables
        broadcast_variables(state if isinstance(state, list) else state(), self.root_rank)
        self.broadcast_done = True


class MetricAverageCallback(_Callback):
    def __init__(self, device: str = "") -> None:
        super().__init__()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if logs:
            for metric in sorted(logs):
                logs[metric] = allreduce(tf.cast(logs[metric], tf.float32)).numpy()


class LearningRateScheduleCallback(_Callback):
    def __init__(
        self,
        initial_lr: float,
        multiplier: float | Callable[[float], float],
        start_epoch: int = 0,
        end_epoch: int | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        if initial_lr is None:
            raise ValueError("the callback needs initial_lr")
        self.initial_lr, self.start_epoch, self.end_epoch = initial_lr, start_epoch, end_epoch
        self.staircase, self.steps_per_epoch = staircase, steps_per_epoch
        self.momentum_correction, self.multiplier = momentum_correction, multiplier
        self.current_epoch = 0
        self._momentum: float | None = None  # its usual value, during a step with another

    def on_train_begin(self, logs: Logs = None) -> None:
        self.steps_per_epoch = self.steps_per_epoch or self.params.get("steps")
        if not self.staircase and not self.steps_per_epoch:
            raise ValueError("Keras does not know the steps of an epoch: pass steps_per_epoch")

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self.current_epoch = epoch

    def on_batch_begin(self, batch: int, logs: Logs = None) -> None:
        epoch = self.current_epoch
        if epoch < self.start_epoch or (self.end_epoch is not None and epoch >= self.end_epoch):
            return
        if not self.staircase:
            self._set_rate(epoch + batch / (self.steps_per_epoch or 1))
        elif batch == 0:
            self._set_rate(epoch)

    def on_batch_end(self, batch: int, logs: Logs = None) -> None:
        if self._momentum is not None:
            self.model.optimizer.momentum.assign(self._momentum)
            self._momentum = None

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if logs is not None:
            logs["lr"] = self._rate()

    def _rate(self) -> float:
        return float(self.model.optimizer.learning_rate.numpy())

    def _set_rate(self, epoch: float) -> None:
        factor, optimizer, old = self.multiplier, self.model.optimizer, self._rate()
        new = self.initial_lr * (
            factor(epoch) if callable(factor) else factor ** (epoch - self.start_epoch)
        )
        optimizer.learning_rate.assign(new)
        # A momentum that is no variable is a constant of the traced step.
        if self.momentum_correction and hasattr(getattr(optimizer, "momentum", 0), "assign"):
            self._momentum = float(optimizer.momentum.numpy())
            optimizer.momentum.assign(self._momentum * new / old)


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the rate linearly, from one rank's share of `initial_lr` to all of it."""

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: int = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        def multiplier(epoch: float) -> float:
            done = (epoch + 1 / (self.steps_per_epoch or 1)) / warmup_epochs  # after this batch
            return (1 + done * (size() - 1)) / size()

        super().__init__(
            initial_lr, multiplier, 0, warmup_epochs, False, momentum_correction, steps_per_epoch
        )
        self.verbose = verbose

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        super().on_epoch_end(epoch, logs)
        if self.verbose and epoch + 1 == self.end_epoch and rank() == 0:
            print(f"\nEpoch {epoch + 1}: the learning rate has warmed up to {self._rate():g}.")
