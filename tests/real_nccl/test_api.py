"""The same calls on the real library and on ours give the same codes, and hold the CPU alike."""

import contextlib
import json
import os
import signal
import subprocess
import sys

from tests.real_nccl.job import PATIENCE_SECONDS, ROOT
from tests.real_nccl.machines import NVSWITCH
from tests.real_nccl.scenarios import SCENARIOS, expected_of

PLAY = [sys.executable, "-m", "tests.real_nccl.scenarios"]


def results_of(command, variables):
    options = {"cwd": ROOT, "env": variables, "text": True, "start_new_session": True}
    with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as process:
        try:
            lines = process.communicate(timeout=PATIENCE_SECONDS)[0].splitlines()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 0, lines
    return {name: result for line in lines for name, result in json.loads(line).items()}


def test_codes_and_blocking(paths, version, tmp_path):
    real = results_of([*PLAY, *paths], NVSWITCH.variables(tmp_path) | {"NCCL_MAX_NCHANNELS": "1"})
    job = f"manyrank exec --devices 2 --nccl-version {version} --silence invalid-call --"
    assert results_of([*job.split(), *PLAY], os.environ) == real
    major, minor, patch = map(int, version.split("."))
    assert real == {
        name: expected_of(name, major * 10000 + minor * 100 + patch) for name in SCENARIOS
    }
