"""The build on first use, with a stand-in compiler that only leaves a trace."""

import os
import re
from pathlib import Path

import pytest

from manyrank.build import extension, torch_paths

BUILD = "from manyrank import extension; print(extension.ensure_built())"
COMPILE = {"MANYRANK_PREBUILT": "0"}
COMPILER = """#!/bin/sh
echo "$@" >> "$MANYRANK_CACHE.log"
sleep 0.3
while [ $# -gt 0 ]; do [ "$1" = -o ] && touch "$2"; shift; done
exit 0
"""


@pytest.fixture
def variables(shell):
    compiler = shell.folder / "compiler"
    compiler.write_text(COMPILER)
    compiler.chmod(0o755)
    cache = shell.folder / "cache"
    return COMPILE | {"CXX": str(compiler), "MANYRANK_CACHE": str(cache), "CCACHE_DISABLE": "1"}


def test_concurrent_starts_build_once(shell, variables):
    starts = [shell.start("python", "-c", BUILD, **variables) for _ in range(4)]
    outcomes = [shell.finish(process) for process in starts]
    assert len({outcome.out for outcome in outcomes}) == 1
    assert [outcome.status for outcome in outcomes] == [0] * 4
    assert sum("compiling for torch" in outcome.err for outcome in outcomes) == 1
    assert (shell.folder / "cache.log").read_text().count("-shared") == 1
    assert shell.call("python", "-c", BUILD, **variables).err == ""


@pytest.mark.slow
def test_a_damaged_build_is_named_and_rebuilt(shell, variables):
    binary = Path(shell.call("python", "-c", BUILD, **variables).out.strip())
    whole = binary.read_bytes()
    binary.write_bytes(b"cut off")
    doctor = shell.call("manyrank", "doctor", **variables)
    assert doctor.status == 1
    assert re.search(r"^cached build +MISSING +\S+ is damaged", doctor.out, re.MULTILINE)
    assert "is damaged" in shell.call("python", "-c", BUILD, **variables).err
    assert binary.read_bytes() == whole


def test_each_compiler_has_its_own_build_and_none_is_needed_to_use_one(shell, variables):
    def build(compiler):
        return shell.call("python", "-c", BUILD, **variables | {"CXX": compiler}).out

    first = build(variables["CXX"])
    assert build("no-such-compiler") == first
    assert build(variables["CXX"] + " -march=native") not in (first, "")


def test_a_prebuilt_module_is_used_only_for_its_own_torch(monkeypatch, tmp_path):
    monkeypatch.setattr(extension, "PREBUILT", tmp_path)
    monkeypatch.delenv("MANYRANK_PREBUILT", raising=False)
    prebuilt = tmp_path / "torch-2.11.0-0123456789abcdef/manyrank_torch.so"
    prebuilt.parent.mkdir()
    prebuilt.touch()
    assert not extension.cached_binary().is_relative_to(tmp_path)
    monkeypatch.setattr(torch_paths, "build_id", lambda: prebuilt.parent.name)
    assert extension.ensure_built() == prebuilt
    monkeypatch.setenv("MANYRANK_PREBUILT", "0")
    assert not extension.cached_binary().is_relative_to(tmp_path)


def test_another_users_build_is_not_loaded(monkeypatch, tmp_path):
    binary = tmp_path / "manyrank_torch.so"
    binary.touch()
    if os.geteuid() == 0:
        os.chown(binary, 1234, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(extension.BuildError, match="belongs to another user"):
        extension.is_whole(binary)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"CXX": "no-such-compiler"}, "no such compiler"),
        ({"CXX": "false"}, "compiling for this torch failed"),
        ({"MANYRANK_CACHE": "/dev/null/cache"}, "Set MANYRANK_CACHE"),
    ],
)
def test_a_build_that_cannot_work_says_why(shell, variables, change, cause):
    outcome = shell.call("manyrank", "run", "-n", 1, shell.write(""), **variables | change)
    assert outcome.status == 2
    assert cause in outcome.err
    assert "Traceback" not in outcome.err


def test_the_doctor_says_what_is_missing_and_what_to_do(shell):
    well = shell.call("manyrank", "doctor", CUDA_VISIBLE_DEVICES="")
    assert well.status == 0
    assert re.search(r"^torch +ok +2\.\d+", well.out, re.MULTILINE)
    assert re.search(r"^GPU +absent .*\n +Only --on gpu", well.out, re.MULTILINE)
    lacks = COMPILE | {"CXX": "no-such-compiler", "MANYRANK_CACHE": "/dev/null/cache"}
    ill = shell.call("manyrank", "doctor", **lacks)
    assert ill.status == 1
    assert re.search(r"^compiler +MISSING +CXX is 'no-such-compiler'", ill.out, re.MULTILINE)
    assert "Set MANYRANK_CACHE" in ill.out
