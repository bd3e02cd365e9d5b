"""Reads lists and files of hosts, and places ranks on them. Bad input raises ValueError."""

import codecs
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from manyrank.cluster import slurm_lists
from manyrank.cluster.slurm_lists import quoted

LARGEST_FILE = 1 << 20
# Both limits are far beyond the largest job. The second is higher because the host files of PBS and
# LSF repeat a host's line for each slot.
MOST_NAMES = 8192
MOST_WITH_REPEATS = 65536
_NAME = re.compile(r"(?:[\w.-]+@)?(\w[\w.-]*)", re.ASCII)
_FORMS = "NAME, NAME:4, NAME slots=4 or NAME 4"

# A name, and its slots if it says how many.
Mention = tuple[str, int | None]


@dataclass(frozen=True)
class Host:
    name: str
    devices: int
    ranks: int


def read_list(text: str) -> list[Mention]:
    """Reads a list like server1:4,server2:4 or gpu[01-04]:8."""
    mentions: list[Mention] = []
    for item in filter(None, map(str.strip, slurm_lists.items_of(text))):
        pattern, colon, slots = item.partition(":")
        count = _slots(slots) if colon else None
        for name in slurm_lists.expand(pattern) or [""]:
            if not (found := _NAME.fullmatch(name)):
                raise ValueError(f"{quoted(name)} is no host's name")
            mentions.append((found[1], count))
        _check_count(len(mentions), MOST_NAMES)
    if not mentions:
        raise ValueError(f"{quoted(text)} names no host")
    return mentions


def read_file(path: Path) -> list[Mention]:
    """Reads a host file of Open MPI, Horovod, DeepSpeed or Grid Engine."""
    try:
        with open(path, "rb") as file:
            data = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise ValueError(f"cannot read the host file {path}: {error.strerror}") from None
    if len(data) > LARGEST_FILE:
        raise ValueError(f"{path} is too large for a host file")
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if is_wide else "utf-8-sig", errors="replace")
    mentions: list[Mention] = []
    known: dict[str, list[Mention]] = {}  # so that a repeated line is read once
    names = brackets = 0
    for number, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        if not (words := line and line.partition("#")[0].strip()):
            continue
        try:
            if words not in known:
                slurm_lists.check_brackets(brackets := brackets + words.count("["))
                known[words] = _read_line(words)
                _check_count(names := names + len(known[words]), MOST_NAMES)
            mentions += known[words]
            _check_count(len(mentions), MOST_WITH_REPEATS)
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}: {quoted(line.strip())}") from None
    if not mentions:
        raise ValueError(f"{path} names no host")
    return mentions


def place(mentions: Sequence[Mention], ranks: int | None, per_node: int | None) -> list[Host]:
    """Ranks fill the hosts in order. A host's mentions add up, and a bare one counts as a slot."""
    slots: dict[str, int] = {}
    for name, count in mentions:
        slots[name] = slots.get(name, 0) + (count or 1)
    if len(slots) == len(mentions):
        is_bare = [count is None for _, count in mentions]
        if per_node:
            slots = {name: count or per_node for name, count in mentions}
        elif ranks and ranks > 0 and all(is_bare):
            each, rest = divmod(ranks, len(slots))
            slots = {name: each + (index < rest) for index, name in enumerate(slots)}
    if per_node and per_node > min(slots.values()):
        name = min(slots, key=slots.__getitem__)
        raise ValueError(
            f"{name} has {slots[name]} slot(s), too few for {per_node} ranks on a node"
        )
    room = sum(per_node or count for count in slots.values())
    left = room if ranks is None else ranks
    if not 0 < left <= room:
        raise ValueError(f"the hosts have room for 1 to {room} ranks, not for {ranks}")
    hosts = []
    for name, count in slots.items():
        if taken := min(per_node or count, left):
            hosts.append(Host(name, count, taken))
            left -= taken
    return hosts


def _check_count(count: int, limit: int) -> None:
    if count > limit:
        raise ValueError(f"hosts are named more than {limit} times")


def _read_line(line: str) -> list[Mention]:
    line = " ".join(line.split())
    for sign in ",:=":
        line = line.replace(f" {sign}", sign).replace(f"{sign} ", sign)
    words = line.split()
    mentions, rest = read_list(words[0]), words[1:]
    if not rest:
        return mentions
    if any(count for _, count in mentions):
        raise ValueError(f"write a host as {_FORMS}")
    if "=" not in rest[0]:
        # Grid Engine adds a queue and a binding.
        if not rest[0].isdecimal() or len(rest) > 3 or any("=" in word for word in rest):
            raise ValueError(f"write a host as {_FORMS}")
        return [(name, _slots(rest[0])) for name, _ in mentions]
    given: dict[str, int] = {}
    for word in rest:
        key, _, value = word.lower().partition("=")
        key = {"count": "slots", "cpu": "slots", "max-slots": "max_slots"}.get(key, key)
        if key not in ("slots", "max_slots") or key in given:
            raise ValueError(f"{quoted(word)} is unknown or repeated; write a host as {_FORMS}")
        given[key] = _slots(value)
    return [(name, given.get("slots") or given["max_slots"]) for name, _ in mentions]


def _slots(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text.strip()) or int(text) == 0:
        raise ValueError(f"slots are a number from 1 on, not {quoted(text)}")
    return int(text)
