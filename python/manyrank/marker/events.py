"""Records a rank's warnings, log records and stray exceptions, and reissues them in pytest."""

import logging
import re
import sys
import threading
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import pytest

T = TypeVar("T")
ClassName = tuple[str, str]


@dataclass(frozen=True)
class ShownWarning:
    text: str
    classes: tuple[ClassName, ...]  # its category, then that category's bases
    file: str
    line: int


@dataclass
class Events:
    """What a rank has recorded.

    It has only plain values, so pytest's process can always load it.
    """

    warnings: list[ShownWarning] = field(default_factory=list)
    records: list[dict[str, Any]] = field(default_factory=list)
    thread_exceptions: list[str] = field(default_factory=list)
    unraisables: list[str] = field(default_factory=list)


class WarningFilters:
    """A snapshot of the warning filters.

    Categories are kept by name, so that a rank need not import them.
    """

    def __init__(self) -> None:
        self._filters: list[tuple[Any, ...]] = [
            (action, text, kind if kind.__module__ == "builtins" else _name_of(kind), module, line)
            for action, text, kinds, module, line in warnings.filters
            for kind in _categories(kinds)
        ]

    def restore(self) -> None:
        warnings.resetwarnings()
        filters: Any = warnings.filters
        for action, text, kind, module, line in self._filters:
            if isinstance(kind, tuple):
                kind = _NamedCategory(kind[1], (Warning,), {"name": kind})
            filters.append((action, text, kind, module, line))


def _categories(kinds: Any) -> list[type]:
    """simplefilter() takes whatever issubclass() does, such as a tuple or a union."""
    parts = kinds if isinstance(kinds, tuple) else getattr(kinds, "__args__", None)
    return [kinds] if parts is None else [kind for part in parts for kind in _categories(part)]


class _NamedCategory(type):
    name: ClassName

    def __subclasscheck__(cls, other: type) -> bool:
        return cls.name in map(_name_of, other.__mro__)


def warning_log() -> list[warnings.WarningMessage] | None:
    """The list of the innermost catch_warnings(record=True), such as that of recwarn."""
    log = getattr(vars(warnings)["_showwarnmsg_impl"], "__self__", None)
    return log if isinstance(log, list) else None


class Recorder:
    """Notes a rank's events from now on. Its warnings go to `log`, which the test may read."""

    def __init__(self, log: list[warnings.WarningMessage], checks_log_calls: bool) -> None:
        self._log, self._earlier = log, list(log)
        self._events = Events()
        self._checks_log_calls = checks_log_calls
        self._records: list[tuple[logging.LogRecord, str]] = []
        self._thread = threading.current_thread()
        if not _recorders:
            _install_hooks()
        _recorders.append(self)
        vars(warnings)["_showwarnmsg_impl"] = _show_warning

    def finish(self) -> Events:
        if len(_recorders) > 1:
            _recorders.remove(self)
        self._events.warnings = [
            ShownWarning(
                str(one.message),
                tuple(map(_name_of, one.category.__mro__)),
                one.filename,
                one.lineno,
            )
            for one in self._log
            if one not in self._earlier
        ]
        self._events.records = [_plain(record, text) for record, text in self._records]
        return self._events

    def _note_record(self, record: logging.LogRecord) -> None:
        try:
            self._records.append((record, record.getMessage()))
        except Exception:
            # pytest fails a test whose arguments do not fit its message.
            if self._checks_log_calls and logging.raiseExceptions:
                raise


# One for each rank of this process.
_recorders: list[Recorder] = []


def _recorder() -> Recorder:
    """For a thread that a test has started, the recorder of any rank that has not finished."""
    thread = threading.current_thread()
    return next((one for one in _recorders if one._thread is thread), _recorders[-1])


def _show_warning(message: warnings.WarningMessage) -> None:
    _recorder()._log.append(message)


def _install_hooks() -> None:
    make_record = logging.getLogRecordFactory()

    def make_and_note_record(*args: Any, **options: Any) -> logging.LogRecord:
        record = make_record(*args, **options)
        if record.name is not None:  # makeLogRecord() starts with an empty one
            _recorder()._note_record(record)
        return record

    def note_thread_exception(failure: Any) -> None:
        name = failure.thread.name if failure.thread else "<unknown>"
        _recorder()._events.thread_exceptions.append(_text(f"Exception in thread {name}", failure))

    def note_unraisable(failure: Any) -> None:
        title = f"{failure.err_msg or 'Exception ignored in'}: {failure.object!r}"
        _recorder()._events.unraisables.append(_text(title, failure))

    logging.setLogRecordFactory(make_and_note_record)
    threading.excepthook, sys.unraisablehook = note_thread_exception, note_unraisable


def reissue(ranks: list[Events], config: pytest.Config) -> None:
    """What several ranks have in common is issued once. Raises a warning that is an error."""
    __tracebackhide__ = True
    for shown in merged((rank.warnings for rank in ranks), lambda one: one):
        category = _category_named(shown.classes)
        message = category.__new__(category, shown.text)
        # The ranks have applied the filters already.
        warnings.showwarning(message, category, shown.file, shown.line)
    for record in merged((rank.records for rank in ranks), lambda one: (one["name"], one["msg"])):
        logging.getLogger(record["name"]).handle(logging.makeLogRecord(record))
    for plugin, kind, texts in (
        (
            "threadexception",
            pytest.PytestUnhandledThreadExceptionWarning,
            [rank.thread_exceptions for rank in ranks],
        ),
        (
            "unraisableexception",
            pytest.PytestUnraisableExceptionWarning,
            [rank.unraisables for rank in ranks],
        ),
    ):
        for text in merged(texts, lambda one: re.sub(r"0x[0-9a-f]+|Thread-\d+", "", one)):
            if config.pluginmanager.has_plugin(plugin):
                warnings.warn(kind(text), stacklevel=1)
            else:
                print(text, file=sys.stderr)


def merged(ranks: Iterable[list[T]], key: Callable[[T], Hashable]) -> Iterator[T]:
    """Merges the ranks' lists. An item comes as often as on the rank that has it most often."""
    given: Counter[Hashable] = Counter()
    for items in ranks:
        own: Counter[Hashable] = Counter()
        for item in items:
            own[key(item)] += 1
            if own[key(item)] > given[key(item)]:
                given[key(item)] += 1
                yield item


def _name_of(kind: type) -> ClassName:
    # A class that was sent by value keeps its __name__, but may lose its __qualname__.
    return kind.__module__, kind.__name__


def _category_named(names: tuple[ClassName, ...]) -> type[Warning]:
    """The first of the named categories that this process has, and that can be made from a text."""
    kinds: list[type[Warning]] = [Warning]
    for kind in kinds:
        kinds += kind.__subclasses__()
    known = {_name_of(kind): kind for kind in kinds if kind.__str__ is Warning.__str__}
    return next((known[name] for name in names if name in known), Warning)


def _plain(record: logging.LogRecord, text: str) -> dict[str, Any]:
    fields = {
        name: value
        if type(value) in (type(None), bool, int, float, str)
        else object.__repr__(value)
        for name, value in vars(record).items()
    }
    if record.exc_info and record.exc_info[0]:
        fields["exc_text"] = logging.Formatter().formatException(record.exc_info)
    return fields | {"msg": text, "args": None, "exc_info": None}


def _text(title: str, failure: Any) -> str:
    lines = traceback.format_exception(failure.exc_type, failure.exc_value, failure.exc_traceback)
    return f"{title}\n\n{''.join(lines)}"
