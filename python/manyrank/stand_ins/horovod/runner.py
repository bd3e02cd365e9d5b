"""The two functions that programs borrow from Horovod's launcher, `horovod.runner`."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

from manyrank.cluster.variables import Place


def get_env_rank_and_size() -> tuple[int, int]:
    place = Place.from_launcher()
    return (place.rank, place.ranks) if place else (0, 1)


def in_thread(
    target: Callable[..., object],
    args: tuple[Any, ...] = (),
    name: str | None = None,
    daemon: bool = True,
    silent: bool = False,
) -> threading.Thread:
    def run() -> None:
        with contextlib.suppress(*[Exception] * silent):
            target(*args)

    thread = threading.Thread(target=run, name=name, daemon=daemon)
    thread.start()
    return thread
