"""A pdb that talks to the job's terminal, and not to the rank's redirected output."""

import io
import pdb
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any


class RankPdb(pdb.Pdb):
    """Each stop at the prompt happens inside the context that `around_stop` returns."""

    def __init__(
        self,
        terminal: tuple[int, int],
        prompt: str,
        around_stop: Callable[[], AbstractContextManager[None]],
    ) -> None:
        # Unbuffered, so that no rank reads what is meant for the next.
        keyboard = _Lines(terminal[0], closefd=False)
        screen = io.TextIOWrapper(io.FileIO(terminal[1], "w", closefd=False), write_through=True)
        super().__init__(stdin=keyboard, stdout=screen, nosigint=True)  # type: ignore[arg-type]
        self.prompt, self._around_stop = prompt, around_stop

    def interaction(self, *args: Any) -> None:
        with self._around_stop():
            super().interaction(*args)


class _Lines(io.FileIO):
    def readline(self, size: int | None = -1) -> str:  # type: ignore[override]
        return super().readline().decode(errors="replace")
