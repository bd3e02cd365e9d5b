"""The `manyrank` marker, and the options for a suite that runs inside a job.

pytest always loads this module, so it imports the rest only at need.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Generator
from typing import Any

import pytest

from manyrank.activation import DEVICES_VARIABLE, JOB_VARIABLE
from manyrank.launch.options import Interface, Kind, options_of
from manyrank.marker import LAYOUT, WATCHER
from manyrank.marker.refusal import Refusal


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("manyrank", "tests on virtual GPUs")
    for option in options_of(Interface.PYTEST):
        flag = f"--manyrank-{option.name}"
        if option.kind is Kind.LIST:
            parser.addini(f"manyrank_{option.name}", option.help, type="args")
        elif option.kind is Kind.FLAG:
            group.addoption(flag, action="store_true", help=option.help)
        elif option.choices:
            default = "virtual" if option.name == "backend" else None
            group.addoption(flag, choices=option.choices, default=default, help=option.help)
        else:
            group.addoption(flag, type=int, metavar=option.metavar, help=option.help)
    group.addoption("--manyrank-html", metavar="FOLDER", help="Write a page for each test there.")
    excuse = "Under `manyrank exec` or `run`, a test that provokes a finding on purpose."
    group.addoption(
        "--manyrank-excuse", action="append", default=[], metavar="[KIND@]ID", help=excuse
    )
    parser.addini("manyrank_excuse", excuse, type="linelist")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    _follow_job(early_config)


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session: pytest.Session) -> None:
    _follow_job(session.config)  # a conftest.py may have asked for devices


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "manyrank(*sizes, nodes=1, finds=None, **options): run the test's body on that many ranks."
        " `finds` is the kind of finding to expect, and the options are those of manyrank.run.",
    )
    if config.getoption("manyrank_on") == "gpu":
        from manyrank.launch import settings

        if config.getoption("manyrank_backend") != "virtual":
            raise pytest.UsageError("--manyrank-on=gpu is for the backend 'virtual'")
        try:
            settings.make_settings(1, threads=config.getoption("manyrank_threads"), on="gpu")
        except settings.UsageError as error:
            raise pytest.UsageError(f"--manyrank-on=gpu: {error}") from None
    if config.getoption("manyrank_backend") == "nccl":
        from manyrank.api import gpu_count

        if gpu_count() == 0:
            raise pytest.UsageError("--manyrank-backend=nccl needs real GPUs, but torch sees none")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marker = metafunc.definition.get_closest_marker("manyrank")
    if marker is None:
        return
    from manyrank.marker.marked_test import layouts_of

    layouts = layouts_of(marker)
    if len(layouts) > 1:
        metafunc.fixturenames.append(LAYOUT)
        metafunc.parametrize(LAYOUT, layouts, ids=str)


def pytest_collection_finish(session: pytest.Session) -> None:
    if any(item.get_closest_marker("manyrank") for item in session.items):
        _watch_setups(session.config)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    # Otherwise its body would run once, on no rank, and might pass.
    if item.get_closest_marker("manyrank") and type(item).runtest is not pytest.Function.runtest:
        raise Refusal("the manyrank marker works on test functions, not on a TestCase")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    __tracebackhide__ = True
    if pyfuncitem.get_closest_marker("manyrank") is None:
        return None
    from manyrank.marker.marked_test import MarkedTest

    _watch_setups(pyfuncitem.config)  # a fixture may have added the marker
    MarkedTest(pyfuncitem).run()
    return True


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    call: pytest.CallInfo[None],
) -> Generator[None, Any, None]:
    if call.excinfo and (failures := sys.modules.get("manyrank.torch_compat.failures")):
        failures.note_poison(call.excinfo.value)
    report = (yield).get_result()
    if call.excinfo and call.excinfo.errisinstance(Refusal) and hasattr(report, "wasxfail"):
        report.outcome = "failed"
        del report.wasxfail


@pytest.fixture
def rank(request: pytest.FixtureRequest) -> object:
    """In a test with the manyrank marker, the rank that runs the body."""
    from manyrank.marker.marked_test import NoRankYet

    _require_marker(request)
    return NoRankYet()


@pytest.fixture
def world_size(request: pytest.FixtureRequest) -> int:
    """The number of ranks of a test with the manyrank marker."""
    from manyrank.marker.marked_test import layout_of

    _require_marker(request)
    return layout_of(request.node).ranks


def _follow_job(config: pytest.Config) -> None:
    has_job = os.environ.get(JOB_VARIABLE) or os.environ.get(DEVICES_VARIABLE)
    if has_job and not config.pluginmanager.has_plugin("manyrank-suite"):
        from manyrank.suites.plugin import SuitePlugin

        config.pluginmanager.register(SuitePlugin(), "manyrank-suite")


def _watch_setups(config: pytest.Config) -> None:
    from manyrank.marker.setup_effects import SetupWatcher

    if not config.pluginmanager.has_plugin(WATCHER):
        config.pluginmanager.register(SetupWatcher(), WATCHER)


def _require_marker(request: pytest.FixtureRequest) -> None:
    if request.node.get_closest_marker("manyrank") is None:
        pytest.fail(f"'{request.fixturename}' needs @pytest.mark.manyrank(N)", pytrace=False)
