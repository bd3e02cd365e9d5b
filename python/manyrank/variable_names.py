"""The names of the variables that several of manyrank's modules set, or test for.

sim/include/manyrank/sim/variables.h documents the settings, and C++ parses them. This module
imports nothing, because gpu/ uses it from a bare checkout, which has no `_core`.
"""

DEVICES_VARIABLE = "MANYRANK_DEVICES"
JOB_VARIABLE = "MANYRANK_JOB"
REPORT_VARIABLE = "MANYRANK_REPORT"
SEED_VARIABLE = "MANYRANK_SEED"
ORDER_VARIABLE = "MANYRANK_ORDER"
RING_VARIABLE = "MANYRANK_RING"
ARCH_VARIABLE = "MANYRANK_ARCH"
LIKE_VARIABLE = "MANYRANK_LIKE"
DRY_RUN_VARIABLE = "MANYRANK_DRY_RUN"

# These are no settings: a rank leaves them for the processes that it starts.
FORKED_RANK_VARIABLE = "MANYRANK_FORKED_RANK"
WORLD_MEMBER_VARIABLE = "MANYRANK_WORLD_MEMBER"
# Nor are these, which the host of a dry run sets.
STEPS_VARIABLE = "MANYRANK_LAST_STEP"
RUNNING_RANKS_VARIABLE = "MANYRANK_RUNNING_RANKS"
