"""Random generators that the user has seeded.

The others keep a different state on each rank, since equal states would hide a missing broadcast.
"""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

# A generator's module, with its functions that seed it, get its state and set its state.
GENERATORS = {
    "random": ("seed", "getstate", "setstate"),
    "numpy.random": ("seed", "get_state", "set_state"),
    "torch.random": ("manual_seed", "get_rng_state", "set_rng_state"),
}
DEVICES = "torch.cuda"
_SEEDING_FUNCTIONS = [
    *((module, seed, module) for module, (seed, _, _) in GENERATORS.items()),
    ("torch", "manual_seed", "torch.random"),
    (DEVICES, "manual_seed", DEVICES),
    (DEVICES, "manual_seed_all", DEVICES),
]

# The seeded generators by module, each with the seed if that is known.
Seeded = dict[str, Any]


@contextlib.contextmanager
def watching(seeded: Seeded) -> Iterator[None]:
    """Adds the generators that are seeded meanwhile."""

    def noting(seed: Callable[..., Any], generator: str) -> Callable[..., Any]:
        @functools.wraps(seed)
        def note_and_seed(*args: Any, **options: Any) -> Any:
            if (value := next(iter((*args, *options.values())), None)) is not None:
                seeded[generator] = value
            return seed(*args, **options)

        return note_and_seed

    if "numpy" in sys.modules:
        importlib.import_module("numpy.random")  # numpy would do so only at its first use
    wrapped = []
    for name, function, generator in _SEEDING_FUNCTIONS:
        if module := sys.modules.get(name):
            original = getattr(module, function)
            wrapped.append((module, function, original, noting(original, generator)))
            setattr(module, function, wrapped[-1][-1])
    try:
        yield
    finally:
        for module, function, original, wrapper in wrapped:
            if getattr(module, function) is wrapper:
                setattr(module, function, original)


def seeded_by(function: object) -> Seeded:
    """What a function with "seed" in its name seeds. A helper like set_seed() seeds them all."""
    for name, attribute, generator in _SEEDING_FUNCTIONS:
        if function is getattr(sys.modules.get(name), attribute, None):
            return {} if generator == DEVICES else {generator: None}
    return dict.fromkeys(GENERATORS)


class RandomStates:
    """A snapshot of the seeded generators' states, taken when this object is made."""

    def __init__(self, seeded: Seeded) -> None:
        self._states = {
            name: getattr(sys.modules[name], get)()
            for name, (_, get, _) in GENERATORS.items()
            if name in seeded and name in sys.modules
        }
        self._device_seed = seeded.get(DEVICES)
        if self._device_seed is None and "torch.random" in self._states:
            self._device_seed = sys.modules["torch"].initial_seed()

    def restore(self) -> None:
        for name, state in self._states.items():
            getattr(importlib.import_module(name), GENERATORS[name][2])(state)
        if self._device_seed is not None:
            importlib.import_module(DEVICES).manual_seed_all(self._device_seed)
