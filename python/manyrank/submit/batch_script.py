"""A batch script as a scheduler sees it: the directives at its top, and how to run it."""

import os
import re
import shlex
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from manyrank.submit.grammar import Given, Grammar, OptionError, Word
from manyrank.submit.submission import Task
from manyrank.submit.surroundings import working_folder

# Sites name a job's scratch folder so. Were one empty, a script's paths would begin at the root.
LOCAL_FOLDERS = "TMPDIR SLURM_TMPDIR LOCAL_SCRATCH JOBSCRATCH SGE_LOCALDIR T4TMPDIR".split()


class BatchScript:
    def __init__(self, path: Path, text: str, arguments: Sequence[str]) -> None:
        """`text` has plain line ends, whatever the file has."""
        self.path, self.text, self._arguments = path, text, arguments
        self.notices: list[str] = []
        self._lines = text.split("\n")
        is_command = [line.strip()[:1] not in ("", "#") for line in self._lines]
        self._first_command = [*is_command, True].index(True)

    def has(self, pattern: str) -> bool:
        """Whether a line before the first command begins so."""
        return any(re.match(pattern, line) for line in self._lines[: self._first_command])

    def options(self, prefix: str, grammar: Grammar) -> list[Given]:
        """Raises OptionError."""
        options, rest = grammar.read(list(self._words(prefix)))
        if rest:
            what = "is no option"
            if rest[0] in ("hetjob", "packjob"):
                what = "begins a job of several parts, which manyrank cannot run"
            raise OptionError(f"{rest[0]!r} {what}", getattr(rest[0], "line", 0))
        unread = [
            str(number)
            for number, line in enumerate(self._lines, 1)
            if re.match(rf"\s*{re.escape(prefix)}\s*-", line)
            and (number > self._first_command or not line.startswith(prefix))
        ]
        if unread:
            self.notices.append(
                f"{self.path.name}, line {', '.join(unread)}: a directive that is indented, or"
                " follows the first command, was taken for a comment"
            )
        return options

    def task(
        self, scratch: Path, variables: dict[str, str | None], shell: str = "", folder: str = ""
    ) -> Task:
        """`shell` replaces the script's first line, and `folder` the present directory."""
        (local := scratch / "tmp").mkdir()
        variables |= {name: str(local) for name in LOCAL_FOLDERS if name in self.text}
        if re.search(r"^[^#\n]*(dirname|realpath|readlink).*(\$\{?0|BASH_SOURCE)", self.text, re.M):
            self.notices.append(
                "the script looks for its own path, but on a cluster the scheduler runs a copy"
            )
        words = [*self._interpreter(shell), self._file_in(scratch), *self._arguments]
        variables["MANYRANK_JOB_FILE"] = str(self.path.absolute())
        return Task(0, words, variables, working_folder(folder, self.notices.append))

    def _words(self, prefix: str) -> Iterator[Word]:
        for number, line in enumerate(self._lines[: self._first_command], 1):
            if not line.startswith(prefix):
                continue
            try:
                words = shlex.split(line.removeprefix(prefix), comments=True)
            except ValueError as error:
                raise OptionError(str(error).lower(), number) from None
            for word in map(Word, words):
                word.line = number
                yield word

    def _interpreter(self, shell: str) -> list[str]:
        first = self._lines[0]
        words = shell.split() or (first[2:].split() if first.startswith("#!") else [])
        if words[:1] and os.path.basename(words[0]) == "env":
            words = [word for word in words[1:] if word != "-S"]
        program, *options = words or ["bash"]
        if (name := os.path.basename(program)) == "sh":
            name = program = "bash"
            self.notices.append("sh was taken to be bash, as it is on Red Hat and its kin")
        if not (found := shutil.which(program) or shutil.which(name)):
            raise OptionError(f"the script needs {program}, which is not installed", 1)
        if name.endswith("sh"):  # a login shell's files may take the user's environment off PATH
            options = [re.sub(r"^(-\w*)l", r"\1", one) for one in options if one != "--login"]
        return [found, *(option for option in options if option != "-")]

    def _file_in(self, scratch: Path) -> str:
        """The script itself, if a shell can read it as it is."""
        if self.path.is_file() and self.path.read_bytes() == os.fsencode(self.text):
            return str(self.path.absolute())
        if self.path.is_file():
            self.notices.append(
                f"{self.path.name} has Windows line ends or a byte order mark. They did no harm"
                " here, but a scheduler refuses them"
            )
        copy = scratch / "script" / self.path.name
        copy.parent.mkdir()
        copy.write_bytes(os.fsencode(self.text))
        return str(copy)
