"""ssh and its kin reach the job's nodes, and no other host."""

import os
import re
import sys
from collections.abc import Sequence

from manyrank.cluster import hosts
from manyrank.submit import nodes
from manyrank.submit.grammar import Grammar, last_of_each
from manyrank.submit.programs.call import Call, become
from manyrank.submit.submission import Task

SSH = Grammar(" ".join([*"46AaCfGgKkMNnqsTtVvXxYy", *map("{}=".format, "BbcDEeFIiJLlmOoPpQRSWw")]))
SCP = Grammar(" ".join([*"346ABCOpqRrsTv", *map("{}=".format, "cDFiJloPSX")]))
QRSH = Grammar("inherit V nostdin noshell cwd verbose v=", any_dashes=True)
PDSH = Grammar("S N b k w= f= R= l= t= u=")
UNREACHABLE = 255
# Such a command is a step of the job. Any other may be a mere question, whose answer is its status.
STARTS_WORK = re.compile(r"python|torchrun|deepspeed|accelerate|\.sh\b")


def ssh(call: Call) -> int:
    return _on_one_host(call, SSH, nodes.as_after_login(call.folder))


def qrsh(call: Call) -> int:
    return _on_one_host(call, QRSH, {} if "-V" in call.words else nodes.as_after_login(call.folder))


def pdsh(call: Call) -> int:
    given, command = PDSH.read(call.words)
    lists = [option.value for option in given if option.name == "w"]
    names = [name for name, _ in hosts.read_list(",".join(lists))]
    tasks = [
        Task(
            node,
            _shell([word.replace("%n", str(index)).replace("%h", name) for word in command]),
            nodes.as_after_login(call.folder),
            label="" if "N" in last_of_each(given) else f"{name}: ",
        )
        for index, (name, node) in enumerate(zip(names, call.step.nodes_named(names), strict=True))
    ]
    return call.step.run(tasks)


def scp(call: Call) -> int:
    """The nodes share all files, so a copy to the same path has nothing to do."""
    paths = []
    for word in SCP.read(call.words)[1]:
        remote = re.fullmatch(r"(?:[^/:@]*@)?([^/:]+):(.*)", word, re.DOTALL)
        if remote and call.step.node_named(remote[1]) is None:
            return _refuse(call, remote[1])
        paths.append(os.path.abspath(os.path.expanduser(remote[2] or "~") if remote else word))
    if len(paths) < 2:
        raise ValueError("it needs a source and a target")
    sources = [path for path in paths[:-1] if paths[-1] not in (path, os.path.dirname(path))]
    become(["cp", "-r", *sources, paths[-1]] if sources else ["true"], os.environ)


def _on_one_host(call: Call, grammar: Grammar, variables: dict[str, str | None]) -> int:
    before, (target, *rest) = grammar.read([*call.words, ""])
    after, command = grammar.read(rest[:-1])
    name, step = target.rpartition("@")[2], call.step
    if (node := step.node_named(name)) is None:
        return _refuse(call, name)
    reads_input = not last_of_each([*before, *after]).keys() & {"n", "f", "nostdin"}
    task = Task(node, _shell(command), variables, input="-" if reads_input else os.devnull)
    if not command or STARTS_WORK.search(" ".join(command)):
        return step.run([task])
    if not reads_input:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    become(task.words, nodes.environment_on(node, variables, call.folder, step.allocation))


def _refuse(call: Call, host: str) -> int:
    text = f"{call.name} did not contact {host!r}, which is no node of this job"
    print(f"manyrank: {text}", file=sys.stderr)
    call.folder.notice(text)
    return UNREACHABLE


def _shell(command: Sequence[str]) -> list[str]:
    """The remote shell gets the words joined, as from the real commands."""
    return ["bash", "-c", " ".join(command)] if command else ["bash"]
