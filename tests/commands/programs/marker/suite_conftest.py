"""Becomes the conftest.py. MARK=1 gives every test the marker."""

import importlib.util
import json
import os
import sys
import types

import library
import pytest
import torch

torch.backends.cudnn.benchmark = True
library.SET_BY_CONFTEST = True
outcomes = {}
complaints = []
pytest_plugins = ["soft_plugin"]

tracker = sys.modules["absent_tracker"] = types.ModuleType("absent_tracker")
tracker.init = lambda: "stub"

spec = importlib.util.spec_from_file_location("train_script", os.path.abspath("train-script.py"))
sys.modules["train_script"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["train_script"])


def pytest_collection_modifyitems(items):
    for item in items if os.environ.get("MARK") else ():
        item.add_marker(pytest.mark.manyrank(2))


@pytest.fixture
def complain():
    return complaints.append


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    report = (yield).get_result()
    if complaints:
        report.outcome, report.longrepr = "failed", complaints.pop()


def pytest_runtest_logreport(report):
    outcome = "xfailed" if report.skipped and hasattr(report, "wasxfail") else report.outcome
    own = outcomes.setdefault(report.nodeid.partition("::")[2], ["passed", ""])
    if outcome != "passed" and own[0] != "failed":
        own[:] = outcome, report.longreprtext


def pytest_sessionfinish():
    with open("outcomes.json", "w") as file:
        json.dump(outcomes, file)
