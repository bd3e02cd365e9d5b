"""`manyrank conform`, with the fake in NCCL's place."""

import dataclasses
import hashlib
import json
import os
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from manyrank.gpu.conform import cases, libraries, replay
from manyrank.gpu.conform.cases import Case
from manyrank.gpu.conform.recording import Recording
from manyrank.launch.native_programs import HEADERS, LIBRARIES

FORMAT_1 = Path(__file__).with_name("data") / "conform-format-1.json"
EMULATED = {"MANYRANK_CARD": "virtual"}


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    path = tmp_path_factory.mktemp("conform") / "recording.json"
    command = [sys.executable, "-m", "manyrank", "conform", path]
    subprocess.run(command, env=os.environ | EMULATED | {"MANYRANK_RING": "0,2,1,3"}, check=True)
    assert os.listdir(path.parent) == [path.name]
    return path


def test_the_fake_replays_a_recording_of_itself(recorded):
    recording = Recording.read(recorded)
    assert (recording.source, recording.format) == ("manyrank", 2)
    assert [replay.differing(recording, world) for world in recording.worlds] == [[]] * 4


def test_format_1_still_replays(shell, recorded):
    outcome = shell.call("manyrank", "conform", "--replay", FORMAT_1)
    assert outcome.status == 0, outcome.err
    assert "3 ranks, ring 0,1,2: all 330 cases are equal" in outcome.out
    old, new = (Recording.read(path).worlds[0].digests for path in (FORMAT_1, recorded))
    changed = [Case.named(name) for name in old if old[name] != new[name]]
    assert {(case.type, case.values) for case in changed} == {("float64", "edges")}


def test_float64_nans_are_one_class_and_nothing_else_is():
    def same(case, one, other):
        return len({case.comparable(struct.pack("<Q", bits)) for bits in (one, other)}) == 1

    total, infinity, sign = Case("all_reduce", "float64", "sum", 1), 0x7FF << 52, 1 << 63
    for nan in (infinity + 1, sign - 1, 2 * sign - 1):
        assert same(total, nan, 0xFFF8 << 48)
        assert not same(total, nan, infinity)
    assert not same(total, infinity, infinity | sign)
    assert not same(total, 0, sign)
    assert not same(Case("broadcast", "float64", "copy", 1), infinity + 1, infinity + 2)
    assert not same(Case("all_reduce", "uint64", "sum", 1), infinity + 1, infinity + 2)


def test_it_has_every_world_type_op_and_collective(recorded):
    worlds = Recording.read(recorded).worlds
    assert [world.ring for world in worlds] == [[0, 1, 2], [0, 2, 1, 3], [*range(5)], [*range(8)]]
    for world in worlds:
        kinds = {tuple(name.split()[:3]) for name in world.digests}
        assert len(kinds) == 12 * (3 * 6 + 5)
    assert recorded.stat().st_size < 100_000


def test_a_digest_is_that_of_the_outputs(recorded):
    """Worked out here from the format's description, so that no later change moves the inputs."""
    name, total = "reduce int32 sum 333 plain", [0] * 333
    for rank in range(3):
        noise = hashlib.shake_128(f"{name} {rank}/3".encode()).digest(4 * 333)
        total = [(a + b) % 2**32 for a, b in zip(total, struct.unpack("<333I", noise), strict=True)]
    outputs = b"", struct.pack("<333I", *total), b""
    joined = b"".join(hashlib.sha256(output).digest()[:8] for output in outputs)
    assert (
        Recording.read(recorded).worlds[0].digests[name] == hashlib.sha256(joined).hexdigest()[:16]
    )


def test_plain_floats_are_finite_and_of_mixed_size():
    for type, code in {"float16": "e", "float32": "f", "float64": "d"}.items():
        data = Case("all_reduce", type, "sum", 1000).input(0, 3)
        sizes = sorted(map(abs, struct.unpack(f"<1000{code}", data)))
        assert 1e-5 < sizes[0] < sizes[-1] / 30 < 1e4
    edges = struct.unpack("<509f", Case("all_reduce", "float32", "sum", 509, "edges").input(0, 3))
    assert {"nan", "inf", "-inf", "0.0", "-0.0", "1.401298464324817e-45"} <= set(map(str, edges))


def test_replay_notices_another_ring(shell, recorded):
    outcome = shell.call("manyrank", "conform", "--replay", recorded, "--ring", "0,1,2,3", "--all")
    assert outcome.status == 3
    assert outcome.out.count("cases are equal") == 3
    named = [Case.named(line.strip()) for line in outcome.out.splitlines() if line[:6].isspace()]
    assert {case.type for case in named} == set(cases.FLOATS)
    assert {case.op for case in named} == {"sum", "prod", "avg", "premul_sum"}


def test_replay_notices_an_unfused_multiply(recorded):
    recording = Recording.read(recorded)
    different = replay.differing(recording, recording.worlds[0], architecture=80)
    found = {(case.type, case.op) for case in different if "float8" not in case.type}
    assert found == {("bfloat16", "avg"), ("bfloat16", "premul_sum")}


def rewritten(change):
    def rewrite(source, target):
        recording = Recording.read(source)
        dataclasses.replace(recording, worlds=change(recording.worlds[0])).write(target)

    return rewrite


def edited(change):
    return lambda source, target: target.write_text(change(source.read_text()))


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda source, target: None, "cannot read"),
        (edited(lambda text: text[:5000]), "damaged, or no recording"),
        (edited(lambda text: "[]"), "is no recording"),
        (edited(lambda text: text.replace('"manyrank",', '"nccl",')), "checksum does not match"),
        (edited(lambda text: json.dumps(json.loads(text) | {"format": 3})), "format 3"),
        (rewritten(lambda world: []), "no cases"),
        (rewritten(lambda world: [dataclasses.replace(world, ring=[0, 1, 1])]), "no ring of 3"),
        (rewritten(lambda world: [dataclasses.replace(world, digests={"x": ""})]), "no case 'x'"),
    ],
)
def test_a_bad_recording_is_refused(shell, recorded, spoil, reason):
    spoil(recorded, shell.folder / "bad.json")
    outcome = shell.call("manyrank", "conform", "--replay", "bad.json")
    assert outcome.status == 2
    assert reason in outcome.err


def test_under_a_launcher(shell, recorded):
    launcher = "mpirun --allow-run-as-root --oversubscribe -np 3".split()
    words = [
        "exec",
        "--devices",
        3,
        "--silence",
        "overflow",
        *launcher,
        "manyrank",
        "conform",
        "out.json",
    ]
    shell.call("manyrank", *words).clean()
    assert Recording.read(shell.folder / "out.json").worlds == Recording.read(recorded).worlds[:1]


def test_a_rank_that_never_comes_ends_in_time(shell):
    place = {"RANK": "1", "WORLD_SIZE": "2", "MANYRANK_DEVICES": "2"}
    outcome = shell.call("manyrank", "conform", "--timeout", 1, "out.json", **EMULATED, **place)
    assert outcome.status == 3
    assert "rank 1 has not finished in 1 s" in outcome.err


def test_the_shared_recipe_needs_a_new_nccl_and_keeps_an_older_file(shell):
    words = ["manyrank", "conform", "-n", 3, "--recipe", "shared", "out.json"]
    assert shell.call(*words, **EMULATED, MANYRANK_NCCL_VERSION="2.30.7").status == 0
    outcome = shell.call(*words, **EMULATED)
    assert outcome.status == 1
    assert "needs NCCL 2.30 or newer, but this is 2.28.9" in outcome.err
    assert Recording.read(shell.folder / "out.json").nccl == "2.30.7"


@pytest.mark.parametrize("content", ["print('training')\n", '{"kind": "settings"}', "[1]"])
@pytest.mark.parametrize("place", [{}, {"RANK": "0", "WORLD_SIZE": "2"}], ids=["alone", "launched"])
def test_a_file_that_is_no_recording_is_not_replaced(shell, content, place):
    (shell.folder / "train.py").write_text(content)
    outcome = shell.call("manyrank", "conform", "train.py", **EMULATED, **place)
    assert outcome.status == 2
    assert "train.py exists and is no recording" in outcome.err
    assert (shell.folder / "train.py").read_text() == content


FAULTY_NCCL = """
#include <nccl.h>
#include <signal.h>
extern "C" decltype(ncclReduce) pncclReduce;
ncclResult_t ncclReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  int rank;
  ncclCommUserRank(comm, &rank);
  if (type == ncclInt32 && op == ncclProd && rank == 2) raise(SIGKILL);
  if (type == ncclInt64 && op == ncclMax) return ncclInvalidArgument;
  return pncclReduce(in, out, count, type, op, root, comm, stream);
}
"""


@pytest.mark.slow
def test_a_crash_or_a_refusal_costs_one_case_and_no_later_world(shell, recorded):
    (shell.folder / "faulty.cpp").write_text(FAULTY_NCCL)
    flags = [f"-I{HEADERS}", "-shared", "-fPIC", LIBRARIES / "libnccl.so.2", "-o", "faulty.so"]
    assert shell.call("c++", "faulty.cpp", *flags).status == 0
    words = ["-n", 5, "-n", 3, "--nccl", "faulty.so", "out.json"]
    outcome = shell.call("manyrank", "conform", *words, **EMULATED)
    assert outcome.status == 1
    whole = {world.ranks: world.digests for world in Recording.read(recorded).worlds}
    worlds = Recording.read(shell.folder / "out.json").worlds
    assert [world.ranks for world in worlds] == [3, 5]
    lost = ["reduce int32 prod 333 plain", "reduce int64 max 333 plain"]
    for world in worlds:
        assert list(world.failures) == lost
        assert world.digests == {k: v for k, v in whole[world.ranks].items() if k not in lost}
    assert f"3 ranks is not complete: 2 failed, first {lost[0]!r}" in outcome.err
    assert "is not complete" in shell.call("manyrank", "conform", "--replay", "out.json").out


def test_torchs_nccl_comes_before_the_loaders(tmp_path, monkeypatch):
    own = tmp_path / "nvidia/nccl/lib/libnccl.so.2"
    own.parent.mkdir(parents=True)
    own.touch()
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    assert libraries.places_of(["libnccl.so.2"]) == [str(own), "libnccl.so.2"]


def test_the_library_that_is_asked_for_is_the_only_one_tried(shell):
    (shell.folder / "empty.so").touch()
    outcome = shell.call("manyrank", "conform", "-n", 2, "--nccl", "empty.so", "a.json", **EMULATED)
    assert outcome.status == 1
    assert "empty.so: file too short" in outcome.err
    assert not (shell.folder / "a.json").exists()
