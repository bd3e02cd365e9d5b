"""Times reading a 100 MB log for --like, beside Python's search for one kind of its lines."""

import re
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from manyrank import _core

RANKS, SIZES, BYTES = 8, 1000, 100 * 10**6


def lines() -> Iterator[str]:
    """A job that logs its calls, so that every line has to be parsed."""

    def line(rank: int, text: str) -> str:
        return f"[default{rank}]:node-0:{100 + rank}:{100 + rank} [{rank}] NCCL INFO {text}\n"

    for rank in range(RANKS):
        yield line(rank, f"comm 0x10 rank {rank} nRanks {RANKS} nNodes 1 localRanks {RANKS}")
    while True:
        for count in range(1, SIZES + 1):
            call = f"count {count} datatype 7 op 0 root 0 comm 0x10 [nranks={RANKS}] stream 0x20"
            for rank in range(RANKS):
                yield line(rank, f"AllReduce: opCount 0 sendbuff 0x7f00 recvbuff 0x7f00 {call}")
            choice = "Algo RING proto LL channel{Lo..Hi}={0..0}"
            yield line(0, f"AllReduce: {4 * count} Bytes -> {choice}")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        log, source = Path(folder, "nccl.log"), lines()
        with log.open("w") as file:
            left = BYTES
            while left > 0:
                left -= file.write(next(source))
        start = time.process_time()
        (communicator,) = _core.read_nccl_log(str(log))["communicators"]
        middle = time.process_time()
        pattern = re.compile(r"NCCL INFO \w+: (\d+) Bytes")
        with log.open() as file:
            sizes = {found[1] for line in file if (found := pattern.search(line))}
        ours, peer = middle - start, time.process_time() - middle
    assert communicator["sizes"] == len(sizes) == SIZES
    print(f"manyrank {ours:.2f} s, Python's search {peer:.2f} s, ratio {ours / peer:.1f}")


if __name__ == "__main__":
    main()
