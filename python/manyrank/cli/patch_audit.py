"""Prints, as JSON, how manyrank's patches fit this torch. `manyrank doctor` runs it."""

import importlib
import json

# Importing these declares every patch, and applies none.
MODULES = (
    "torch",
    "manyrank.torch_compat.installation",
    "manyrank.launch.rank_threads",
    "manyrank.parity.observer",
)


def audit() -> dict[str, object]:
    for name in MODULES:
        importlib.import_module(name)
    registry = importlib.import_module("manyrank.torch_compat.registry")
    return {
        "patches": len(registry.declared()),
        "misfits": registry.misfits(),
        "untested": registry.untested_release(),
    }


if __name__ == "__main__":
    print(json.dumps(audit()))
