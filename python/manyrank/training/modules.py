"""Finds the process's models, and walks one as if nothing had wrapped it or its layers."""

import gc
from collections.abc import Iterator

from torch import nn
from torch.nn.parallel import DistributedDataParallel

# The attributes in which FSDP1, torch.compile and activation checkpointing keep what they wrap.
WRAPPED = ("_fsdp_wrapped_module", "_orig_mod", "_checkpoint_wrapped_module")


def find_roots() -> list[nn.Module]:
    """The living modules that are in no other. This reads all of the process's objects."""
    kinds, unseen = set(), [nn.Module]
    while unseen:
        kinds.add(kind := unseen.pop())
        unseen += type.__subclasses__(kind)
    modules = [one for one in gc.get_objects() if type(one) in kinds and "_modules" in vars(one)]
    children = {id(child) for module in modules for child in _children(module).values()}
    return [module for module in modules if id(module) not in children]


def walk(root: nn.Module) -> Iterator[tuple[str, nn.Module, DistributedDataParallel | None]]:
    """Each module once, with the prefix of its tensors' names and the DDP module around it."""
    seen = set()
    stack: list[tuple[str, nn.Module, DistributedDataParallel | None]] = [("", root, None)]
    while stack:
        prefix, module, ddp = stack.pop()
        if id(module) in seen:
            continue
        seen.add(id(module))
        yield prefix, module, ddp
        children = _children(module)
        is_ddp = isinstance(module, DistributedDataParallel)
        # Wrappers that people write after DDP own nothing but `module` either.
        wraps = is_ddp or (list(children) == ["module"] and not module._parameters)
        for name, child in reversed(children.items()):
            if isinstance(child, nn.Module):
                own = prefix if wraps or name in WRAPPED else f"{prefix}{name}."
                stack.append((own, child, module if is_ddp else ddp))


def _children(module: nn.Module) -> dict[str, nn.Module]:
    """Those of a TorchScript module are not in a dict."""
    return dict(vars(module).get("_modules", {}).items())
