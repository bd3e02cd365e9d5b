"""Reads the options of a cluster's commands.

argparse does not serve: these have options of several values, optional values and long names after
one dash, and an error must say which word of a file was wrong.
"""

import difflib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from manyrank.cluster.slurm_lists import quoted

OPTIONAL = -1


class Word(str):
    """A word of a job file, which knows its line."""

    line = 0


@dataclass(frozen=True)
class Given:
    name: str  # the first of the option's names
    values: tuple[str, ...]
    spelling: str
    line: int

    @property
    def value(self) -> str:
        return self.values[0] if self.values else ""

    def __str__(self) -> str:
        is_joined = self.spelling.startswith("--") and len(self.values) == 1
        return ("=" if is_joined else " ").join([self.spelling, *self.values])

    def count(self, text: str | None = None, least: int = 1) -> int:
        """The value, or the part `text` of it, as a number."""
        text = self.value if text is None else text
        if not re.fullmatch(r"[0-9]{1,6}", text) or int(text) < least:
            hint = ". The shell's variables are not expanded here" * ("$" in text)
            raise OptionError(
                f"{quoted(str(self))} needs a number from {least} on{hint}", self.line
            )
        return int(text)


class OptionError(ValueError):
    def __init__(self, text: str, *lines: int) -> None:
        super().__init__(text)
        self.lines = sorted(set(lines) - {0})


class Grammar:
    """`table` has a word for each option: its names with commas between them, then "=" for each
    value that it needs, or "?" if it may have one that is attached.

    Options are read as by getopt_long. With `any_dashes`, a name is whole after one dash or two.
    """

    def __init__(self, table: str, any_dashes: bool = False) -> None:
        self._any_dashes = any_dashes
        self._options: dict[str, tuple[str, int]] = {}
        for entry in table.split():
            names = entry.rstrip("=?").split(",")
            arity = OPTIONAL if entry.endswith("?") else entry.count("=")
            self._options |= dict.fromkeys(names, (names[0], arity))

    def read(self, words: Sequence[str]) -> tuple[list[Given], list[str]]:
        """Returns the options, and the words from the first that is none. Raises OptionError."""
        rest, found = list(words), []
        while rest and rest[0].startswith("-") and rest[0] != "-":
            word = rest.pop(0)
            line = getattr(word, "line", 0)
            if word == "--":
                break
            if self._any_dashes or word.startswith("--"):
                spelling, equals, attached = word.partition("=")
                found.append(self._take(spelling, [attached] if equals else [], rest, line))
                continue
            for index, letter in enumerate(word[1:], 2):
                takes_rest = self._look_up(f"-{letter}", line)[1] != 0 and word[index:]
                found.append(
                    self._take(f"-{letter}", [word[index:]] * bool(takes_rest), rest, line)
                )
                if takes_rest:
                    break
        return found, rest

    def _take(self, spelling: str, values: list[str], rest: list[str], line: int) -> Given:
        name, arity = self._look_up(spelling, line)
        while len(values) < arity:
            if not rest:
                raise OptionError(f"{spelling} needs a value", line)
            values.append(str(rest.pop(0)))
        return Given(name, tuple(values), spelling, line)

    def _look_up(self, spelling: str, line: int) -> tuple[str, int]:
        name = spelling.lstrip("-")
        may_be_cut = spelling.startswith("--") and not self._any_dashes
        if name in self._options and not (may_be_cut and len(name) == 1):
            return self._options[name]
        longer = {one for key, one in self._options.items() if may_be_cut and key.startswith(name)}
        if len(longer) == 1:
            return longer.pop()
        dashes = spelling[: len(spelling) - len(name)]
        near = difflib.get_close_matches(name[:50], self._options, 1, 0.7) if len(name) > 1 else []
        hint = f"; the nearest is {dashes}{near[0]}" if near else ""
        what = "is ambiguous" if longer else "is unknown"
        raise OptionError(f"the option {quoted(spelling)} {what}{hint}", line)


def last_of_each(options: Iterable[Given]) -> dict[str, Given]:
    return {option.name: option for option in options}


def without_effect(options: Sequence[Given]) -> list[str]:
    """A notice that lists them, if there are any."""
    spellings = list(dict.fromkeys(option.spelling for option in options))
    return [f"these options mean nothing here: {', '.join(spellings)}"] if spellings else []
