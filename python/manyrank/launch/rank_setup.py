"""What the host process prepares for a rank before it forks."""

from dataclasses import dataclass, field

from manyrank.job_address import JobAddress


@dataclass(frozen=True)
class RankSetup:
    rank: int
    address: JobAddress  # as seen from the rank's node
    variables: dict[str, str]  # to add to its environment
    sinks: dict[int, int] = field(default_factory=dict)  # pipes, by the descriptor they replace
