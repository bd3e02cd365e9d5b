"""Reading a log as users have it. The text is the real library's, and the damage is ours."""

import random
import re

import pytest

from manyrank import _core
from tests.real_nccl.calls import Call, Group
from tests.real_nccl.job import run_job
from tests.real_nccl.machines import Machine

MACHINE = Machine(2, 4)
EVERYONE = list(range(8))
# Within nodes, across them, and each half of the world across both.
SPLITS = [[rank // 4 for rank in EVERYONE], [rank % 4 for rank in EVERYONE], [0, 1] * 4]
MEMBERS = [(None, EVERYONE)] + [
    (split, [rank for rank in EVERYONE if colours[rank] == colour])
    for split, colours in enumerate(SPLITS)
    for colour in sorted(set(colours))
]
COUNTS = [100, 300_000, 30_000_000]


@pytest.fixture(scope="module")
def job(paths, tmp_path_factory):
    groups = [
        Group([Call("AllReduce", count)], split) for split in (None, 0, 1, 2) for count in COUNTS
    ]
    return run_job(paths, tmp_path_factory.mktemp("splits"), MACHINE, groups, SPLITS)


@pytest.fixture
def plans(monkeypatch, tmp_path):
    """Our plan for each communicator and count, under a log that is given as text."""

    def plans_under(text):
        (tmp_path / "log").write_bytes(text if isinstance(text, bytes) else text.encode())
        monkeypatch.setenv("MANYRANK_LIKE", str(tmp_path / "log"))
        _core.read_nccl_log(str(tmp_path / "log"))
        return [
            _core.plan_group([(0, 7, 0, count, 0)], [rank // 4 for rank in members], members)[0]
            for _, members in MEMBERS
            for count in COUNTS
        ]

    return plans_under


def order_of(plan):
    """Without the rings and trees of channels that the call does not use."""
    graphs = plan["rings"] or plan["trees"]
    used = [graphs[channel % len(graphs)] for channel in plan["parts"]]
    return plan["algorithm"], plan["protocol"], plan["parts"], plan["chunk"], used


def without(pattern, text):
    return re.sub(rf"(?m)^.*(?:{pattern}).*\n", "", text)


def test_each_communicator_has_the_rings_and_trees_of_its_kernels(job, version, plans):
    log = _core.read_nccl_log(str(job.logs))
    assert log["version"] == int("{}{:0>2}{:0>2}".format(*version.split(".")))
    read = {
        tuple(one["ranks"]): (one["nodes"], one["rings"], one["trees"])
        for one in log["communicators"]
    }
    assert read == {
        tuple(ranks): (
            len({rank // 4 for rank in ranks}),
            job.rings(ranks, split),
            job.trees(ranks, split),
        )
        for split, ranks in MEMBERS
    }
    found = plans(job.log_text())
    assert [plan["obstacle"] for plan in found] == [""] * len(found)
    ours = [[*plan["parts"].values()] for plan in found]
    of_rank_0 = [ours[3 * i : 3 * i + 3] for i, (_, ranks) in enumerate(MEMBERS) if ranks[0] == 0]
    assert [parts for three in of_rank_0 for parts in three] == [
        works[0]["parts"] for works in job.works
    ]


def interleaved(text, draws):
    """The lines of each process stay in order."""
    by_process = {}
    for line in text.splitlines(keepends=True):
        by_process.setdefault(tuple(line.split(":")[:2]), []).append(line)
    sources = [iter(lines) for lines in by_process.values()]
    turns = [
        source for source, lines in zip(sources, by_process.values(), strict=True) for _ in lines
    ]
    draws.shuffle(turns)
    return [next(source) for source in turns]


PREFIXES = [
    "[default3]:",
    "[rank3]: ",
    " 3: ",
    "[1,3]<stdout>:",
    "[pod/trainer-0/pytorch] 2026-03-01T10:00:00.123456789Z ",
    "2026-03-01T10:00:00.1Z stdout F [2026-03-01 10:00:00] ",
    "\x1b[36m(Worker pid=77, ip=10.0.0.2)\x1b[0m ",
    " 40%|████      | 4/10 [00:01<00:02]\r",
    "loss 0.25",
]


@pytest.mark.parametrize("form", ["prefixes", "windows", "utf-16", "twice"])
def test_the_form_of_a_log_changes_nothing(job, plans, form):
    draws = random.Random(form)
    lines = interleaved(job.log_text(), draws)
    noise = ["", "", "step 7: Channel 00/02 : 0 1\n", "\0\udcff\n", "NCCL version 2.1 is old\n"]
    text = "".join(draws.choice(noise) + draws.choice(PREFIXES) + line for line in lines)
    forms = {
        "prefixes": text.replace("NCCL INFO", "\x1b[1;31mNCCL INFO\x1b[m").encode(
            errors="surrogateescape"
        ),
        "windows": "".join(lines).replace("\n", "\r\n").rstrip().encode("utf-8-sig"),
        "utf-16": "".join(lines).encode("utf-16"),
        "twice": job.log_text() + "".join(lines),
    }
    assert plans(forms[form]) == plans(job.log_text())


def test_a_torn_line_never_gives_another_order_in_silence(job, plans):
    clean, outcomes = plans(job.log_text()), []
    for seed in range(40):
        draws = random.Random(seed)
        lines = interleaved(job.log_text(), draws)
        for index in draws.sample(range(len(lines)), len(lines) // 30):
            at = draws.randrange(len(lines[index]))
            other = draws.choice(
                [
                    "7\n",
                    "12 steps\n",
                    " 3 ",
                    without("Bytes|comm|Channel|Ring|Trees", draws.choice(lines)),
                ]
            )
            lines[index] = lines[index][:at] + other + lines[index][at:]
        for plan, expected in zip(plans("".join(lines)), clean, strict=True):
            is_doubted = plan["obstacle"] or plan["assumptions"]
            assert is_doubted or order_of(plan) == order_of(expected), seed
            outcomes.append(not is_doubted)
    assert 0.8 < sum(outcomes) / len(outcomes) < 1


def test_files_may_be_listed_or_be_a_pattern(job):
    whole = _core.read_nccl_log(str(job.logs))
    assert _core.read_nccl_log(f"{job.logs}/*.log") == whole
    assert _core.read_nccl_log(f"{job.logs}/0.log,{job.logs}/1.log") == whole
    assert _core.read_nccl_log(str(job.logs.parent)) == whole  # it has other files too


def test_without_coll_only_calls_of_one_possible_order_follow(job, plans):
    clean, found = plans(job.log_text()), plans(without("opCount", job.log_text()))
    for plan, expected in zip(found, clean, strict=True):
        assert "COLL" in plan["obstacle"] or order_of(plan) == order_of(expected)
    doubts = {doubt for plan in found if not plan["obstacle"] for doubt in plan["assumptions"]}
    assert any("COLL" in doubt for doubt in doubts)


@pytest.mark.parametrize(
    ("lost", "named"),
    [
        ("Bytes -> Algo", "TUNING"),
        ("rank|Channel|Ring|Trees|channels", "INIT"),
        (r"Trees .*->[567]->", "INIT"),
        (r"Channel \d+/\d+ :|Ring \d+ :", "GRAPH"),
    ],
)
def test_what_is_missing_names_its_subsystem(job, plans, lost, named):
    obstacles = {plan["obstacle"] for plan in plans(without(lost, job.log_text()))}
    assert any(f"{named} in NCCL_DEBUG_SUBSYS" in obstacle for obstacle in obstacles), obstacles


def test_rings_that_are_cut_short_come_from_the_graph_subsystem(job, plans):
    short = re.sub(r"(Channel \d+/\d+ : \d+ \d+) [ \d]+\n", r"\1...\n", job.log_text())
    assert short != job.log_text()
    assert plans(short) == plans(job.log_text())


def test_what_is_assumed_is_said(job, plans):
    assert {doubt for plan in plans(job.log_text()) for doubt in plan["assumptions"]} == set()
    found = plans(without("set by environment|NCCL version", job.log_text()))
    doubts = " ".join(doubt for plan in found for doubt in plan["assumptions"])
    assert "--nccl-version" in doubts and "ENV in NCCL_DEBUG_SUBSYS" in doubts


def test_a_communicator_that_the_log_lacks_follows_no_other(job, plans):
    first_node = plans((job.logs / "0.log").read_text())
    second = 3 * MEMBERS.index((0, [4, 5, 6, 7]))
    assert "no communicator of these ranks" in first_node[second]["obstacle"]
    assert first_node[second - 3]["obstacle"] == ""
