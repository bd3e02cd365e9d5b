"""Slurm's lists of hosts, like gpu[01-04,07],login. Run as a module, it stands in for scontrol."""

import itertools
import os
import re
import sys
from collections.abc import Sequence

MOST_NAMES = 4096


def items_of(text: str) -> list[str]:
    """Splits at the commas that are outside brackets."""
    if not re.fullmatch(r"(?:[^\[\]]|\[[^\[\]]*\])*", text):
        raise ValueError(f"the brackets of {text!r} do not pair up")
    return re.findall(r"(?:[^,\[]|\[[^\]]*\])+", text)


def expand(text: str) -> list[str]:
    names: list[str] = []
    for item in items_of(text):
        parts = re.split(r"\[([^\]]*)\]", item)
        choices = [_numbers(part) if index % 2 else [part] for index, part in enumerate(parts)]
        names += map("".join, itertools.islice(itertools.product(*choices), MOST_NAMES + 1))
        if len(names) > MOST_NAMES:
            raise ValueError(f"{text!r} names more than {MOST_NAMES} hosts")
    return names


def compress(names: Sequence[str]) -> str:
    """As Slurm writes it, with the names in their order."""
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


def _numbers(ranges: str) -> list[str]:
    numbers: list[str] = []
    for one in ranges.split(","):
        found = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", one.strip())
        if not found or int(found[2] or found[1]) < int(found[1]):
            raise ValueError(f"[{ranges}] is no range of numbers, like [01-04,07]")
        span = range(int(found[1]), int(found[2] or found[1]) + 1)[: MOST_NAMES + 1]
        numbers += [str(number).zfill(len(found[1])) for number in span]
    return numbers


def _scontrol(words: Sequence[str]) -> None:
    if len(words) not in (2, 3) or words[0] != "show" or not words[1].startswith("hostname"):
        sys.exit("manyrank: there is no Slurm here; scontrol can only `show hostnames`")
    try:
        print(*expand(words[2] if words[2:] else os.environ["SLURM_JOB_NODELIST"]), sep="\n")
    except ValueError as error:
        sys.exit(f"scontrol: {error}")


if __name__ == "__main__":
    _scontrol(sys.argv[1:])
