"""The hooks for a pytest that runs inside a job."""

import contextlib
import os
from collections.abc import Generator
from typing import Any

import pytest

from manyrank import _core
from manyrank.suites.excuses import Excuse
from manyrank.suites.runner import Runner


class SuitePlugin:
    """A job that has ended is left alone: its host says why, and ends this process."""

    def __init__(self) -> None:
        self._runner: Runner | None = None
        self._excuses: list[Excuse] = []
        # Ranks that join a world while a conftest.py is imported must count as a test runner's.
        self._connect()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if runner := self._connect():
            with contextlib.suppress(RuntimeError):
                runner.begin(item, self._excuses)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, None]:
        report = (yield).get_result()
        if self._runner and self._runner.process == os.getpid():
            with contextlib.suppress(RuntimeError):
                self._runner.judge(item, call, report)

    def pytest_configure(self, config: pytest.Config) -> None:
        given = [*config.getini("manyrank_excuse"), *config.getoption("manyrank_excuse")]
        try:
            self._excuses = [Excuse.parse(text) for text in given]
        except ValueError as error:
            raise pytest.UsageError(f"manyrank_excuse: {error}") from None

    def _connect(self) -> Runner | None:
        """MANYRANK_DEVICES starts its job only when torch is imported. pytest-forked forks."""
        if not (self._runner and self._runner.process == os.getpid()):
            self._runner = None
            if job := _core.JobAddress.from_environment():
                with contextlib.suppress(RuntimeError):
                    self._runner = Runner(job.server)
        return self._runner
