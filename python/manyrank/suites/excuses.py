"""Tests that provoke a finding on purpose."""

import re
from dataclasses import dataclass

from manyrank import _core

ALL_KINDS = "*"


@dataclass(frozen=True)
class Excuse:
    """`ID` or `KIND@ID`. An id covers the tests below it, and `*` stands for any text."""

    kind: str
    pattern: re.Pattern[str]

    @classmethod
    def parse(cls, text: str) -> "Excuse":
        """Raises ValueError for an unknown kind."""
        kind, test = ALL_KINDS, text.strip()
        if parts := re.fullmatch(r"([a-z0-9-]+)@(.*)", test):
            kind, test = parts.groups()
            if kind not in _core.KINDS:
                raise ValueError(
                    f"there is no kind {kind!r}. The kinds are {', '.join(_core.KINDS)}"
                )
        if not test:
            raise ValueError(f"{text!r} names no test")
        words = map(re.escape, test.removeprefix("./").rstrip("/").split("*"))
        return cls(kind, re.compile(".*".join(words) + r"($|::|\[|/|@)"))


def kinds_for(test: str, excuses: list[Excuse]) -> list[str]:
    return [excuse.kind for excuse in excuses if excuse.pattern.match(test)]
