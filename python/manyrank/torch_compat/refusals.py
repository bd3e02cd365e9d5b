"""The errors for what manyrank cannot run. Each names the thing and says why."""

from collections.abc import Callable
from typing import Any, NoReturn

NO_GPU = "its devices are host memory, and only CPU kernels run on them"
NO_IPC = "send a CPU tensor to the other process, or use send and recv"


class MissingMember(NotImplementedError, AttributeError):
    """For __getattr__. A library that probes with hasattr() learns that the member is absent."""

    def __init__(self, what: str, why: str) -> None:
        super().__init__(_message(what, why))

    def __reduce__(self) -> tuple[Any, ...]:
        return NotImplementedError, self.args


def refusal(what: str, why: str) -> Callable[..., NoReturn]:
    """A function that takes any arguments and raises NotImplementedError."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(_message(what, why))

    return refuse


def _message(what: str, why: str) -> str:
    return f"manyrank cannot run {what}: {why}"
