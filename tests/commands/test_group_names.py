"""`group-mismatch` follows from how PyTorch names a group: by counting the calls of new_group."""

import pytest

SUM = """
    x = ones(1) * rank
    dist.all_reduce(x, group=group)
    assert x.item() == sum(dist.get_process_group_ranks(group))
    dist.barrier()
"""


def run(shell, ranks, eager, *lines):
    body = "".join(f"\n    {line}" for line in (f"rank = join(eager={eager})", *lines))
    return shell.run(ranks, body + SUM)


@pytest.mark.parametrize(
    ("eager", "lines"),
    [
        (
            False,
            ["half, _ = dist.new_subgroups(2)", "group, _ = dist.new_subgroups(1, group=half)"],
        ),
        (False, ["group = dist.new_group([rank])"]),
        # Ranks 2 and 3 only keep the count, with a group that they are not in.
        (False, ["dist.new_group([0, 1] if rank < 2 else [0])", "group = dist.new_group()"]),
        (True, ["group = dist.new_group([rank % 2, rank % 2 + 2])"]),
        # Only one of the two is ever used.
        (
            False,
            [
                "group = dist.new_group([rank % 2, rank % 2 + 2])",
                "alone = dist.new_group([rank])",
                "group = group if rank % 2 else alone",
            ],
        ),
    ],
)
def test_groups_that_cannot_be_mixed_up_may_differ(shell, eager, lines):
    assert run(shell, 4, eager, *lines).clean().report["notices"] == []


@pytest.mark.parametrize(
    ("eager", "members", "says"),
    [
        (False, "[rank % 2, rank % 2 + 2]", "first uses the group of ranks 1, 3"),
        (True, "[rank % 2, rank % 2 + 2], backend='gloo'", "read each other's keys"),
        (True, "[rank, (rank + 1) % 4]", "Make every rank create every group"),
    ],
)
def test_groups_that_pair_the_wrong_ranks_or_hang_are_named(shell, eager, members, says):
    outcome = run(shell, 4, eager, f"dist.barrier(group := dist.new_group({members}))  # own")
    finding = outcome.finding("group-mismatch", [0, 1, 2, 3])
    assert shell.sites(finding) == [(rank, shell.line("own")) for rank in range(4)]
    assert says in finding["message"]


def test_torchs_own_division_of_a_group_passes_with_a_notice(shell):
    lines = "half, _ = dist.new_subgroups(4)", "group, _ = dist.new_subgroups(2, group=half)"
    (notice,) = run(shell, 8, False, *lines).clean().report["notices"]
    assert notice.startswith("new_subgroups(group=...) gave groups of several ranks one name")
