"""Where torchrun's options send each rank's output: to the terminal, to a file, or nowhere."""

import os
import re
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from string import Template

from manyrank.launch.relay import Writer, labelled, writer_to

FILES = {1: "stdout.log", 2: "stderr.log"}
ALL_RANKS = -1

# By local rank, or for ALL_RANKS: the sum of the descriptors, so 3 is both.
Streams = Mapping[int, int]


def read_streams(option: str, text: str) -> Streams:
    if re.fullmatch(r"[0-3]", text):
        return {ALL_RANKS: int(text)}
    if not re.fullmatch(r"\d{1,4}:[0-3](,\d{1,4}:[0-3])*", text, re.ASCII):
        raise ValueError(
            f"{option} takes 1 for standard output, 2 for standard error, 3 for both, or those for"
            f" each local rank, like 0:3,1:2. It does not take {text!r}"
        )
    return {int(rank): int(streams) for rank, streams in re.findall(r"(\d+):(\d)", text)}


@dataclass(frozen=True)
class LogOptions:
    folder: str = ""
    redirects: Streams = field(default_factory=dict)
    tee: Streams = field(default_factory=dict)
    shown_ranks: frozenset[int] = frozenset()  # local ranks; all, if there are none
    prefix: str = "[${role_name}${local_rank}]:"


class RankLogs:
    """The files of one launch, laid out as those of a torchrun on each node."""

    def __init__(self, options: LogOptions, on_error: Callable[[OSError], object]) -> None:
        self._options, self._on_error = options, on_error
        self._by_node: dict[str, str] = {}
        self._files: list[int] = []
        self.root = options.folder
        if not self.root and any(options.redirects.values()):
            self.root = tempfile.mkdtemp(prefix="torchelastic_")

    def error_file(self, variables: Mapping[str, str]) -> str:
        """`variables` are those that torchrun gives the rank. Raises OSError."""
        if self.root in ("", os.devnull):
            return os.devnull
        if (node := variables["GROUP_RANK"]) not in self._by_node:
            os.makedirs(self.root, exist_ok=True)
            run = variables["TORCHELASTIC_RUN_ID"].replace("/", "_")
            self._by_node[node] = tempfile.mkdtemp(prefix=f"{run}_", dir=self.root)
        folder = Path(self._by_node[node], "attempt_0", variables["LOCAL_RANK"]).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        return str(folder / "error.json")

    def writer(
        self, variables: Mapping[str, str], host: str, fd: int, terminal: Writer | None
    ) -> Writer | None:
        """`terminal` is None for a rank that would write there itself. Raises OSError."""
        options, local = self._options, int(variables["LOCAL_RANK"])
        is_teed, is_redirected = (
            streams.get(local, streams.get(ALL_RANKS, 0)) & fd
            for streams in (options.tee, options.redirects)
        )
        is_shown = local in (options.shown_ranks or {local})
        if is_shown and not (is_teed or is_redirected):
            return terminal
        writers = []
        if is_shown and is_teed:
            prefix = Template(options.prefix).safe_substitute(
                role_name=variables["ROLE_NAME"],
                local_rank=local,
                rank=variables["RANK"],
                hostname=host,
            )
            writers.append(labelled(terminal or writer_to(fd, self._on_error), prefix))
        if (is_teed or is_redirected) and (beside := self.error_file(variables)) != os.devnull:
            path = Path(beside).with_name(FILES[fd])
            self._files.append(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666))
            writers.append(writer_to(self._files[-1], self._on_error))

        def write_to_all(data: bytes) -> None:
            for write in writers:
                write(data)

        return write_to_all

    def close(self) -> None:
        while self._files:
            os.close(self._files.pop())
