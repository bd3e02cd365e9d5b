"""Is installed as a plugin. It patches like pytest-mock, and collects like pytest-check."""

from contextvars import ContextVar
from unittest import mock

import pytest

_originals = {}
_failures = ContextVar("failures")


def assert_called_once(self):
    _originals["assert_called_once"](self)


def pytest_configure(config):
    _originals["assert_called_once"] = mock.NonCallableMock.assert_called_once
    patcher = mock.patch.object(mock.NonCallableMock, "assert_called_once", assert_called_once)
    patcher.start()
    config.add_cleanup(patcher.stop)


def equal(one, other):
    _failures.set(_failures.get([]) + [f"{one} != {other}"] * (one != other))


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_call():
    _failures.set([])
    outcome = yield
    if _failures.get():
        outcome.force_exception(AssertionError(_failures.get()))
