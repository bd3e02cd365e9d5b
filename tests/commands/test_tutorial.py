"""docs/tutorial.md is true: its commands print what it quotes, and its code is in its scripts.

In a quotation, `...` stands for the rest of a line, or on a line of its own, for any lines.
"""

import itertools
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

from manyrank.build import extension

ROOT = Path(__file__).parents[2]
SCRIPTS = ROOT / "examples/tutorial"
PAGE = (ROOT / "docs/tutorial.md").read_text()
LOSS = re.compile(r"(?<=loss )\d\.\d+")
# These depend on how a release of torch implements DDP, FSDP and pipelines.
CALL_COUNT = re.compile(r"[1-9]\d*(?= NCCL calls)")


@dataclass
class Command:
    line: str
    output: str
    status: int = 0


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)


def commands():
    found = []
    for block in blocks("console"):
        for line, output in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", block, re.MULTILINE):
            if line == "echo $?":
                found[-1].status = int(output)
            else:
                found.append(Command(line, output))
    return found


def pattern_of(quotation, indent=""):
    pattern = ""
    for line in quotation.splitlines():
        if line.strip() == "...":
            pattern += r"(?:.*\n)*?"
        else:
            pattern += indent + re.escape(line).replace(re.escape("..."), ".*") + "\n"
    return pattern


def without_numbers_that_vary(output):
    return CALL_COUNT.sub("N", LOSS.sub("X", output))


def losses_in(output):
    return [float(loss) for loss in LOSS.findall(output)]


def case(command):
    is_quick = command.line == "manyrank run -n 4 bug_in_logging.py"
    return pytest.param(command, id=command.line, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize("command", [case(command) for command in commands()])
def test_a_command_prints_what_the_page_shows(shell, command):
    extension.ensure_built()  # or the first command would print that it compiles
    shutil.copytree(SCRIPTS, shell.folder, dirs_exist_ok=True)
    outcome = shell.call("sh", "-c", f"{command.line} 2>&1")
    assert outcome.status == command.status, outcome.out
    quoted, printed = map(without_numbers_that_vary, (command.output, outcome.out))
    assert re.fullmatch(pattern_of(quoted), printed), outcome.out
    if losses := losses_in(command.output):
        assert losses_in(outcome.out) == pytest.approx(losses, abs=1.5e-4)
    for page in re.findall(r"--html (\S+)", command.line):
        assert (shell.folder / page).read_text().startswith("<!doctype html>")


def test_quoted_code_is_in_the_scripts():
    """Each block must be in the script that the page has linked to last, or in common.py."""
    pieces = re.split(r"^```python\n(.*?)^```", PAGE, flags=re.MULTILINE | re.DOTALL)
    assert len(pieces) > 1
    for before, code in zip(itertools.accumulate(pieces[::2]), pieces[1::2], strict=False):
        name = re.findall(r"\(\.\./examples/tutorial/(\w+\.py)\)", before)[-1]
        sources = (SCRIPTS / name).read_text() + (SCRIPTS / "common.py").read_text()
        assert re.search("^" + pattern_of(code, indent=" *"), sources, re.MULTILINE), (name, code)


def test_every_script_is_run():
    run = {command.line.split()[-1] for command in commands()}
    assert run == {path.name for path in SCRIPTS.glob("*.py")} - {"common.py"}
