"""Keeps later runs of a script from resuming from the checkpoints of its first run."""

import dataclasses
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from manyrank.launch.script import Program
from manyrank.parity.tape import Log, Tape

CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".distcp", ".tar")


class FileWatch:
    """In a rank: notes what it writes, and whether it loads what the first run has written."""

    def __init__(self, log: Log, ranks_files: frozenset[str]) -> None:
        self._log, self._ranks_files = log, ranks_files
        self._own_folder = os.path.realpath(log.folder.parents[1])
        self._written: set[str] = set()
        self._loaded: set[str] = set()

    def note(self, action: str, path: str) -> None:
        """A listener for torch_compat.files."""
        if path.startswith(self._own_folder):
            return
        if action != "read":
            is_new = self._note_write(path)
            if action == "save" or (action == "make folder" and is_new):
                self._log.add("has_saved")
        elif path.endswith(CHECKPOINT_SUFFIXES):
            self._loaded.add(path)
            if path in self._ranks_files and path not in self._written:
                self._log.add("stale_file", path)

    def _note_write(self, path: str) -> bool:
        """True if it makes a new file or folder within the working directory."""
        if not path or path in self._written:
            return False
        self._written.add(path)
        is_new = not os.path.lexists(path)
        self._log.add("written", (path, is_new))
        if path in self._loaded and not is_new and not self._ranks_files:
            copy = shutil.copy(path, self._log.folder / f"replaced-{len(self._written)}")
            self._log.add("replaced", (path, str(copy)))
        return is_new and (path.startswith(os.getcwd() + os.sep) or _is_named(path, sys.argv))


@dataclasses.dataclass(frozen=True)
class SavedFiles:
    """In the host: what the first run has left behind."""

    written: frozenset[str] = frozenset()
    hidden: frozenset[Path] = (
        frozenset()
    )  # replaced ones, and new ones if it has saved a checkpoint
    replaced: Mapping[Path, str] = dataclasses.field(default_factory=dict)  # and their old copies

    @classmethod
    def of(cls, tapes: Iterable[Tape]) -> "SavedFiles":
        tapes = list(tapes)
        paths = [item for tape in tapes for item in tape.written.items()]
        new = {Path(path) for path, is_new in paths if is_new and os.path.lexists(path)}
        has_saved = any(tape.has_saved for tape in tapes)
        replaced = {Path(path): copy for tape in tapes for path, copy in tape.replaced.items()}
        hidden = (new if has_saved else set()) | (replaced.keys() - new)
        kept = {path: copy for path, copy in replaced.items() if path not in new}
        return cls(frozenset(path for path, _ in paths), frozenset(hidden), kept)

    def mirror(self, scratch: Path, program: Program) -> tuple[Path, Program]:
        """A working directory and arguments under which the files are as before the first run.

        It is a tree of links to the real files, with those of the first run left out.
        """
        here = Path.cwd()
        words = [os.path.abspath(path) for word in program.arguments if (path := _path_in(word))]
        hidden = {one for one in self.hidden if here in one.parents or _is_named(str(one), words)}
        if not hidden:
            return here, program
        root = Path(tempfile.mkdtemp(dir=scratch))
        folders = {here, *here.parents, *(parent for one in hidden for parent in one.parents)}
        folders = {one for one in folders if hidden.isdisjoint((one, *one.parents))}
        for folder in sorted(folders):
            copy = root / folder.relative_to("/")
            copy.mkdir(exist_ok=True)
            for entry in folder.glob("*"):
                if entry not in folders and entry not in hidden:
                    (copy / entry.name).symlink_to(entry)
        for file in hidden & self.replaced.keys():
            shutil.copy(self.replaced[file], root / file.relative_to("/"))

        def moved(word: str) -> str:
            path = _path_in(word)
            holds_hidden = os.path.isabs(path) and any(
                _is_named(str(one), [path]) for one in hidden
            )
            return (
                word.removesuffix(path) + str(root) + os.path.realpath(path)
                if holds_hidden
                else word
            )

        arguments = tuple(map(moved, program.arguments))
        return root / here.relative_to("/"), dataclasses.replace(program, arguments=arguments)


def _path_in(word: str) -> str:
    """What may be a path in an argument such as --out=PATH."""
    path = word.rpartition("=")[2]
    return path if os.sep in path else ""


def _is_named(path: str, words: Iterable[str]) -> bool:
    """Whether one of the words is the path, or a folder above it."""
    named = (os.path.realpath(one) for word in words if (one := _path_in(word)))
    return any(path == one or path.startswith(one + os.sep) for one in named)
