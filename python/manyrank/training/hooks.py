"""What the observers behind the checks of training share: a switch, and ways to stay unseen."""

import atexit
import functools
import threading
import weakref
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame

from manyrank.torch_compat.state import is_installed, native

Function = TypeVar("Function", bound=Callable[..., Any])

SITE = "_manyrank_site"

_is_on = False


class _RankState(threading.local):
    """Ranks may be threads."""

    def __init__(self) -> None:
        self.keys: Counter[str] = Counter()
        self.records: weakref.WeakSet[Record] = weakref.WeakSet()
        self.optimizers = 0
        self.steps = 0
        self.last_stepped = 0  # an optimizer's id
        self.is_uneven = False  # under Join, the ranks' n-th steps are not the same step


rank = _RankState()


def switch(on: bool) -> None:
    global _is_on
    _is_on = on
    if is_installed():
        native().training.switch_all(on)


def is_on() -> bool:
    return _is_on


def is_watching() -> bool:
    """False in a process that has not joined the job, such as a loader's worker."""
    return _is_on and bool(native().has_joined())


def digest_of(*numbers: object) -> int:
    """For integers and tuples of them, whose hashes do not depend on the process."""
    return hash(numbers) % 2**64 | 2


def next_key(name: str) -> str:
    """Ranks that run one program give the same key to their n-th thing of that name."""
    rank.keys[name] += 1
    return f"{name}#{rank.keys[name]}"


def is_first(name: str) -> bool:
    return next_key(name).endswith("#1")


def note_site(item: object, /, *_: Any, **__: Any) -> None:
    """Remembers the program's line in the item. The process need not have joined the job."""
    if hasattr(item, "__dict__"):
        vars(item)[SITE] = native().caller_site()


def site_of(item: object) -> int:
    """The line that note_site() has remembered, or 0."""
    site = getattr(item, "__dict__", {}).get(SITE)
    return int(native().training.site_at(*site)) if site else 0


def never_compiled(function: Function, with_callees: bool = True) -> Function:
    """torch.compile would take a function that a compiled one calls for one more to compile."""
    skip, default = eval_frame._FrameAction.SKIP, eval_frame._FrameAction.DEFAULT
    strategy = eval_frame._FrameExecStrategy(skip, skip if with_callees else default)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


def calling(
    before: Callable[..., None] | None = None, after: Callable[..., None] | None = None
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """For Patches.derive: the callbacks get the arguments of each call that is not being traced."""

    def observe(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def observed(*args: Any, **options: Any) -> Any:
            if torch.compiler.is_compiling():
                return original(*args, **options)
            _call(before, args, options)
            result = original(*args, **options)
            _call(after, args, options)
            return result

        return never_compiled(observed, with_callees=False)

    return observe


@never_compiled
def _call(callback: Callable[..., None] | None, args: Any, options: Any) -> None:
    if callback and _is_on:
        callback(*args, **options)


class Record(ABC):
    """What is known of an optimizer or a module. It takes a last look when its owner ends.

    It lives in an attribute of its owner, and so keeps no tensor alive for longer than that does.
    A weak reference to a tensor would make torch.utils.swap_tensors fail.
    """

    ATTRIBUTE = "_manyrank_record"

    def __init__(self, owner: object) -> None:
        self._thread: int | None = threading.get_ident()
        vars(owner)[self.ATTRIBUTE] = self
        rank.records.add(self)

    @abstractmethod
    def take_last_look(self) -> None: ...

    @never_compiled
    def close(self) -> None:
        # The collector may end it in another rank's thread.
        if self._thread == threading.get_ident() and is_watching() and not rank.is_uneven:
            self._thread = None
            native().training.close_pass()
            self.take_last_look()

    def __del__(self) -> None:
        if vars(self).get("_thread") is not None:
            self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the owner has None in its place."""
        return dict.get, ({}, None)


@atexit.register
def _close_records() -> None:
    for record in list(rank.records):
        record.close()
    switch(on=False)
