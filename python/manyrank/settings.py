"""The names with which `manyrank.settings` was released. manyrank itself does not import this."""

# ruff: noqa: F401

import os
from pathlib import Path
from typing import Any

from manyrank import _core
from manyrank.job_address import STAND_INS, JobAddress, published_job
from manyrank.launch import settings as _present
from manyrank.launch.options import OPTIONS, File, Names
from manyrank.launch.settings import (
    MAX_RANKS,
    MAX_THREAD_RANKS,
    Settings,
    UsageError,
    from_environment,
    has_cuda_torch,
    publish_job,
    require_cuda_torch,
)
from manyrank.variable_names import DEVICES_VARIABLE, JOB_VARIABLE, REPORT_VARIABLE, SEED_VARIABLE

DEFAULT_TIMEOUT = 600.0
MEMORY_VARIABLE = OPTIONS["memory"].variable
POISON_VARIABLE = OPTIONS["poison"].variable
TIMEOUT_VARIABLE = OPTIONS["timeout"].variable
ON_VARIABLE = OPTIONS["on"].variable
NODE_VARIABLE = "MANYRANK_NODE"

without_seats = _present.refuse_serial

_POSITIONAL = (
    "ranks nodes memory report timeout poison silence warn fatal faults serial trace html threads"
    " on recipe uses_torch hosts launcher"
)


def make_settings(*arguments: Any, **keywords: Any) -> Settings:
    positional = dict(zip(_POSITIONAL.split(), arguments, strict=False))
    return _present.make_settings(**positional, **keywords)


def writable(what: str, given: File | None) -> Path | None:
    if given is None:
        return None
    with _present.usage_errors():
        _core.require_writable(what, os.fsencode(given))
    return Path(given).absolute()
