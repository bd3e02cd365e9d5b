"""Becomes the conftest.py. MARK=1 gives every test the marker."""

import json
import os

import library
import pytest
import torch

torch.backends.cudnn.benchmark = True
library.SET_BY_CONFTEST = True
outcomes = {}


def pytest_collection_modifyitems(items):
    for item in items if os.environ.get("MARK") else ():
        item.add_marker(pytest.mark.manyrank(2))


def pytest_runtest_logreport(report):
    outcome = "xfailed" if report.skipped and hasattr(report, "wasxfail") else report.outcome
    own = outcomes.setdefault(report.nodeid.partition("::")[2], ["passed", ""])
    if outcome != "passed" and own[0] != "failed":
        own[:] = outcome, report.longreprtext


def pytest_sessionfinish():
    with open("outcomes.json", "w") as file:
        json.dump(outcomes, file)
