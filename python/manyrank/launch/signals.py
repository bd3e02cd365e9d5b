"""The signals that ask a job to stop."""

import signal
from collections.abc import Callable
from types import FrameType

from manyrank import _core

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Stopped(BaseException):
    """The host process got a stop signal. `report` holds the findings up to then."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.report: _core.Report | None = None


def on_stop_signals(handler: Callable[[int, FrameType | None], None]) -> None:
    for number in STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def ignore_stop_signals() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, lambda number, frame: None)


def raise_stopped(number: int, frame: FrameType | None) -> None:
    ignore_stop_signals()
    raise Stopped(number)
