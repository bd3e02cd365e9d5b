"""Findings as Python sees them."""

from typing import Any

# The notice for a torch that some patches do not fit begins so.
MISFIT_NOTICE_START = "some of manyrank's patches do not fit"


def text_of(finding: dict[str, Any]) -> str:
    text = f"{finding['kind']}: {finding['message']}"
    return f"{text}\n\n{finding['traceback'].rstrip()}" if "traceback" in finding else text


class FindingError(Exception):
    """A job has ended with an error. The text begins with its kind.

    `report` is the whole report, as in the JSON file. `kind`, `ranks` and `sites` are those of
    its first finding. If a rank has raised, that exception is the cause.
    """

    def __init__(self, report: dict[str, Any]) -> None:
        super().__init__(report)
        self.report = report
        first = report["findings"][0]
        self.kind: str = first["kind"]
        self.ranks: list[int] = first["ranks"]
        self.sites: list[dict[str, Any]] = first["sites"]

    def __str__(self) -> str:
        errors = [one for one in self.report["findings"] if one["severity"] == "error"]
        return "\n\n".join([*map(text_of, errors), *self.report["notices"]])


class FindingWarning(UserWarning):
    """A finding that does not end the job. The text begins with its kind."""

    def __init__(self, finding: dict[str, Any] | str) -> None:
        # pytest-xdist rebuilds a warning from its text alone.
        super().__init__(finding if isinstance(finding, str) else text_of(finding))
        self.kind = str(self).partition(":")[0]
        self.finding = None if isinstance(finding, str) else finding
