"""ssh, qrsh and pdsh reach the job's nodes, and no other host."""

import sys
from collections.abc import Sequence

from manyrank.cluster import hosts
from manyrank.submit.grammar import Grammar, last_of_each
from manyrank.submit.programs.call import Call
from manyrank.submit.submission import Task

SSH = Grammar(
    " ".join([*"46AaCfGgKkMNnqsTtVvXxYy", *(f"{one}=" for one in "BbcDEeFIiJLlmOoPpQRSWw")])
)
QRSH = Grammar("inherit V nostdin noshell cwd verbose v=", any_dashes=True)
PDSH = Grammar("S N b k w= f= R= l= t= u=")
UNREACHABLE = 255


def ssh(call: Call) -> int:
    return _on_one_host(call, SSH)


def qrsh(call: Call) -> int:
    return _on_one_host(call, QRSH)


def pdsh(call: Call) -> int:
    given, command = PDSH.read(call.words)
    lists = [option.value for option in given if option.name == "w"]
    names = [name for name, _ in hosts.read_list(",".join(lists))]
    tasks = [
        Task(
            node,
            _shell([word.replace("%n", str(index)).replace("%h", name) for word in command]),
            label="" if "N" in last_of_each(given) else f"{name}: ",
        )
        for index, (name, node) in enumerate(zip(names, call.step.nodes_named(names), strict=True))
    ]
    return call.step.run(tasks)


def _on_one_host(call: Call, grammar: Grammar) -> int:
    before, (target, *rest) = grammar.read([*call.words, ""])
    after, command = grammar.read(rest[:-1])
    name = target.rpartition("@")[2]
    if (node := call.step.node_named(name)) is None:
        text = f"{call.name} did not contact {name!r}, which is no node of this job"
        print(f"manyrank: {text}", file=sys.stderr)
        call.folder.notice(text)
        return UNREACHABLE
    reads_input = not last_of_each([*before, *after]).keys() & {"n", "f", "nostdin"}
    return call.step.run([Task(node, _shell(command), reads_input=reads_input)], is_probe=True)


def _shell(command: Sequence[str]) -> list[str]:
    """The remote shell gets the words joined, as from the real commands."""
    return ["bash", "-c", " ".join(command)] if command else ["bash"]
