"""scripts/record_gpu.py and ./dev gpu-check on the emulated GPU, and the kept recordings."""

import copy
import dataclasses
import hashlib
import json
import os
import re
import shutil
import signal
import struct
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import psutil
import pytest

from manyrank.gpu import stored, torch_recording
from manyrank.gpu.conform import replay
from manyrank.gpu.conform.recording import Recording
from manyrank.gpu.torch_recording import TorchRecording

ROOT = Path(__file__).parents[2]
KEPT = ROOT / "recordings"
EMULATED = {"MANYRANK_CARD": "virtual"}
STEM = "a-virtual-device"
FILES = [f"{STEM}.logs.zip", f"{STEM}.nccl.json", f"{STEM}.torch.json"]
RANDN = "randn float32, 1001"


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """The scripts and the Python sources, with nothing that a build makes."""
    folder = tmp_path_factory.mktemp("clone")
    built = shutil.ignore_patterns("native", "*.so", "__pycache__")
    for name in ("scripts", "python"):
        shutil.copytree(ROOT / name, folder / name, ignore=built)
    return folder


def recorder(clone, *words):
    """With -S, neither manyrank nor any other installed package can be imported."""
    return [sys.executable, "-S", clone / "scripts/record_gpu.py", *words]


@pytest.fixture(scope="module")
def rehearsed(clone, tmp_path_factory):
    out = tmp_path_factory.mktemp("rehearsal") / "out"
    command = recorder(clone, out, "--only", "nccl_3", "--only", "random_numbers")
    subprocess.run(command, env=os.environ | EMULATED, check=True)
    return out


def unlisted_differences(path):
    """For a recording of PyTorch: what differs but is not listed beside it, and the reverse."""
    listing = path.with_suffix(".differences.txt")
    lines = listing.read_text().splitlines() if listing.exists() else []
    listed = {line.partition(": ")[0] for line in lines}
    found = dict(torch_recording.differences(TorchRecording.read(path)))
    return sorted(found.keys() - listed), sorted(listed - found.keys())


def test_the_kept_recordings_are_those_that_their_readme_lists():
    """Each must be real, and must replay. While there is none, the README must say so."""
    readme, paths = (KEPT / "README.md").read_text(), sorted(KEPT.glob("*.json"))
    assert sorted(re.findall(r"^- `(\S+\.json)`", readme, re.MULTILINE)) == [p.name for p in paths]
    assert ("There is no recording yet" in readme) == (not paths)
    for path in paths:
        if stored.kind_of(path) == stored.TORCH_KIND:
            assert TorchRecording.read(path).source == "gpu", path
            assert unlisted_differences(path) == ([], []), path
        else:
            recording = Recording.read(path)
            assert recording.source == "nccl", path
            for world in recording.worlds:
                assert replay.differing(recording, world) == [], (path, world.ranks)


def test_a_bare_clone_records_nccl(rehearsed):
    assert sorted(os.listdir(rehearsed)) == FILES
    recording = Recording.read(rehearsed / FILES[1])
    (world,) = recording.worlds
    assert (recording.source, world.ranks, len(world.digests)) == ("manyrank", 3, 330)
    assert replay.differing(recording, world) == []


def test_the_archive_has_nccls_log_and_the_small_outputs(rehearsed):
    with zipfile.ZipFile(rehearsed / FILES[0]) as archive:
        assert b"Channel 00/01 : 0 1 2" in archive.read("nccl_3/worker-1/nccl-0.log")
        _, *lines = map(json.loads, archive.read("nccl_3/worker-1/results.jsonl").splitlines())
    raw, name = {line["name"]: line["raw"] for line in lines}, "reduce uint32 max 333 plain"
    inputs = [
        struct.unpack("<333I", hashlib.shake_128(f"{name} {rank}/3".encode()).digest(4 * 333))
        for rank in range(3)
    ]
    assert raw[name] == ["", struct.pack("<333I", *map(max, *inputs)).hex(), ""]
    assert raw["all_reduce float64 sum 509 edges"] is not None
    assert raw["all_reduce int8 sum 99305 plain"] is None


def test_a_bare_clone_records_random_numbers(rehearsed):
    recording = TorchRecording.read(rehearsed / FILES[2])
    probes = recording.sections["random_numbers"]
    assert recording.source == "manyrank"
    assert [name for name, result in probes.items() if "failure" in result] == []
    assert {"dropout float32, 1000", "dropout float32, 1200001", RANDN} < probes.keys()
    assert all(0 <= value < 1 for value in probes["rand float32, 1200000"]["samples"])


def test_every_probe_imports_with_torch_alone(clone):
    """A rehearsal takes the probes from the installed manyrank, which supplies its device."""
    program = f"""
import importlib, sys
sys.path += {[str(clone / "python"), *sys.path[1:]]}
sys.modules.update(dict.fromkeys(["click", "cloudpickle", "numpy", "psutil", "manyrank._core"]))
for section in {torch_recording.SECTIONS}:
    module = importlib.import_module("manyrank.gpu.probes." + section)
    print(module.__file__, all(": " not in name for name in module.PROBES))
"""
    output = subprocess.check_output([sys.executable, "-S", "-c", program], text=True, cwd=clone)
    folder = clone / "python/manyrank/gpu/probes"
    assert output.splitlines() == [f"{folder}/{name}.py True" for name in torch_recording.SECTIONS]


def test_a_replay_lists_what_differs_against_the_known_list(rehearsed, tmp_path):
    recording = TorchRecording.read(rehearsed / FILES[2])
    names = [RANDN, "randn float64, 1001", "dropout float32, 1000", "randperm, 1001"]
    probes = {name: copy.deepcopy(recording.sections["random_numbers"][name]) for name in names}
    probes[RANDN]["samples"][0] += 1e-6  # within rounding
    probes[names[1]]["samples"][0] += 1e-6
    probes[names[2]]["digest"] = "0" * 16
    probes["from a later release"] = {"offset": 4}
    path = tmp_path / "gpu.torch.json"
    dataclasses.replace(recording, sections={"random_numbers": probes}).write(path)
    (tmp_path / "gpu.torch.differences.txt").write_text(
        f"random_numbers/{names[2]}: digest\nrandom_numbers/{names[3]}: mended since\n"
    )
    assert unlisted_differences(path) == (
        ["random_numbers/from a later release", f"random_numbers/{names[1]}"],
        [f"random_numbers/{names[3]}"],
    )


def test_the_command_replays_pytorch_too(shell):
    """The results are worked out by hand, and two of them are wrong."""
    sections = {
        "syncs": {"add": {"waits": False}, "item": {"waits": True}, "nonzero": {"waits": False}},
        "op_rules": {
            "add a CPU tensor": {"raises": True, "notes": "other words"},
            "multiply by a CPU scalar": {"raises": True},
            "vmap": {"failure": "no answer in 40 s"},
        },
    }
    TorchRecording("gpu", {"gpu": "a table"}, sections).write(shell.folder / "table.json")
    outcome = shell.call("manyrank", "conform", "--replay", "table.json")
    assert outcome.status == 3, outcome.err
    assert outcome.out.splitlines() == [
        "syncs/nonzero: waits is True here, and False in the recording",
        "op_rules/multiply by a CPU scalar: raises is False here, and True in the recording",
        "op_rules/vmap: it was not recorded (no answer in 40 s)",
    ]
    assert "3 of 6 probes differ from a table" in outcome.err


def test_on_a_gpu_syncs_come_from_torchs_debug_mode(shell):
    """The virtual device lacks that mode, so here item() warns as it does in a CUDA build."""
    script = shell.write("""
        import warnings
        from manyrank.gpu.probes import syncs

        modes, item = [0], torch.Tensor.item
        def warn_and_read(tensor):
            if modes[-1] == 1:
                warnings.warn("called a synchronizing CUDA operation")
            return item(tensor)
        torch.Tensor.item, torch._C._cuda_set_sync_debug_mode = warn_and_read, modes.append
        syncs.is_virtual = lambda: False
        warnings.simplefilter("ignore")
        print([syncs.PROBES[name]()["waits"] for name in ("item", "add")], modes)
    """)
    outcome = shell.call("manyrank", "exec", "--devices", 1, sys.executable, script)
    assert outcome.out == "[True, False] [0, 1, 0, 1, 0]\n", outcome.err


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"format": 2}, "has format 2"),
        ({"sections": {}}, "no probes"),
        ({"sections": {"os": {"a": {}}}}, "no section 'os'"),
        ({"sections": {"peaks": {"one byte": 512}}}, "is damaged"),
    ],
)
def test_a_bad_recording_of_pytorch_is_refused(tmp_path, change, reason):
    content = {"kind": stored.TORCH_KIND, "format": 1, "source": "gpu", "machine": {}}
    stored.write(tmp_path / "bad.json", content | change)
    with pytest.raises(stored.BadRecording, match=reason):
        TorchRecording.read(tmp_path / "bad.json")


def test_failed_steps_stop_no_other_and_replace_no_file(shell, clone):
    """The emulated GPU refuses to start a job of fewer than 4 ranks with this fault."""
    (shell.folder / FILES[1]).write_text("mine")
    words = recorder(clone, ".", "--only", "nccl_4", "--only", "nccl_3")
    outcome = shell.call(*words, **EMULATED, MANYRANK_FAULTS="kill:rank=3:at=300")
    assert outcome.status == 1
    rows = [line.split()[:2] for line in outcome.out.splitlines()[1:-1]]
    assert rows == [["machine", "FAILED"], ["nccl_3", "FAILED"], ["nccl_4", "FAILED"]]
    assert len(Recording.read(shell.folder / f"{STEM}-2.nccl.json").worlds[0].digests) == 329
    assert (shell.folder / FILES[1]).read_text() == "mine"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_recorder_leaves_no_process(shell, clone, number):
    process = shell.start(*recorder(clone, "out"), **EMULATED, TMPDIR=str(shell.folder))
    while len(psutil.Process(process.pid).children(recursive=True)) < 3:
        assert process.poll() is None
        time.sleep(0.02)
    process.send_signal(number)
    assert shell.finish(process).status in (128 + number, -number)
    assert shell.survivors() == []


def test_bad_requests_are_refused_before_any_work(shell, clone):
    (shell.folder / "train.py").write_text("mine")
    for words, reason in [
        (["train.py"], "cannot write to the folder train.py"),
        (["out", "--seconds", "nan"], "must be a positive number"),
        (["out", "--only", "nccl_9"], "invalid choice"),
    ]:
        outcome = shell.call(*recorder(clone, *words), **EMULATED)
        assert outcome.status == 2 and reason in outcome.err
    outcome = shell.call(*recorder(clone, "out"), CUDA_VISIBLE_DEVICES="")
    assert outcome.status == 1 and outcome.out.startswith("no GPU: ")
    assert os.listdir(shell.folder) == ["train.py"]


def test_the_cpp_test_refuses_another_nccl(shell, built):
    (shell.folder / "other.cpp").write_text('extern "C" int ncclAllReduce() { return 0; }')
    other = shell.folder / "libother.so"
    assert shell.call("c++", "-shared", "-fPIC", "other.cpp", "-o", other).status == 0
    program = built("manyrank_played_gpu_test", "tests/gpu")
    outcome = shell.call(program, "short", **EMULATED, LD_PRELOAD=str(other))
    assert outcome.status == 1
    assert f"needs manyrank's NCCL, but has loaded {other}" in outcome.err


@pytest.mark.slow
def test_the_check_records_everything_though_nothing_can_be_built(shell, clone):
    """The clone has no build files. The whole recording must fit a small folder, and replay."""
    script = clone / "scripts/gpu_check.py"
    outcome = shell.call(sys.executable, "-S", script, "--out", "out", **EMULATED)
    assert outcome.status == 1
    out = shell.folder / "out"
    assert sorted(os.listdir(out)) == [*FILES, "gpu-check.log"]
    log = (out / "gpu-check.log").read_text()
    assert re.search(r"recording +ok .* 11 of 11 steps.*\n +build +FAILED", log), log
    assert log.count("it needs the build") == 9
    assert sum(path.stat().st_size for path in out.iterdir()) < 8 << 20
    assert (out / FILES[2]).stat().st_size < 100_000

    assert [world.ranks for world in Recording.read(out / FILES[1]).worlds] == [3, 4, 5, 8]
    assert tuple(TorchRecording.read(out / FILES[2]).sections) == torch_recording.SECTIONS
    for name in FILES[1:]:
        outcome = shell.call("manyrank", "conform", "--replay", out / name)
        assert outcome.status == 0, outcome.out
