"""The recorder's workers: what a crash, a hang or a broken device costs."""

import sys

import psutil
import pytest

from manyrank.gpu import processes, schedule
from manyrank.gpu.batch import Batch

WORKER = """
import os, signal, subprocess, sys, time
from manyrank.gpu.batch import Reporter

reporter = Reporter()
if reporter.request.get("start") == "fail":
    raise OSError("no driver")
if reporter.request.get("start") == "hang":
    time.sleep(1000)
for name in reporter.begin(reporter.request["all"], {"pid": os.getpid()}):
    if name.endswith("crash"):
        os.kill(os.getpid(), signal.SIGKILL)
    if name.endswith("hang"):
        open("child", "w").write(str(subprocess.Popen(["sleep", "1000"]).pid))
        time.sleep(1000)
    reporter.result(name, os.getpid(), is_last=name.endswith("poison"))
    if name.endswith("poison"):
        time.sleep(1000)
"""


def run(folder, items, seconds=200, start_seconds=100, item_seconds=100, **request):
    command = [sys.executable, "-c", WORKER]
    batch = Batch(command, {"all": items} | request, start_seconds, item_seconds, lambda n: n[0])
    return batch.run(folder, seconds)


def test_a_crash_costs_one_item_and_its_kind_goes_last(tmp_path):
    outcome = run(tmp_path, ["a1", "a crash", "a2", "b1", "b2"])
    assert list(outcome.results) == ["a1", "b1", "b2", "a2"]
    assert list(outcome.failures) == ["a crash"]
    assert "1 failed, first 'a crash': the worker ended with status -9" in outcome.problems()
    assert not outcome.has_stalled


def test_a_hang_costs_one_item_and_leaves_no_process(tmp_path):
    outcome = run(tmp_path, ["a", "b hang", "c"], item_seconds=2)
    assert list(outcome.results) == ["a", "c"]
    assert outcome.failures == {"b hang": "no answer in 2 s"}
    assert outcome.has_stalled
    pids = {outcome.about["pid"], int((tmp_path / "worker-1/child").read_text())}
    left = [p for p in psutil.process_iter(["status"]) if p.pid in pids]
    assert [p for p in left if p.info["status"] != psutil.STATUS_ZOMBIE] == []


def test_a_broken_device_costs_nothing_but_a_new_worker(tmp_path):
    outcome = run(tmp_path, ["a", "b poison", "c"])
    assert outcome.problems() == ""
    assert outcome.results["a"] == outcome.results["b poison"] != outcome.results["c"]


@pytest.mark.parametrize(
    ("options", "trouble"),
    [
        ({"start": "fail"}, "the worker ended with status 1: OSError: no driver"),
        ({"start": "hang", "start_seconds": 0.2}, "no answer in 0.2 s"),
        ({"start": "hang", "seconds": 0.2}, "the time limit was reached before the worker had"),
    ],
)
def test_a_worker_that_does_not_start_is_not_tried_again(tmp_path, options, trouble):
    outcome = run(tmp_path, ["a"], **options)
    assert outcome.problems().startswith(trouble)
    assert [path.name for path in tmp_path.iterdir()] == ["worker-1"]


def test_steps_that_all_use_their_limit_fit_the_total(monkeypatch):
    now = 0.0
    monkeypatch.setattr(schedule.time, "monotonic", lambda: now)
    given = {}
    for name, seconds in schedule.limits({"quick": 2, "hangs": 1, "last": 3}, deadline=600):
        given[name] = seconds
        now += 40 if name == "quick" else seconds
    assert given == {"quick": 200, "hangs": 140, "last": 420}
    assert now == 600


def test_a_long_log_keeps_its_ends():
    log = b"first" + b"." * 10 * processes.LOG_BYTES + b"last"
    kept = processes.excerpt(log)
    assert kept.startswith(b"first") and kept.endswith(b"last")
    assert len(kept) < processes.LOG_BYTES + 100
