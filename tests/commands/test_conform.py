"""`manyrank conform`, with the fake in NCCL's place, and the recordings that the project keeps."""

import dataclasses
import hashlib
import json
import os
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from manyrank.conform import cases, replay
from manyrank.conform.cases import Case
from manyrank.conform.recording import Recording

KEPT = Path(__file__).parents[2] / "recordings"
PLAYED = {"MANYRANK_CARD": "virtual"}


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    path = tmp_path_factory.mktemp("conform") / "recording.json"
    command = [sys.executable, "-m", "manyrank", "conform", path]
    subprocess.run(command, env=os.environ | PLAYED | {"MANYRANK_RING": "0,2,1,3"}, check=True)
    assert os.listdir(path.parent) == [path.name]
    return path


def test_kept_recordings_are_real_and_the_fake_equals_them(recorded):
    for path in [recorded, *KEPT.glob("*.json")]:
        recording = Recording.read(path)
        assert (recording.source == "nccl") == (path != recorded)
        for world in recording.worlds:
            assert replay.differing(recording, world) == [], (path, world.ranks)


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
        (edited(lambda text: json.dumps(json.loads(text) | {"format": 2})), "format 2"),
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
    outcome = shell.call("manyrank", "conform", "--timeout", 1, "out.json", **PLAYED, **place)
    assert outcome.status == 3
    assert "rank 1 has not finished in 1 s" in outcome.err


def test_the_shared_recipe_needs_a_new_nccl_and_keeps_an_older_file(shell):
    words = ["manyrank", "conform", "-n", 3, "--recipe", "shared", "out.json"]
    assert shell.call(*words, **PLAYED, MANYRANK_NCCL_VERSION="2.30.7").status == 0
    outcome = shell.call(*words, **PLAYED)
    assert outcome.status == 1
    assert "needs NCCL 2.30 or newer, but this is 2.28.9" in outcome.err
    assert Recording.read(shell.folder / "out.json").nccl == "2.30.7"
