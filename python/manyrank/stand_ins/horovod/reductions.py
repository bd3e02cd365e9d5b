"""The ops of a reduction, and the checks of its arguments."""

from typing import Any

# Horovod's numbers.
Average, Sum, Adasum, Min, Max, Product = range(6)
OP_NAMES = ("Average", "Sum", "Adasum", "Min", "Max", "Product")


def op_of(op: int | None, average: bool | None) -> int:
    if op is not None and average is not None:
        raise ValueError("The op parameter supersedes average. Please provide only one of them.")
    return op if op is not None else Average if average is None or average else Sum


def scales_of(op: int, gradient_predivide_factor: float) -> tuple[float, float]:
    """The factors before and after the reduction of gradients."""
    if gradient_predivide_factor != 1 and op != Average:
        raise ValueError("gradient_predivide_factor goes only with op=Average")
    return 1 / gradient_predivide_factor, gradient_predivide_factor


def check_groups(groups: Any) -> None:
    """Groups of gradients only say what to fuse, and the stand-in fuses nothing."""
    if groups is not None and not isinstance(groups, list) and groups <= 0:
        raise ValueError(f"groups must be a positive number or a list of lists, not {groups!r}")
