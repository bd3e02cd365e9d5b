"""Tells the job which test runs, and fails a test for the errors that the job finds meanwhile."""

import contextlib
import json
import os
from typing import Any

import pytest

from manyrank import _core
from manyrank.findings import text_of
from manyrank.suites import excuses

SECTION = "manyrank"


class Runner:
    """For one process. Raises RuntimeError if the job has ended."""

    def __init__(self, server: str) -> None:
        self.process = os.getpid()
        self._job = _core.TestRunner(server)
        self._shown: set[str] = set()

    def begin(self, item: pytest.Item, excused: list[excuses.Excuse]) -> None:
        self._shown.clear()
        self._job.begin(_as_bytes(item.nodeid), excuses.kinds_for(item.nodeid, excused))

    def judge(self, item: pytest.Item, call: pytest.CallInfo[None], report: Any) -> None:
        """Call after each phase of the test."""
        if call.excinfo and not call.excinfo.errisinstance(pytest.skip.Exception):
            self._tell_of_failure(item, call.excinfo)
        found = [one for one in json.loads(self._job.report())["findings"] if self._is_new(one)]
        if call.when == "teardown":
            self._job.begin(b"", [])
        for warning in (one for one in found if one["severity"] == "warning"):
            report.sections.append((f"{SECTION} warning", text_of(warning)))
        if errors := [text_of(one) for one in found if one["severity"] == "error"]:
            _fail(report, "\n\n".join(errors))

    def _tell_of_failure(self, item: pytest.Item, failure: pytest.ExceptionInfo[Any]) -> None:
        entries = list(failure.traceback)
        own = [entry for entry in entries if entry.path == item.path] or entries
        file, line = (str(own[-1].path), own[-1].lineno + 1) if own else ("", 0)
        self._job.fail(os.fsencode(file), line, _as_bytes(failure.exconly().partition("\n")[0]))

    def _is_new(self, finding: dict[str, Any]) -> bool:
        """A finding may gain ranks from one phase to the next."""
        lines = sorted({(site["file"], site["line"]) for site in finding["sites"]})
        key = repr((finding["kind"], finding.get("world"), lines))
        is_new = key not in self._shown
        self._shown.add(key)
        return is_new


def _as_bytes(text: str) -> bytes:
    return text.encode(errors="replace")


def _fail(report: Any, text: str) -> None:
    """The finding comes last, where one looks first, and its headline goes into the summary."""
    if not (report.failed and hasattr(report.longrepr, "addsection")):
        report.longrepr = f"{report.longrepr}\n\n{text}" if report.failed else text
    else:
        report.longrepr.addsection(SECTION, text)
        if report.longrepr.reprcrash:
            report.longrepr.reprcrash.message = text.partition("\n")[0]
    report.outcome = "failed"
    with contextlib.suppress(AttributeError):
        del report.wasxfail
