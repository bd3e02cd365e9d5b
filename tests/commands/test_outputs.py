"""The report, the trace and the page replace nothing of the user's, and are never stale."""

import json
import os
import signal

import psutil
import pytest

import manyrank

FILES = {
    "train.py": "print('my work')\n",
    "config.py": "batch = 12\n",
    "config.json": '{"batch": 12}\n',
    "launch": "python train.py\n",
    "hosts.json": "a slots=2\n",
}
OLD_REPORT = '{"findings": [], "from": "the last run"}'


@pytest.mark.parametrize(
    "words",
    [
        "run -n 2 --html train.py config.py",
        "run -n 2 --report train.py train.py",
        "run -n 2 --html link.html config.py",
        "run -n 2 --trace launch train.py",
        "run -n 2 --report ./config.json train.py --config=config.json",
        "run -n 2 --report config.json train.py same.json",
        "run --report hosts.json --hostfile hosts.json train.py",
        "run -n 2 --html train.py -m train",
        "run -n 2 --report new.json --trace new.json train.py",
        "parity -n 2 --report config.json --reference config.json train.py",
        "exec --devices 2 --report config.json -- sh -c cat<config.json",
    ],
)
def test_an_output_never_replaces_a_users_file(shell, words):
    for name, text in FILES.items():
        (shell.folder / name).write_text(text)
    (shell.folder / "link.html").symlink_to("train.py")
    os.link(shell.folder / "config.json", shell.folder / "same.json")
    outcome = shell.call("manyrank", *words.split())
    assert (outcome.status, outcome.out) == (2, "")
    assert "would replace" in outcome.err
    assert {name: (shell.folder / name).read_text() for name in FILES} == FILES


def test_nor_does_a_variable_or_a_keyword(shell):
    script = shell.folder / shell.write("")
    text = script.read_text()
    outcome = shell.call("python", script, MANYRANK_DEVICES="2", MANYRANK_HTML="script.py")
    assert (outcome.status, outcome.err.count("would replace")) == (2, 1)
    with pytest.raises(ValueError, match="would replace"):
        manyrank.run(print, 2, trace=script)
    assert script.read_text() == text


def test_its_own_outputs_are_replaced_whatever_their_names(shell):
    words = "manyrank exec --devices 1 --report out --trace out.1 --html out.2 -- true".split()
    assert [shell.call(*words).status for _ in range(2)] == [0, 0]
    assert json.loads((shell.folder / "out").read_text())["findings"] == []
    piped = shell.call(*"manyrank exec --devices 1 --report /dev/stdout -- true".split())
    assert json.loads(piped.out)["format"] == 1


def assert_has_no_result(report):
    assert [one["kind"] for one in report["findings"]] == ["nothing-checked"]
    assert report["interrupted"]


@pytest.mark.parametrize("words", ["run -n 2 missing.py", "exec --devices 2 --memory lots true"])
def test_an_old_report_does_not_outlive_a_refused_command(shell, words):
    (shell.folder / "report.json").write_text(OLD_REPORT)
    outcome = shell.call("manyrank", *words.split())
    assert outcome.status == 2
    assert_has_no_result(outcome.report)


def end_host_with(shell, number):
    (shell.folder / "report.json").write_text(OLD_REPORT)
    script = "echo started; exec sleep 1000"
    process = shell.start("manyrank", "exec", "--devices", 2, "sh", "-c", script)
    process.stdout.readline()
    psutil.Process(process.pid).children()[0].send_signal(number)
    return shell.finish(process)


def test_nor_a_run_that_is_killed(shell):
    assert_has_no_result(end_host_with(shell, signal.SIGKILL).report)


def test_a_crash_of_the_host_is_an_internal_error(shell):
    finding = end_host_with(shell, signal.SIGABRT).finding("internal-error", [])
    assert "SIGABRT" in finding["message"]


def test_a_full_disk_gets_one_line_and_the_report_is_written(shell):
    shell.write("join()\ndist.barrier()\nprint('one')\nprint('two')")
    outcome = shell.call("sh", "-c", "manyrank run -n 2 --html /dev/full script.py > /dev/full")
    assert (outcome.status, outcome.report["findings"]) == (1, [])
    assert outcome.err.splitlines() == [
        "manyrank: cannot write the ranks' output: No space left on device",
        "manyrank: no findings in 2 NCCL calls on 2 ranks",
        "manyrank: cannot write the page to /dev/full: No space left on device",
    ]
