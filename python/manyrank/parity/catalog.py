"""Knows a rank's models, and the names under which their tensors are compared."""

import dataclasses
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from manyrank.parity.masters import Original, Originals
from manyrank.training import layouts
from manyrank.training.entries import Role
from manyrank.training.names import Member, Models


@dataclass
class Tracked:
    """A tensor that is followed from step to step."""

    members: list[Member]
    role: Role
    model: int = 0
    steps: int = 0
    is_master: bool = False

    def pieces(self, tensor: Tensor) -> Iterator[tuple[Member, Tensor]]:
        """Each member, with its layout filled in, and its elements."""
        local = layouts.local_of(tensor)
        for member in self.members:
            if layout := member.layout or layouts.layout_of(tensor):
                values = local if member.within is None else local.reshape(-1)[member.within]
                yield Member(member.name, layout), values


@dataclass(eq=False)
class Model:
    """Keeps the tensors, so that they can be compared once the script has let go of the model."""

    root: "weakref.ref[Any]"
    number: int
    optimizers: "list[weakref.ref[Any]]" = field(default_factory=list)
    parameters: dict[int, Tensor] = field(default_factory=dict)  # that were used
    buffers: list[tuple[str, "weakref.ref[nn.Module]", str]] = field(default_factory=list)

    def is_gone(self) -> bool:
        return bool(self.optimizers) and all(one() is None for one in (self.root, *self.optimizers))


class Catalog:
    def __init__(self) -> None:
        self.models: list[Model] = []
        self._tracked: dict[Tensor, Tracked] = WeakIdKeyDictionary()
        self._declared: dict[Tensor, Member] = WeakIdKeyDictionary()
        self._names_taken: Counter[str] = Counter()
        self._started: set[tuple[int, str]] = set()

    def __contains__(self, tensor: Tensor) -> bool:
        return tensor in self._tracked

    def __getitem__(self, tensor: Tensor) -> Tracked:
        return self._tracked[tensor]

    def named(self, name: str) -> list[Tensor]:
        """The parameter of that name, and its master copies."""
        return [
            tensor
            for tensor, tracked in self._tracked.items()
            if any(member.name == name for member in tracked.members)
        ]

    def held(self, parameter: Tensor) -> tuple[Tracked, Tensor]:
        """Where the rank keeps a parameter between its uses."""
        tracked = dataclasses.replace(self[parameter], role=Role.BYSTANDER)
        if partition := layouts.partition_of(parameter):
            values, layout = partition
            members = [Member(member.name, layout) for member in tracked.members]
            return dataclasses.replace(tracked, members=members), values
        return tracked, parameter

    def held_pieces(self, parameter: Tensor) -> Iterator[tuple[Member, Tensor]]:
        tracked, held = self.held(parameter)
        return tracked.pieces(held) if can_record(held) else iter(())

    def start(self, tracked: Tracked) -> bool:
        """False if one of its names has been started before."""
        keys = {(tracked.model, member.name) for member in tracked.members}
        if is_new := self._started.isdisjoint(keys):
            self._started |= keys
        return is_new

    def declare(self, parameter: Tensor, member: Member) -> None:
        """The script's own name and split for it, unless it has been stepped under others."""
        self._declared[parameter] = member
        if parameter in self and not self[parameter].steps:
            self[parameter].members = [member]

    def model_of(self, root: Any, names: Iterable[str] = ()) -> Model:
        """Models whose parameters have the same names are told apart by numbers."""
        for model in self.models:
            if model.root() is root:
                return model
        names = list(names)
        number = max((self._names_taken[name] for name in names), default=0)
        for name in names:
            self._names_taken[name] = number + 1
        self.models.append(Model(weakref.ref(root), number))
        return self.models[-1]

    def add_parameter(self, tensor: Tensor, models: Models) -> None:
        """Does nothing if no module has it."""
        root = models.root(tensor)
        if root is None:
            return
        members = [self._declared[tensor]] if tensor in self._declared else models.members(tensor)
        model = self.model_of(root, models.names_in(root))
        self._tracked[tensor] = Tracked(members or [], Role.NAMED, model.number)
        # FSDP2 shows a gathered copy of a parameter from its first use on.
        names = {member.name for member in members or ()}
        if any((model.number, name) in self._started for name in names):
            model.parameters = {
                key: other
                for key, other in model.parameters.items()
                if names.isdisjoint(member.name for member in self[other].members)
            }
        model.parameters[id(tensor)] = tensor

    def add_anonymous(self, optimizer: Any, tensor: Tensor) -> None:
        """For a tensor that no module has."""
        held = [one for group in optimizer.param_groups for one in group["params"]]
        names = [
            self._declared[one].name if one in self._declared else f"optimizer[{index}]"
            for index, one in enumerate(held)
        ]
        index = next(index for index, one in enumerate(held) if one is tensor)
        model = self.model_of(optimizer, names)
        if tensor in self._declared:
            self._tracked[tensor] = Tracked([self._declared[tensor]], Role.NAMED, model.number)
        else:
            self._tracked[tensor] = Tracked([Member(names[index])], Role.ANONYMOUS, model.number)
        if tensor.requires_grad:
            model.parameters[id(tensor)] = tensor

    def add_optimized(self, optimizer: Any, tensors: list[Tensor], confirms: bool) -> None:
        """With `confirms`, a master copy must still have the values of its parameters."""
        if fresh := [tensor for tensor in tensors if tensor not in self]:
            models = Models()
            for tensor in fresh:
                self.add_parameter(tensor, models)
            if strangers := [tensor for tensor in fresh if tensor not in self]:
                self._add_masters(optimizer, strangers, confirms)
        numbers = {self[tensor].model for tensor in tensors}
        for model in self.models:
            if model.number in numbers and all(one() is not optimizer for one in model.optimizers):
                model.optimizers.append(weakref.ref(optimizer))

    def _add_masters(self, optimizer: Any, tensors: list[Tensor], confirms: bool) -> None:
        originals = Originals(
            Original(member, values, self[parameter].model)
            for model in self.models
            for parameter in model.parameters.values()
            for member, values in self.held_pieces(parameter)
        )
        for tensor in tensors:
            if parts := originals.within(tensor, confirms):
                members = [part.member for part in parts]
                self._tracked[tensor] = Tracked(members, Role.NAMED, parts[0].model, is_master=True)
            else:
                self.add_anonymous(optimizer, tensor)


def can_record(tensor: Any) -> bool:
    """Sharded training leaves gathered parameters with no memory between their uses."""
    if not isinstance(tensor, Tensor) or tensor.is_meta or nn.parameter.is_lazy(tensor):
        return False
    local = layouts.local_of(tensor)
    return local.numel() == 0 or layouts.is_readable(local)
