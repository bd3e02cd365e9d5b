"""`manyrank parity`: watches a script's optimizers. The judging is in C++, in parity/."""

from typing import Any, Literal, Protocol


class TensorObserver(Protocol):
    def record(
        self,
        name: str,
        tensor: Any,
        dim: int | None,
        length: int | None,
        reduce: Literal["sum", "mean"] | None,
        group: Any,
        /,
    ) -> None: ...


# The observer sets this in the ranks of `manyrank parity`. Elsewhere it stays None.
active: TensorObserver | None = None


def record(
    name: str,
    tensor: Any,
    *,
    dim: int | None = None,
    length: int | None = None,
    reduce: Literal["sum", "mean"] | None = None,
    group: Any = None,
) -> None:
    """Adds a tensor to what `manyrank parity` compares. Anywhere else it does nothing.

    By default all ranks must hold the same values. With `dim`, the whole is the tensors of the
    ranks of `group`, joined along that dimension and cut off at `length`. With `reduce`, it is
    their sum or mean. `group` is a process group, by default the world. A DTensor needs none of
    this. For a parameter, the name and the split also hold for all optimizer steps.
    """
    if not isinstance(name, str) or not name:
        raise TypeError(f"manyrank.record takes a name first, not {name!r}")
    if reduce not in (None, "sum", "mean"):
        raise ValueError(f"reduce is 'sum' or 'mean', not {reduce!r}")
    if dim is not None and reduce is not None:
        raise ValueError(f"{name} is either split along a dimension or reduced, not both")
    if length is not None and (dim is None or length < 0):
        raise ValueError(f"the length of {name} needs a dim, and cannot be negative")
    if active is not None:
        active.record(name, tensor, dim, length, reduce, group)
