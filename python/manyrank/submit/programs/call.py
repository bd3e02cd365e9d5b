"""One call of a cluster's command."""

import functools
import os
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn

from manyrank.cluster.job_folder import JobFolder
from manyrank.cluster.mistakes import Site
from manyrank.submit.step import Step


@dataclass(frozen=True)
class Call:
    name: str
    words: Sequence[str]
    folder: JobFolder
    site: Site

    @functools.cached_property
    def step(self) -> Step:
        """For a command that starts tasks."""
        return Step(self.folder, self.name, self.site)


def become(
    words: Sequence[str], variables: Mapping[str, str], folder: str | None = None
) -> NoReturn:
    """Replaces this process by the command."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and that is inherited
        signal.signal(number, signal.SIG_DFL)
    if folder:
        os.chdir(folder)
    try:
        os.execvpe(words[0], list(words), variables)
    except OSError as error:
        raise ValueError(f"cannot run {words[0]}: {error.strerror}") from None
