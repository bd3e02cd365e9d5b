"""Time limits for steps that share one total."""

import time
from collections.abc import Iterator, Mapping


def limits(shares: Mapping[str, float], deadline: float) -> Iterator[tuple[str, float]]:
    """Yields each step with its seconds: its share of the time that is left when it starts.

    So a step that hangs takes nothing from later ones, and they gain what a quick one leaves.
    """
    left = sum(shares.values())
    for name, share in shares.items():
        yield name, max(0.0, deadline - time.monotonic()) * share / left
        left -= share
