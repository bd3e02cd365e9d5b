"""Results under --like, against a step-by-step run of a log that the real library has written."""

import json
import pickle
import re
import subprocess
import sys

import numpy as np
import pytest

from tests.real_nccl.calls import (
    AVG,
    BFLOAT16,
    FLOAT32,
    GRAIN_BYTES,
    INT32,
    SUM,
    WIDTHS,
    Call,
    Group,
)
from tests.real_nccl.job import PATIENCE_SECONDS, ROOT, run_job
from tests.real_nccl.machines import FOUR_BY_ONE, TWO_BY_EIGHT, Machine
from tests.real_nccl.steps import Kernel, rounded, to_bytes


def each_kind(*counts, ops=("AllReduce", "ReduceScatter", "Reduce")):
    """Alone, and then as a group."""
    kinds = [(FLOAT32, SUM), (FLOAT32, AVG), (BFLOAT16, AVG)]
    calls = [Call(op, count, *kind, root=1) for op in ops for count in counts for kind in kinds]
    return [
        *(Group([call]) for call in calls),
        Group([c._replace(count=c.count + 8) for c in calls]),
    ]


def inputs_for(call, ranks, seed):
    count = call.count * (ranks if call.op == "ReduceScatter" else 1)
    values = np.random.default_rng(seed).standard_normal((ranks, count))
    return rounded(values, call.type if call.type != INT32 else FLOAT32)


def reduce_here(folder, like, ranks, groups, splits=()):
    """Returns the inputs and the outputs for each group, call and rank; the report; the summary."""
    inputs = [[inputs_for(call, ranks, call.count) for call in group.calls] for group in groups]
    work = [
        (
            group,
            [
                [to_bytes(own, FLOAT32 if call.type == INT32 else call.type) for own in of_call]
                for call, of_call in zip(group.calls, of_group, strict=True)
            ],
        )
        for group, of_group in zip(groups, inputs, strict=True)
    ]
    (orders := folder / "orders").write_bytes(pickle.dumps((ranks, splits, work)))
    job = ["manyrank", "exec", f"--devices={ranks}", "--like", like, "--report", folder / "r.json"]
    program = [sys.executable, "-m", "tests.real_nccl.reduce_here", orders]
    done = subprocess.run(
        [*job, "--", *program], cwd=ROOT, capture_output=True, text=True, timeout=PATIENCE_SECONDS
    )
    assert done.returncode == 0, done.stderr
    report = json.loads((folder / "r.json").read_text())
    return inputs, pickle.loads(orders.read_bytes()), report["like"], done.stderr


class LoggedWorld:
    """The first communicator of a clean log, read with regular expressions."""

    def __init__(self, text, ranks):
        self.rings = [
            [*map(int, ring.split())] for ring in re.findall(r"Channel \d+/\d+ :([ \d]+)\n", text)
        ]
        self.trees = [[None] * ranks for _ in self.rings]
        for channel, children, rank in re.findall(r" \[(\d+)\] ([-\d/]+)->(\d+)->", text):
            down = [int(child) for child in children.split("/") if child != "-1"]
            self.trees[int(channel)][int(rank)] = down
        self.choices = re.findall(r"(\w+): (\d+) Bytes -> Algo (\w+) proto (\w+) .*\{(\d+)\.", text)

    def take_method(self, call, work):
        wanted = call.op, str(call.count * WIDTHS[call.type]), str(work["first_channel"])
        found = next(one for one in self.choices if (*one[:2], one[4]) == wanted)
        self.choices.remove(found)
        return found[2:4]

    def run(self, call, method, work, inputs):
        """Each rank's output. The cut and the chunk are those of the kernel's arguments."""
        algorithm, protocol = method
        chunk = work["grains"] * GRAIN_BYTES[protocol] // WIDTHS[call.type]
        kernel, parts, begin = Kernel(call, protocol, inputs, chunk), [], 0
        for channel, count in enumerate(work["parts"], work["first_channel"]):
            ring, part = self.rings[channel], (begin, begin := begin + count)
            if algorithm == "TREE":
                parts.append([kernel.tree_all_reduce(self.trees[channel], *part)] * len(inputs))
            elif algorithm == "PAT":
                parts.append(kernel.pat_reduce_scatter(*part))
            elif call.op == "ReduceScatter":
                parts.append(kernel.ring_reduce_scatter(ring, *part))
            else:
                reduce = kernel.ring_reduce if call.op == "Reduce" else kernel.ring_all_reduce
                parts.append([reduce(ring, *part)] * len(inputs))
        outputs = [to_bytes(np.concatenate(own), call.type) for own in zip(*parts, strict=True)]
        is_written = [call.op != "Reduce" or rank == call.root for rank in range(len(inputs))]
        return [
            own if written else bytes(len(own))
            for own, written in zip(outputs, is_written, strict=True)
        ]


@pytest.mark.parametrize(
    ("machine", "groups", "variables", "methods"),
    [
        (Machine(1, 3), each_kind(77, 40001), {}, {"RING LL"}),
        pytest.param(
            TWO_BY_EIGHT,
            each_kind(301, 30011, ops=["AllReduce"]),
            {},
            {"TREE LL"},
            marks=pytest.mark.slow,
        ),
        (Machine(3, 2), each_kind(9001), {"NCCL_PROTO": "LL128"}, {"TREE LL128", "RING LL128"}),
        (
            Machine(1, 3),
            each_kind(150001, ops=["AllReduce"]),
            {"NCCL_PROTO": "LL128", "NCCL_LL128_BUFFSIZE": "40000", "NCCL_ALGO": "Ring"},
            {"RING LL128"},
        ),
        (
            Machine(1, 5, nvswitch=False),
            each_kind(70001, ops=["AllReduce"]),
            {"NCCL_PROTO": "Simple", "NCCL_BUFFSIZE": "32768"},
            {"RING SIMPLE"},
        ),
        (FOUR_BY_ONE, [Group([Call("ReduceScatter", 1 << 16)])], {}, {"PAT SIMPLE"}),
    ],
)
def test_results_equal_the_steps_of_the_log(paths, tmp_path, machine, groups, variables, methods):
    job = run_job(paths, tmp_path, machine, groups, **variables)
    inputs, outputs, like, summary = reduce_here(tmp_path, job.logs, machine.ranks, groups)
    world, seen = LoggedWorld(job.log_text(), machine.ranks), set()
    for group, *of_group in zip(groups, job.works, inputs, outputs, strict=True):
        for call, work, given, ours in zip(group.calls, *of_group, strict=True):
            seen.add(" ".join(method := world.take_method(call, work)))
            is_equal = ours == world.run(call, method, work, given)
            assert is_equal, (call, method)
    assert seen >= methods
    calls = machine.ranks * sum(len(group.calls) for group in groups)
    assert (like["followed"], like["not_followed"]) == (calls, 0)
    assert f"manyrank: {calls} reductions followed the log of NCCL {like['nccl']}, and 0" in summary


def test_what_cannot_follow_is_counted_with_its_reason(paths, tmp_path):
    by_switch, on_ring, unseen = (Call("AllReduce", count) for count in (1 << 20, 100, 101))
    logged = [Group([by_switch]), Group([on_ring])]
    job = run_job(paths, tmp_path, Machine(1, 8, nvls=True), logged, NCCL_CUMEM_ENABLE="1")
    groups = [*logged, Group([unseen]), Group([unseen._replace(type=INT32)])]
    inputs, outputs, like, summary = reduce_here(tmp_path, job.logs, 8, groups)

    assert (like["followed"], like["not_followed"], like["same_in_any_order"]) == (8, 16, 8)
    switch, missing = like["reasons"]
    assert (switch["calls"], switch["example"]) == (8, "all_reduce of 4194304 bytes on 8 ranks")
    assert re.match("NVLS adds inside the switch, .* rounded once", switch["reason"])
    assert (missing["calls"], missing["example"]) == (8, "all_reduce of 404 bytes on 8 ranks")
    assert all(one["reason"] in summary for one in (switch, missing))
    is_exact = outputs[0][0][0] == to_bytes(inputs[0][0].sum(axis=0), FLOAT32)
    assert is_exact
    default_order = Kernel(unseen, "SIMPLE", inputs[2][0], 1 << 19)
    assert outputs[2][0][0] == to_bytes(default_order.ring_all_reduce([*range(8)], 0, 101), FLOAT32)
