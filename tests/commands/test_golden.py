"""Every word of the corpus's findings, and one trace, as they were last accepted.

Run these around a change that should alter no behaviour. They quote torch's op names, so they hold
for the torch of environment.yml. With UPDATE_GOLDEN=1 they rewrite their files; then read the diff.
"""

import json
import os
import re
from pathlib import Path

import pytest

from corpus.play import CASES
from corpus.score import ROOT

pytestmark = pytest.mark.slow

GOLDEN = Path(__file__).with_name("golden")
FRACTION = re.compile(r"\d+(\.\d+)?e[-+]\d+|\d+\.\d+|\d+(?=%)")


def compare(name, lines):
    if os.environ.get("UPDATE_GOLDEN"):
        (GOLDEN / name).write_text("".join(f"{line}\n" for line in lines))
    assert lines == (GOLDEN / name).read_text().splitlines()


def lines_of(case, findings):
    yield f"== {case.name}"
    for finding in findings:
        sites = " ".join(f"{site['rank']}:{site['line']}" for site in finding["sites"])
        yield f"{finding['severity']} {finding['kind']} ranks={finding['ranks']} sites={sites}"
        # Parity's measurements depend on the CPU and on a random seed.
        message = FRACTION.sub("#", finding["message"]) if case.needs_parity else finding["message"]
        yield from message.splitlines()


def test_the_findings_of_the_corpus(monkeypatch, corpus_findings):
    monkeypatch.chdir(ROOT)
    blocks = [lines_of(case, corpus_findings(case, fixed=False)) for case in CASES.values()]
    compare("corpus.txt", [line for block in blocks for line in block])


def test_a_trace(shell):
    body = """
        rank = join()
        side, x = torch.cuda.Stream(), ones(256)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            y = x * 2
        dist.all_reduce(x.clone(), async_op=True).wait()
        torch.cuda.current_stream().wait_stream(side)
        dist.send(y, 1) if rank == 0 else dist.recv(y, 0)
        y.requires_grad_().square().sum().backward()
        """
    shell.run(2, body, "--trace", "trace.json").clean()
    text = (shell.folder / "trace.json").read_text().replace(f"{shell.folder}/", "")
    trace = json.loads(text)
    # Times are measured. They also decide which rank waits, and the order of a memory curve.
    events = [
        json.dumps({key: value for key, value in event.items() if key not in ("ts", "dur")})
        for event in trace["traceEvents"]
        if event["ph"] != "C" and event.get("cat") != "wait"
    ]
    compare("trace.txt", [*events, json.dumps(trace["otherData"])])
