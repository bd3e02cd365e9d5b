"""Finds the modules that hold an optimizer's tensors, with no hook in any module."""

import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from manyrank.training.modules import find_roots, walk

# A search reads all of the process's objects, and a program may make an optimizer in each step.
MOST_SEARCHES = 24


@dataclass(frozen=True)
class Owner:
    name: str  # of the parameter, in the unwrapped model
    attribute: str
    module: "weakref.ref[nn.Module]"
    root: "weakref.ref[nn.Module]"
    ddp: "weakref.ref[DistributedDataParallel] | None"  # the innermost around it

    def holds(self, tensor: Tensor) -> bool:
        module = self.module()
        return module is not None and module._parameters.get(self.attribute) is tensor


class _Found(threading.local):
    def __init__(self) -> None:
        self.owners: dict[int, Owner] = {}
        self.searches = 0


_found = _Found()


def owners_of(tensors: Sequence[Tensor]) -> list[Owner | None] | None:
    """An entry is None if no module has that tensor. All is None after too many searches."""

    def known() -> list[Owner | None]:
        owners = [_found.owners.get(id(tensor)) for tensor in tensors]
        return [
            one if one and one.holds(t) else None for one, t in zip(owners, tensors, strict=True)
        ]

    if not all(known()):
        if _found.searches == MOST_SEARCHES:
            return None
        _found.searches += 1
        _found.owners = _search()
    return known()


def lookalikes_of(root: nn.Module) -> list[nn.Module]:
    """The other models, of those that the last search has found, with these parameters' names."""
    if threading.current_thread() is not threading.main_thread():
        return []  # they may be another rank's
    names: dict[int, set[str]] = {}
    roots = {id(owner.root()): owner.root() for owner in _found.owners.values()}
    for owner in _found.owners.values():
        # A moving average may keep its copy as `module`, beside other things.
        names.setdefault(id(owner.root()), set()).add(owner.name.removeprefix("module."))
    own = names.pop(id(root), None)
    return [roots[key] for key, its in names.items() if its == own and roots[key] is not None]


def forget() -> None:
    """A model has been wrapped, so what was found is out of date."""
    _found.owners = {}


def _search() -> dict[int, Owner]:
    trees = [list(walk(root)) for root in find_roots()]
    owners: dict[int, Owner] = {}
    # A container over a model's layers has fewer modules than the model, which has the true names.
    for tree in sorted(trees, key=lambda tree: (not any(ddp for *_, ddp in tree), -len(tree))):
        root = weakref.ref(tree[0][1])
        for prefix, module, ddp in tree:
            for attribute, tensor in vars(module).get("_parameters", {}).items():
                if tensor is not None and id(tensor) not in owners:
                    wrapper = None if ddp is None else weakref.ref(ddp)
                    owners[id(tensor)] = Owner(
                        prefix + attribute, attribute, weakref.ref(module), root, wrapper
                    )
    return owners
