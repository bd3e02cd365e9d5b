"""The trace, and the page in a real browser."""

import itertools
import json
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
        outcome = shell.run(2, "join() or dist.barrier()", "--trace", "t.json")
    else:
        body = """
            def main(rank):
                join(rank, 2) or dist.barrier()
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
