"""Slurm's lists of hosts, like gpu[01-04,07],login."""

import itertools
import re
from collections.abc import Sequence

MOST_NAMES = 4096
MOST_BRACKETS = 8192
LONGEST_NAME = 300  # DNS allows 253 characters, and a user's name may come first
_BRACKETS = re.compile(r"\[([^\[\]]*)\]")


def quoted(text: str) -> str:
    """Quotes the user's input for an error message, and shortens it if it is long."""
    return repr(text[:200]) + "..." * (len(text) > 200)


def check_brackets(count: int) -> None:
    if count > MOST_BRACKETS:
        raise ValueError(f"there are more than {MOST_BRACKETS} ranges in brackets")


def items_of(text: str) -> list[str]:
    """Splits at the commas that are outside brackets."""
    check_brackets(text.count("["))
    if re.search(r"[\[\]]", _BRACKETS.sub("", text)):
        raise ValueError(f"the brackets of {quoted(text)} do not pair up")
    return re.findall(r"(?:[^,\[]+|\[[^\]]*\])+", text)


def expand(text: str) -> list[str]:
    """The names that a list stands for.

    A list that is too large is refused before it is expanded.
    """
    names: list[str] = []
    too_many = f"names more than {MOST_NAMES} hosts"
    for item in items_of(text):
        parts = _BRACKETS.split(item)
        length, count, choices = sum(map(len, parts[::2])), 1, []
        for ranges in parts[1::2]:
            if length > LONGEST_NAME or count > MOST_NAMES:
                break
            if ranges.count(",") >= MOST_NAMES:
                raise ValueError(f"{quoted(text)} {too_many}")
            choices.append(_spans(ranges))
            length += max(max(width, len(str(span[-1]))) for span, width in choices[-1])
            count *= sum(len(span) for span, _ in choices[-1])
        if len(names) + count > MOST_NAMES:
            raise ValueError(f"{quoted(text)} {too_many}")
        if length > LONGEST_NAME:
            raise ValueError(f"{quoted(item)} has a name of more than {LONGEST_NAME} characters")
        made = parts[:1]
        for spans, after in zip(choices, parts[2::2], strict=True):
            ends = [str(number).zfill(width) + after for span, width in spans for number in span]
            made = [start + end for start in made for end in ends]
        names += made
    return names


def compress(names: Sequence[str]) -> str:
    """Writes the names as Slurm would, like gpu[01-04], and keeps their order."""
    items = []
    split = [re.fullmatch(r"(.*?)([0-9]*)", name, re.DOTALL).groups() for name in names]  # type: ignore[union-attr]
    for (stem, has_number), group in itertools.groupby(split, lambda one: (one[0], bool(one[1]))):
        numbers = [number for _, number in group]
        if not has_number or len(numbers) == 1:
            items += [stem + number for number in numbers]
            continue
        runs = [[numbers[0]]]
        for number in numbers[1:]:
            if number == str(int(runs[-1][-1]) + 1).zfill(len(runs[-1][0])):
                runs[-1].append(number)
            else:
                runs.append([number])
        ranges = (run[0] if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
        items.append(f"{stem}[{','.join(ranges)}]")
    return ",".join(items)


def _spans(ranges: str) -> list[tuple[range, int]]:
    """Each with the width to which its numbers are padded."""
    spans = []
    for one in ranges.split(","):
        found = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", one.strip())
        if not found or int(found[2] or found[1]) < int(found[1]):
            raise ValueError(f"{quoted(f'[{ranges}]')} is no range of numbers, like [01-04,07]")
        spans.append((range(int(found[1]), int(found[2] or found[1]) + 1), len(found[1])))
    return spans
