"""The stand-in's errors, and how its findings reach the job."""

import contextlib
import functools

from manyrank.stand_ins.horovod.requests import Finding
from manyrank.torch_compat import failures
from manyrank.torch_compat.state import native


class HorovodInternalError(RuntimeError):
    pass


class Missing(NotImplementedError, AttributeError):
    def __init__(self, what: str) -> None:
        super().__init__(f"manyrank's stand-in for Horovod has no {what}")


def flag(finding: Finding) -> None:
    native().flag(finding.kind, finding.headline, finding.rows, finding.advice)


def report(finding: Finding | None) -> None:
    """For a mistake from which Horovod does not recover."""
    if finding:
        flag(finding)
        raise HorovodInternalError(finding.message)


class Mismatches:
    """Horovod answers calls that differ with an error on each of their ranks, and goes on.

    So a mismatch is a finding unless the program catches that error.
    """

    def __init__(self) -> None:
        self._unseen: list[Finding] = []  # of calls that the program has not waited for
        self._raised: list[Finding] = []

    def add(self, finding: Finding) -> None:
        self._unseen.append(finding)

    def error_for(self, finding: Finding) -> HorovodInternalError:
        self._unseen.remove(finding)
        self._raised.append(finding)
        failures.findings_if_uncaught[finding.message] = functools.partial(self._flag, finding)
        return HorovodInternalError(finding.message)

    def excuse(self, finding: Finding) -> None:
        """For another tensor of a call that has raised its error."""
        self._unseen.remove(finding)

    def settle(self) -> None:
        """Call when Horovod ends."""
        raised, unseen, self._raised, self._unseen = self._raised, self._unseen, [], []
        with contextlib.suppress(RuntimeError):  # the job has ended
            for finding in raised:
                native().notice(f"Horovod raised this error in the program: {finding.message}")
            for finding in unseen:
                flag(finding)

    def _flag(self, finding: Finding) -> None:
        self._raised.clear()
        flag(finding)
