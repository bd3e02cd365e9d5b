"""Which communicator and which variables a call takes, on logs that are written here."""

import json

import pytest

from manyrank import _core

FOUR, RING, COUNT = [0, 1, 2, 3], [0, 3, 1, 2], 1 << 22


def sender(rank, pids=100):
    return f"a:{pids + rank}:1 [{rank % 8}] NCCL INFO "


def variable(name, value, pids=100):
    return f"{sender(0, pids)}{name} set by environment to {value}\n"


ENV = variable("NCCL_SOCKET_IFNAME", "eth0")


def communicator(number, members, ring=None, count=COUNT, sender=sender, algorithm="RING"):
    lines, size = [], len(members)
    for rank, member in enumerate(members):
        comm = f"comm 0x{number} rank {rank}"
        init = f"ncclCommInitRank {comm} nranks {size} cudaDev 0 commId 0x{number} - Init"
        own = [f"{init} START", f"{comm} nRanks {size} nNodes 1 localRanks {size}"]
        own += ["1 coll channels", f"{init} COMPLETE"]
        if rank == 0:
            own.insert(2, "Channel 00/01 : " + " ".join(map(str, ring or range(size))))
            own += [
                f"AllReduce: opCount 0 sendbuff 0x1 recvbuff 0x1 count {count} datatype 7 op 0"
                f" root 0 comm 0x{number} [nranks={size}] stream 0x1",
                f"AllReduce: {4 * count} Bytes -> Algo {algorithm} proto SIMPLE"
                " channel{Lo..Hi}={0..0}",
            ]
        lines += [f"{sender(member)}{line}\n" for line in own]
    return "".join(lines)


def plan_now(members=FOUR):
    return _core.plan_group([(0, 7, 0, COUNT, 0)], [0] * len(members), members)[0]


@pytest.fixture
def plan(tmp_path_factory, monkeypatch):
    def plan_under(*files, members=FOUR):
        folder = tmp_path_factory.mktemp("log")
        for index, text in enumerate(files):
            (folder / str(index)).write_text(f"NCCL version 2.28.9+cuda13.0\n{text}")
        monkeypatch.setenv("MANYRANK_LIKE", str(folder))
        return plan_now(members)

    return plan_under


def only(text, ranks):
    senders = tuple(map(sender, ranks))
    return "".join(line for line in text.splitlines(True) if line.startswith(senders))


def test_a_mesh_without_a_world_is_matched_by_size(plan):
    data = "".join(communicator(10 + t, range(t, 32, 4), count=1) for t in range(4))
    tensor = "".join(communicator(20 + d, range(4 * d, 4 * d + 4)) for d in range(8))
    experts = "".join(communicator(30 + t, range(t, 16, 4), RING) for t in range(4))
    for members in (FOUR, [4, 5, 6, 7], [8, 9, 10, 11]):
        found = plan(data + tensor, members=members)
        assert found["rings"] == [FOUR] and "of one size" in str(found["assumptions"])
        assert "orders differ" in plan(data + tensor + experts, members=members)["obstacle"]
    assert "orders differ" in plan(only(data + tensor + experts, range(0, 32, 4)))["obstacle"]
    world = communicator(1, range(32), count=1)
    found = plan(ENV + world + data + tensor + experts)
    assert (found["rings"], found["assumptions"]) == ([FOUR], set())


def test_unknown_ranks_count_only_without_known_ones_and_are_said(plan):
    text = ENV + communicator(1, range(16), count=1) + communicator(2, [0, 4, 8, 12], RING)
    assert "has these ranks" in str(plan(only(text, [0]))["assumptions"])
    found = plan(only(text + communicator(3, FOUR), FOUR))
    assert (found["rings"], found["assumptions"]) == ([FOUR], set())


def test_buffers_are_those_of_the_logged_processes(plan, monkeypatch):
    start = sender(0) + "Bootstrap: Using eth0\n"
    job = start + ENV + communicator(1, FOUR)
    usual = plan(job)["chunk"]
    assert plan(job + variable("NCCL_BUFFSIZE", "65536."))["chunk"] < usual
    for pids in (100, 500):
        earlier = start + variable("NCCL_BUFFSIZE", "65536.", pids)
        earlier += communicator(2, FOUR, count=1, sender=lambda rank, at=pids: sender(rank, at))
        assert plan(earlier + job)["chunk"] == usual
    monkeypatch.setenv("NCCL_BUFFSIZE", "65536")
    assert plan(job)["chunk"] == usual
    for name, value in [("NCCL_P2P_LEVEL", "NVL"), ("NCCL_P2P_DISABLE", 1)]:
        found = plan(variable(name, value) + communicator(1, FOUR))
        assert found["chunk"] < usual and "ENV in" in str(found["assumptions"])


@pytest.mark.parametrize("hosts", ["gpu1 bgpu1", "bgpu1 gpu1", "gpu1 gpu1"])
def test_nodes_with_equal_pids_stay_apart(plan, hosts):
    def on(node):
        def name(rank):
            host = hosts.split()[node] if rank // 2 == node else "elsewhere"
            return host + sender(rank % 2)[1:]

        text = communicator(1, FOUR, RING, 1, name) + communicator(2, [2, 3], sender=name)
        return "".join(line for line in text.splitlines(True) if "elsewhere" not in line)

    for files in [(on(0), on(1))] + [(on(0) + on(1),)] * (hosts != "gpu1 gpu1"):
        assert plan(*files, members=[2, 3])["rings"] == [[0, 1]]
        assert "no communicator of these ranks" in plan(*files, members=[0, 1])["obstacle"]


def test_a_restart_with_other_ranks(plan):
    assert plan(communicator(1, [2, 3, 0, 1], count=1) + communicator(2, FOUR, RING))["rings"] == [
        RING
    ]


def test_dockers_json(plan):
    lines = communicator(1, FOUR, RING).splitlines(True)
    text = "\n".join(json.dumps({"log": line}).replace(">", "\\u003e") for line in lines)
    assert plan(text)["rings"] == [RING]


def test_a_line_of_trees_that_nccl_has_cut(plan):
    text = communicator(1, [0, 1], algorithm="TREE").replace("{0..0}", "{0..63}")
    for rank, node in enumerate(["1/-1/-1->0->-1", "-1/-1/-1->1->0"]):
        line = sender(rank) + "Trees" + "".join(f" [{channel}] {node}" for channel in range(64))
        text = text.replace(f"{sender(rank)}1 coll", f"{line[:1023]}\n{sender(rank)}64 coll")
    assert "NCCL_MAX_NCHANNELS=" in plan(text, members=[0, 1])["obstacle"]


@pytest.mark.parametrize(
    ("variables", "channels"),
    [
        ("MAX_CTAS=16", 1),
        ("MAX_NRINGS=8", 1),
        ("MAX_NCHANNELS=8 MAX_CTAS=0", 8),
        ("MAX_NCHANNELS=8 MAX_CTAS=-1", 8),
        ("MAX_NCHANNELS=0x8 MAX_CTAS=0x2 NTHREADS=0x100", 2),
    ],
)
def test_the_limits_of_channels(monkeypatch, variables, channels):
    for setting in variables.split():
        monkeypatch.setenv(*f"NCCL_{setting}".split("="))
    assert len(plan_now()["parts"]) == channels
