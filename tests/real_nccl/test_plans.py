"""Our plans for random calls, against what the real library tells its kernels."""

import random
import re
import shutil

import pytest

from manyrank import _core
from tests.real_nccl import library
from tests.real_nccl.calls import (
    ALGORITHMS,
    AVG,
    FLOAT16,
    GRAIN_BYTES,
    OPS,
    PROTOCOLS,
    WIDTHS,
    Call,
    Group,
    random_group,
)
from tests.real_nccl.job import run_job
from tests.real_nccl.machines import FOUR_BY_ONE, NVSWITCH, PCIE, TWO_BY_EIGHT, Machine

MACHINES = {"nvswitch": NVSWITCH, "pcie": PCIE, "2x8": TWO_BY_EIGHT, "4x1": FOUR_BY_ONE}
CALLS_ON_EACH = 1300


def random_groups(seed, ranks, calls):
    draws, groups = random.Random(seed), []
    while calls > 0:
        groups.append(random_group(draws, ranks))
        calls -= len(groups[-1].calls)
    return groups


def our_plans(machine, group):
    calls = [
        (OPS.index(one.op), one.type, one.reduction, one.count, one.root) for one in group.calls
    ]
    ranks = range(machine.ranks)
    return _core.plan_group(calls, [rank // machine.gpus for rank in ranks], list(ranks))


class Comparison:
    """`differences` has what differed, and `agreed` the algorithm of each other call."""

    def __init__(self, job):
        everyone = range(job.machine.ranks)
        self._graphs = {"rings": job.rings(everyone), "trees": job.trees(everyone)}
        self._methods = {}  # by the number of a kernel function
        self.differences, self.agreed = [], []
        for group, works in zip(job.groups, job.works, strict=True):
            plans = our_plans(job.machine, group)
            for call, ours, work in zip(group.calls, plans, works, strict=True):
                # From 2.29 on, broadcasts from several roots have a kernel of their own.
                if work is None and call.op == "Broadcast":
                    continue
                found = [(what, call, *pair) for what, *pair in self._pairs(call, ours, work)]
                self.differences += (found := [one for one in found if one[2] != one[3]])
                self.agreed += [] if found else [ALGORITHMS[ours["algorithm"]]]

    @property
    def kinds(self):
        return {what for what, *_ in self.differences}

    def _pairs(self, call, ours, work):
        """Our value and NCCL's, for each thing that decides the call's bits."""
        yield "obstacle", ours["obstacle"], ""
        method = ours["algorithm"], ours["protocol"]
        yield "function", method, self._methods.setdefault(work["function"], method)
        # NCCL counts the bytes of a call that does not reduce.
        unit = 1 if "Reduce" in call.op else WIDTHS[call.type]
        parts = {channel: count * unit for channel, count in ours["parts"].items()}
        yield "cut", parts, dict(enumerate(work["parts"], work["first_channel"]))
        algorithm = ALGORITHMS[ours["algorithm"]]
        if (call.op, algorithm) == ("AllReduce", "RING"):
            chunk = work["grains"] * GRAIN_BYTES[PROTOCOLS[ours["protocol"]]]
            yield "chunk", ours["chunk"] * WIDTHS[call.type], chunk
        if "Reduce" in call.op and call.reduction == AVG and call.type >= FLOAT16:
            yield "scalar", ours["scale"], work["scalar"] % 256 ** WIDTHS[call.type]
        if algorithm in ("RING", "TREE"):
            name = f"{algorithm.lower()}s"
            for channel in ours["parts"]:
                yield name, ours[name][channel % len(ours[name])], self._graphs[name][channel]


@pytest.fixture(scope="session")
def unpinned(paths, tmp_path_factory):
    """Runs random calls on a machine, once, with every choice left to NCCL."""
    jobs = {}

    def job_on(name):
        if name not in jobs:
            groups = random_groups(name, MACHINES[name].ranks, CALLS_ON_EACH)
            jobs[name] = run_job(paths, tmp_path_factory.mktemp(name), MACHINES[name], groups)
        return jobs[name]

    return job_on


@pytest.mark.parametrize(
    ("name", "algorithms"),
    [
        ("nvswitch", {"RING"}),
        ("pcie", {"RING"}),
        ("2x8", {"RING", "TREE"}),
        ("4x1", {"RING", "TREE", "PAT"}),
    ],
)
def test_random_calls_follow_their_log(unpinned, monkeypatch, name, algorithms):
    job = unpinned(name)
    monkeypatch.setenv("MANYRANK_LIKE", str(job.logs))
    comparison = Comparison(job)
    assert comparison.differences[:3] == []
    assert len(comparison.agreed) >= 5000 / len(MACHINES)
    assert set(comparison.agreed) >= algorithms


@pytest.mark.parametrize(
    ("machine", "pins", "more"),
    [
        (NVSWITCH, "Ring Simple 1", {}),
        (NVSWITCH, "Ring LL128 24", {"NCCL_LL128_BUFFSIZE": "307200"}),
        (PCIE, "Ring Simple 4", {"NCCL_NTHREADS": "0x80", "NCCL_BUFFSIZE": "65536"}),
        (PCIE, "Ring LL 8", {"NCCL_MAX_CTAS": "2", "NCCL_MIN_NCHANNELS": "1"}),
        (Machine(5, 1), "ring;allreduce:tree LL 4", {}),
        (Machine(2, 2), "ring;allreduce:tree Simple 1", {}),
    ],
)
def test_random_calls_follow_the_variables(
    paths, version, tmp_path, monkeypatch, machine, pins, more
):
    algorithms, protocol, channels = pins.split()
    variables = {"NCCL_ALGO": algorithms, "NCCL_PROTO": protocol}
    variables |= {"NCCL_MAX_NCHANNELS": channels, "NCCL_MIN_NCHANNELS": channels} | more
    job = run_job(paths, tmp_path, machine, random_groups(pins, machine.ranks, 150), **variables)
    for name, text in (variables | {"MANYRANK_NCCL_VERSION": version}).items():
        monkeypatch.setenv(name, text)
    comparison = Comparison(job)
    assert comparison.differences[:3] == []
    assert len(comparison.agreed) >= 100
    if "tree" in algorithms:  # a planted change to the trees that we build: all on one node
        plan_group = _core.plan_group
        monkeypatch.setattr(
            _core, "plan_group", lambda calls, _, ranks: plan_group(calls, [0] * len(ranks), ranks)
        )
        assert "trees" in Comparison(job).kinds


def test_a_group_that_needs_several_kernels(paths, tmp_path, monkeypatch):
    draws = random.Random(0)
    mixed = [call for group in random_groups(1, 4, 400) for call in group.calls]
    alike = [Call("AllReduce", draws.randint(1, 30000)) for _ in range(1500)]
    job = run_job(paths, tmp_path, Machine(1, 4), [Group(mixed), Group(alike)])
    monkeypatch.setenv("MANYRANK_LIKE", str(job.logs))
    comparison = Comparison(job)
    assert comparison.differences[:3] == []
    assert len(comparison.agreed) > 1800


def test_a_planted_change_to_the_cut_is_noticed(unpinned, version, tmp_path, monkeypatch):
    """NCCL 2.29 doubled the size of a cell, so we take the other size if the log lies."""
    job = unpinned("nvswitch")
    other = "2.29.2" if version == "2.28.9" else "2.28.9"
    (tmp_path / "log").write_text(job.log_text().replace(version, other))
    monkeypatch.setenv("MANYRANK_LIKE", str(tmp_path / "log"))
    differences = Comparison(job).differences
    # The log's channels give many of them away. The others only the kernel's arguments show.
    refused = {call for what, call, *_ in differences if what == "obstacle"}
    assert any(what == "cut" and call not in refused for what, call, *_ in differences)


def test_a_planted_change_to_a_logged_tree_is_noticed(unpinned, tmp_path, monkeypatch):
    job = unpinned("4x1")
    swapped, count = re.subn(r"(\[0\]) (\d+)/(\d+)/-1->", r"\1 \3/\2/-1->", job.log_text())
    assert count == 1
    (tmp_path / "log").write_text(swapped)
    monkeypatch.setenv("MANYRANK_LIKE", str(tmp_path / "log"))
    assert Comparison(job).kinds == {"trees"}


def test_a_library_that_cannot_be_read_is_a_failure(no_gpu, tmp_path):
    with pytest.raises(library.UnreadableLibrary, match="has no symbol cudaSetDevice"):
        library.functions_in(no_gpu)
    shutil.copy(__file__, tmp_path / "libnccl.so.2")
    with pytest.raises(RuntimeError, match="UnreadableLibrary"):
        run_job((str(tmp_path / "libnccl.so.2"), no_gpu), tmp_path, PCIE, [])
