"""The trace, and the page in a real browser."""

import itertools
import json
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest

# Two stages and three micro-batches. Each pass burns 50 ms of CPU time, and also sleeps.
PIPELINE = """
    rank = join()
    for _ in range(3):
        x = torch.empty(1000, device="cuda")
        if rank == 1:
            dist.recv(x, 0)
        x.zero_()  # pass
        time.sleep(0.1)
        end = time.thread_time() + 0.05
        while time.thread_time() < end:
            pass
        x.add_(1)
        if rank == 0:
            dist.send(x, 1)
    """

# Runs after the page's own script, and writes what it sees into the title.
PROBE = """<script>
    const canvas = document.getElementById("timeline"), box = canvas.getBoundingClientRect();
    const row = view.rows.find((one) => one.rank === "rank 1"), y = row.top + 5;
    const pen = canvas.getContext("2d");
    const isBusy = (share) =>
      pen.getImageData(190 + share * (box.width - 190), y, 1, 1).data[3] === 255;
    const point = (type, share) => canvas.dispatchEvent(new PointerEvent(
      type, { clientX: box.left + 190 + share * (box.width - 190), clientY: box.top + y }));
    const seen = { whole: [isBusy(0.15), isBusy(0.6)] };
    point("pointermove", 0.6);
    seen.tip = document.getElementById("tip").textContent;
    point("pointerdown", 0.5), point("pointerup", 0.7);
    seen.zoomed = isBusy(0.15);
    document.title = JSON.stringify(seen);
    </script>"""

OVER = "\N{MULTIPLICATION SIGN}"

# One weight, whose gradient is the mean of four numbers.
TRAINING = """
    rank, size = join(), dist.get_world_size()
    model = torch.nn.Linear(1, 1, bias=False, device="cuda")
    torch.nn.init.ones_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    model(torch.arange(4.0).view(size, -1, 1)[rank].cuda()).mean().backward()
    dist.all_reduce(model.weight.grad, dist.ReduceOp.AVG)
    optimizer.step()
    """

# Takes the actions one by one, and notes the grid's rows before the first and after each.
GRID_PROBE = """<script>
    const press = (text) => [...document.querySelectorAll("button")].find(
      (one) => one.textContent.includes(text)).click();
    const rows = () => [...document.querySelectorAll("#grid tr")].map(
      (row) => [...row.cells].map((cell) => cell.textContent));
    const seen = [rows()];
    for (const action of [ACTIONS]) action(), seen.push(rows());
    document.title = JSON.stringify(seen);
    </script>"""


class Page(HTMLParser):
    """The document once its scripts have run: its tags, its title, and its visible text."""

    def __init__(self, path):
        super().__init__()
        assert shutil.which("chromium"), "install Debian's chromium"
        words = [
            *"chromium --headless --no-sandbox --disable-gpu --window-size=1200,900".split(),
            "--disable-background-networking",
            "--host-resolver-rules=MAP * ~NOTFOUND",
            f"--user-data-dir={path.parent / 'browser'}",
            "--dump-dom",
            path.as_uri(),
        ]
        self.tags, self.text, self.title = [], "", ""
        self.feed(subprocess.run(words, capture_output=True, text=True, timeout=120).stdout)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        if self.tags[-1:] == ["title"]:
            self.title += data.strip()
        elif self.tags[-1:] not in (["script"], ["style"]):
            self.text += data


def test_a_pipelines_bubble_is_in_the_trace_and_on_the_page(shell):
    shell.run(2, PIPELINE, "--trace", "t.json", "--html", "r.html").clean()
    trace = json.loads((shell.folder / "t.json").read_text())
    events = trace["traceEvents"]
    ranks = {one["pid"]: one["args"]["name"] for one in events if one["name"] == "process_name"}
    slices = sorted(
        (one for one in events if one["ph"] == "X"), key=lambda one: (one["tid"], one["ts"])
    )
    for one, following in itertools.pairwise(slices):
        assert one["tid"] != following["tid"] or one["ts"] + one["dur"] <= following["ts"] + 1e-6
    site = f"script.py:{shell.line('pass')}"
    first, second = (
        [one for one in slices if ranks[one["pid"]] == name and one["args"]["site"] == site]
        for name in ("rank 0", "rank 1")
    )
    assert len(first) == len(second) == 3
    assert all(50_000 <= one["dur"] < 150_000 for one in first + second)  # without the sleep
    for sent, received in zip(first, second, strict=True):
        assert received["ts"] >= sent["ts"] + sent["dur"]
    assert trace["otherData"]["traffic"] == [{"from": 0, "to": 1, "bytes": 3 * 4000}]
    assert min(one["args"]["bytes"] for one in events if one["ph"] == "C") == 4096

    file = shell.folder / "r.html"
    file.write_text(file.read_text().replace("</body>", PROBE))
    page = Page(file)
    seen = json.loads(page.title)
    assert (seen["whole"], seen["zoomed"]) == ([False, True], True)
    assert site in seen["tip"]
    for text in ("No findings", "no prediction", "rank 1, cuda:1", "The darkest is 11.7 KiB"):
        assert text in page.text


def test_the_users_text_stays_text(shell):
    attack = """</script><img src=x onerror="document.title='hit'"><!-- {{data}} &amp;"""
    body = f"join()\ndist.barrier()\nraise ValueError({attack!r})  # </script><b>bold</b>"
    script = shell.write(body, """<img src=x>'".py""")
    shell.call("manyrank", "run", "-n", 2, "--html", "r.html", script).finding(
        "rank-failed", [0, 1], 1
    )
    page = Page(shell.folder / "r.html")
    assert page.title == "manyrank report"
    assert not {"img", "b"} & set(page.tags)
    assert page.tags.count("script") == 2
    for text in (f"ValueError: {attack}", "# </script><b>bold</b>", script):
        assert text in page.text


@pytest.mark.parametrize("launcher", ["run", "variable"])
def test_a_call_that_never_finishes_is_drawn_so(shell, launcher):
    if launcher == "run":
        outcome = shell.run(2, "for _ in range(2 - join()): dist.barrier()", "--trace", "t.json")
    else:
        body = """
            def main(rank):
                for _ in range(2 - join(rank, 2)):
                    dist.barrier()
            if __name__ == "__main__":
                torch.multiprocessing.spawn(main, nprocs=2)
            """
        outcome = shell.call(
            "python", shell.write(body), MANYRANK_DEVICES="2", MANYRANK_TRACE="t.json"
        )
    outcome.finding("deadlock", [0, 1])
    events = json.loads((shell.folder / "t.json").read_text())["traceEvents"]
    assert [one["name"] for one in events if one.get("cat") == "stuck"] == [
        "barrier never finishes"
    ]


def parity_page(shell, parity, *actions):
    """The page of a passing run, with these keys in the report's "parity". None removes one."""
    shell.call("manyrank", "parity", "-n", 2, "--html", "r.html", shell.write(TRAINING)).clean()
    file = shell.folder / "r.html"
    before, text, after = re.split(
        r'(?<=id="data">)(.*?)(?=</script>)', file.read_text(), flags=re.S
    )
    data = json.loads(text)
    changed = data["report"]["parity"] | parity
    data["report"]["parity"] = {key: value for key, value in changed.items() if value is not None}
    probe = GRID_PROBE.replace("ACTIONS", ", ".join(f"() => {action}" for action in actions))
    text = json.dumps(data).replace("<", "\\u003c")
    file.write_text(before + text + after.replace("</body>", probe))
    page = Page(file)
    return page, json.loads(page.title)


def tensor(name, kind, *steps, **more):
    return {"name": name, "kind": kind, "steps": steps, **more}


@pytest.mark.slow
def test_parity_shows_the_tensors_of_a_real_run(shell):
    page, (rows,) = parity_page(shell, {})
    assert rows == [["", "step 1"], ["weight", "="]]
    assert "1 of the model's 1 parameter" in page.text


@pytest.mark.slow
def test_parity_shows_each_tensor_at_each_step(shell):
    markup = "</script><img src=x><b>"
    tensors = [
        tensor("a.weight", "parameters", [0, 0], [None, 1e-6], failed_step=2),
        tensor("a.bias at exit", "parameters", [0.5, 0.25], failed_step=1),
        tensor("a.weight", "gradients", [1e-7, 4e-7], None),
        tensor(markup, "gradients", [0, 0], [0.5, 1e-3], failed_step=2),
    ]
    parity = {"passed": False, "reference": markup, "rests_on": [f"{markup}."], "tensors": tensors}
    page, (gradients, over, parameters) = parity_page(
        shell, parity, '$("only-over").click()', 'press("Parameters")'
    )
    assert gradients == [
        ["", "step 1", "step 2"],
        ["a.weight", "1.0e-7 ≤ 4.0e-7", ""],
        [markup, "=", f"{OVER} 5.0e-1 > 1.0e-3"],
    ]
    assert over == [gradients[0], gradients[2]]
    assert parameters == [
        ["", "step 1", "step 2", "exit"],
        ["a.weight", "=", f"{OVER} ∞ > 1.0e-6", ""],
        ["a.bias at exit", "", "", f"{OVER} 5.0e-1 > 2.5e-1"],
    ]
    assert not {"img", "b"} & set(page.tags)
    assert "No findings" not in page.text
    assert f"The check against {markup} did not pass." in page.text
    assert f"{markup}." in page.text
    assert f"gradient of {markup} at step 2: a difference of 5.0e-1, 500 times its" in page.text


@pytest.mark.slow
def test_parity_folds_a_large_model_into_layers_and_shows_a_late_failure(shell):
    names = [f"blocks.{n}.mlp.{part}" for n in range(13) for part in ("weight", "bias")]
    tensors = [tensor(name, "gradients", *[[0, 0]] * 64) for name in names]
    tensors[-1] = tensor(names[-1], "gradients", *[[0, 0]] * 64, [3, 1], failed_step=90)
    parity = {"passed": False, "tensors": tensors, "gradients": {"steps": 90}}
    page, (first, opened) = parity_page(shell, parity, 'press("blocks.0")')
    assert [(row[0], row[-1]) for row in first] == [
        ("step", "… 90"),
        *[(f"▸ blocks.{n} 2", "") for n in range(12)],
        ("▾ blocks.12 2", OVER),
        (names[-2], ""),
        (names[-1], OVER),
    ]
    assert all(row[1:-1] == ["="] * 64 for row in first[1:])
    assert [row[0] for row in opened[1:5]] == ["▾ blocks.0 2", *names[:2], "▸ blocks.1 2"]
    assert "Of 90 steps, 65 are shown." in page.text


@pytest.mark.slow
def test_parity_without_tensors_shows_its_verdict_and_the_rest_of_the_page(shell):
    absent = ["tensors", "rests_on", "compared_parameters", "model_parameters"]
    page, (rows,) = parity_page(shell, dict.fromkeys(absent))
    assert rows == []
    assert re.search("The check against .+ passed", page.text)
    assert "No findings" in page.text
    assert "rank 1, cuda:1" in page.text


def test_the_page_draws_the_peaks_of_a_dry_run(shell):
    body = """
        rank = join()
        weight = torch.nn.Parameter(ones(20 if rank < 2 else 40, 1 << 28))
        dist.barrier()
        """
    shell.run(3, body, "--dry-run", "--html", "r.html").clean()
    path = shell.folder / "r.html"
    probe = """<script>document.title = JSON.stringify([...document.querySelectorAll(".stack")].map(
        (bar) => Math.round(100 * bar.firstChild.offsetWidth / bar.offsetWidth)))</script>"""
    path.write_text(path.read_text().replace("</body>", probe))
    page = Page(path)
    assert json.loads(page.title) == [25, 50]
    assert "ranks 0-120 GiB allocated, 20 GiB reserved, 60 GiB free" in page.text
    assert "a dry run, so no number was checked" in page.text
