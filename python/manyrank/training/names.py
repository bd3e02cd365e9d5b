"""Gives a parameter the name that it has in the whole, unwrapped model."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor, nn

from manyrank.training.entries import Layout
from manyrank.training.modules import WRAPPED as WRAPPED
from manyrank.training.modules import find_roots, walk


@dataclass(frozen=True)
class Member:
    """One of the model's parameters, within a tensor that an optimizer holds."""

    name: str
    layout: Layout | None = None  # if not the tensor's own
    within: slice | None = None


class Models:
    """All modules that are alive now. Do not keep this: it keeps them alive."""

    def __init__(self) -> None:
        self._members: dict[int, list[Member]] = {}
        self._roots: dict[int, nn.Module] = {}
        self._prefixes: dict[int, str] = {}
        # A stage may be a new container over a model's layers. The model has the true names.
        self.roots = sorted(find_roots(), key=lambda root: -sum(1 for _ in root.parameters()))
        for root in self.roots:
            for prefix, module, _ in walk(root):
                self._prefixes.setdefault(id(module), prefix)
            for tensor, members in _members_of(root):
                self._members.setdefault(id(tensor), members)
                self._roots.setdefault(id(tensor), root)

    def members(self, tensor: Tensor) -> list[Member] | None:
        """None if no module has the tensor."""
        return self._members.get(id(tensor))

    def root(self, tensor: Tensor) -> nn.Module | None:
        return self._roots.get(id(tensor))

    def names_in(self, root: nn.Module) -> Iterator[str]:
        return (member.name for _, members in _members_of(root) for member in members)

    def prefix_of(self, module: nn.Module) -> str:
        """What the names of its parameters begin with, such as "layers.0."."""
        return self._prefixes.get(id(module), "")


def _members_of(root: nn.Module) -> Iterator[tuple[Tensor, list[Member]]]:
    walked = [(prefix, module) for prefix, module, _ in walk(root)]
    prefixes = {id(module): prefix for prefix, module in walked}
    for _, module in walked:
        flat = getattr(vars(module).get("_handle"), "flat_param", None)
        if flat is not None:
            yield from _members_of_flat(flat, prefixes)
    for prefix, module in walked:
        for name, parameter in module.named_parameters(recurse=False):
            yield parameter, [Member(prefix + name)]


def _members_of_flat(
    flat: Tensor, prefixes: dict[int, str]
) -> Iterator[tuple[Tensor, list[Member]]]:
    """FSDP1 shards a unit's parameters as one vector. With use_orig_params it also keeps views."""
    members = []
    parts = zip(flat._param_infos, flat._shapes, flat._shard_param_infos, strict=True)
    for index, (info, shape, shard) in enumerate(parts):
        name = prefixes.get(id(info.module), "") + info.param_name
        own = []
        if shard.in_shard:
            layout = Layout(tuple(shape), first=shard.intra_param_start_idx)
            end = shard.offset_in_shard + shard.numel_in_shard
            members.append(Member(name, layout, slice(shard.offset_in_shard, end)))
            own.append(Member(name, layout))
        if flat._params is not None:
            yield flat._params[index], own
    yield flat, members
