"""Lives in each rank of `manyrank parity`, and hands its tensors to the recorder."""

import os
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from manyrank import parity
from manyrank.gpu.real_nccl import COMM_VARIABLE
from manyrank.torch_compat import native
from manyrank.training import layouts, optimizers
from manyrank.training.entries import Entry, Feed, Phase, Role
from manyrank.training.feeds import Feeds
from manyrank.training.names import Member, Models

SECONDS_BETWEEN_NEWS = 10.0


@dataclass
class Subject:
    """A tensor that is followed from step to step."""

    members: list[Member]
    role: Role
    model: int = 0
    steps: int = 0


class Observer:
    """`news` is a descriptor for lines of progress, or None."""

    def __init__(self, recorder: Any, most_steps: int | None, news: int | None) -> None:
        self._recorder, self._most_steps, self._news = recorder, most_steps, news
        self._feeds = Feeds()
        self._subjects: dict[Tensor, Subject] = WeakIdKeyDictionary()
        self._bystanders: dict[Tensor, Subject] = WeakIdKeyDictionary()
        self._declared: dict[Tensor, Member] = WeakIdKeyDictionary()
        self._names_taken: Counter[tuple[str, bool]] = Counter()
        self._last_news = time.monotonic()

    def install(self) -> None:
        parity.active = self
        # It would trace these hooks, and on virtual devices it changes no number.
        torch.compiler.set_stance("force_eager")
        self._feeds.install()
        optimizers.watch_steps(self._before_step, self._after_step)

    def record(
        self,
        name: str,
        tensor: Any,
        dim: int | None,
        length: int | None,
        reduce: str | None,
        group: Any,
    ) -> None:
        if isinstance(tensor, int | float):
            tensor = torch.tensor(tensor, dtype=torch.float32, device="cpu")
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"manyrank.record takes a tensor, but {name} is {type(tensor).__name__}"
            )
        if torch._C._current_graph_task_id() != -1 and torch.is_grad_enabled():
            return  # a recomputation of what forward has recorded
        is_split = dim is not None or reduce is not None
        layout = layouts.declared_layout(tensor, dim, length, reduce, group) if is_split else None
        member = Member(name, layout)
        if tensor.is_leaf and tensor.requires_grad:
            self._declared[tensor] = member
        self._write(Subject([member], Role.NAMED), Phase.RECORDED, tensor)

    def _before_step(self, tensors: list[Tensor]) -> None:
        frozen = self._meet([tensor for tensor in tensors if tensor not in self._subjects])
        subjects = [self._subjects[tensor] for tensor in tensors]
        if any(subject.steps == self._most_steps for subject in subjects):
            _leave()
        for tensor, subject in zip(tensors, subjects, strict=True):
            self._write(subject, Phase.BEFORE, tensor)
        # An optimizer over copies or shards says nothing of what the model itself computes with.
        if any(subject.role == Role.ANONYMOUS for subject in subjects):
            frozen += [one for module in self._feeds.modules() for one in module.parameters()]
        self._write_bystanders(frozen)
        feeds = self._feeds.take([*tensors, *frozen])
        common = next(iter(feeds.values()), None)
        for tensor, subject in zip(tensors, subjects, strict=True):
            gradient = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad
            feed = feeds.get(id(tensor), common if subject.role == Role.ANONYMOUS else None)
            self._write(subject, Phase.GRADIENT, gradient, feed)

    def _after_step(self, tensors: list[Tensor]) -> None:
        steps = 0
        for tensor in tensors:
            subject = self._subjects[tensor]
            self._write(subject, Phase.AFTER, tensor)
            steps = subject.steps = subject.steps + 1
        self._recorder.end_round()
        if self._recorder.has_enough():
            _leave()
        if self._news is not None and time.monotonic() - self._last_news > SECONDS_BETWEEN_NEWS:
            self._last_news = time.monotonic()
            os.write(self._news, f"manyrank:   step {steps}\n".encode())

    def _meet(self, tensors: list[Tensor]) -> list[Tensor]:
        """Names new tensors. Returns the frozen parameters of their models."""
        if not tensors:
            return []
        models = Models()
        by_model: dict[int, list[Subject]] = defaultdict(list)
        for index, tensor in enumerate(tensors):
            members = self._members_of(tensor, models)
            subject = Subject(members or [], Role.NAMED)
            if members is None:
                subject = Subject([Member(f"optimizer[{index}]")], Role.ANONYMOUS)
            self._subjects[tensor] = subject
            by_model[id(models.root(tensor))].append(subject)
        for subjects in by_model.values():
            self._number(subjects)
        roots = {id(root): root for root in map(models.root, tensors) if root is not None}
        return [
            one for root in roots.values() for one in root.parameters() if not one.requires_grad
        ]

    def _members_of(self, tensor: Tensor, models: Models) -> list[Member] | None:
        return [self._declared[tensor]] if tensor in self._declared else models.members(tensor)

    def _number(self, subjects: list[Subject]) -> None:
        """A model gets one number for all its names, since a stage has only some of the last's."""
        keys = [(m.name, one.role == Role.BYSTANDER) for one in subjects for m in one.members]
        model = max((self._names_taken[key] for key in keys), default=0)
        for subject in subjects:
            subject.model = model
        for key in keys:
            self._names_taken[key] = model + 1

    def _write_bystanders(self, tensors: Iterable[Tensor]) -> None:
        models = None
        for tensor in {id(one): one for one in tensors if one not in self._subjects}.values():
            if tensor not in self._bystanders:
                models = models or Models()
                subject = Subject(self._members_of(tensor, models) or [], Role.BYSTANDER)
                self._number([subject])
                self._bystanders[tensor] = subject
            # ZeRO-3 leaves parameters with no memory between uses.
            if not tensor.is_meta and layouts.local_of(tensor).untyped_storage().nbytes():
                self._write(self._bystanders[tensor], Phase.BEFORE, tensor)

    def _write(
        self, subject: Subject, phase: Phase, tensor: Tensor, feed: Feed | None = None
    ) -> None:
        file, line = native().caller_site()
        local = layouts.local_of(tensor)
        model = subject.model
        for member in subject.members:
            layout = member.layout or layouts.layout_of(tensor)
            if layout is None:
                continue
            name = member.name.encode(errors="replace")
            if subject.role == Role.BYSTANDER:
                name += b" (not in the optimizer)"
            entry = Entry(name, model, phase, subject.role, layout, file, line, feed or Feed())
            self._recorder.record(entry, local if member.within is None else local[member.within])


def _leave() -> None:
    if os.environ.get(COMM_VARIABLE) == "nccl":
        torch.cuda.synchronize()  # the peers need this rank's queued calls
    sys.stdout.flush()
    os._exit(0)
