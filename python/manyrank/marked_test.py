"""One test with the `manyrank` marker."""

import contextlib
import inspect
import os
import re
import shlex
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import pytest

from manyrank import _core, api
from manyrank.findings import FindingError, FindingWarning
from manyrank.forkserver.messages import Answer, Output
from manyrank.forkserver.packing import pack_function
from manyrank.pytest_plugin import LAYOUT

OPTIONS = set(inspect.signature(api.run).parameters) - {"function"}
LONGEST_EXPLANATION = 16


@dataclass(frozen=True)
class Layout:
    ranks: int
    nodes: int

    def __str__(self) -> str:
        return f"{self.ranks}ranks" + (f"-{self.nodes}nodes" if self.nodes != 1 else "")


class NoRankYet:
    """What a fixture gets that asks for `rank`. Any use is an error, so that none goes unseen."""

    def _refuse(self, *args: object) -> NoReturn:
        raise TypeError(
            "fixtures run once, before the ranks start: only the test itself has a rank"
        )

    __eq__ = __bool__ = __index__ = __format__ = __str__ = __reduce_ex__ = _refuse


def layouts_of(marker: pytest.Mark) -> list[Layout]:
    sizes = [
        size for given in (*marker.args, marker.kwargs.get("ranks", ())) for size in _listed(given)
    ]
    return [
        Layout(size, nodes) for size in sizes for nodes in _listed(marker.kwargs.get("nodes", 1))
    ]


def layout_of(item: Any) -> Layout:
    """From the marker, or else from the test's own parameters `world_size` and `nodes`."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    marker = item.get_closest_marker("manyrank")
    nodes = marker.kwargs.get("nodes", parameters.get("nodes", 1))
    layouts = [parameters[LAYOUT]] if LAYOUT in parameters else layouts_of(marker)
    if not layouts and "world_size" in parameters:
        return Layout(parameters["world_size"], nodes)
    if len(layouts) != 1:
        _fail("the manyrank marker needs a number of ranks, as in @pytest.mark.manyrank(4)")
    return layouts[0] if "nodes" in marker.kwargs else Layout(layouts[0].ranks, nodes)


@dataclass(frozen=True)
class Body:
    """What each rank calls."""

    function: Callable[..., object]
    arguments: dict[str, object]
    takes_rank: bool
    is_verbose: bool

    def __call__(self, rank: int) -> None:
        from _pytest.assertion import util

        util._reprcompare = self._explain
        self.function(**self.arguments, **({"rank": rank} if self.takes_rank else {}))

    def _explain(self, op: str, left: object, right: object) -> str | None:
        """pytest explains a failed comparison only if it has a configuration."""
        words = ["-s", "--noconftest", "--assert=plain", "--color=no", "-c", os.devnull]
        with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Exception):
            patch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
            for name in ("PYTEST_ADDOPTS", "PYTEST_PLUGINS"):
                patch.delenv(name, raising=False)
            config = pytest.Config.fromdictargs({}, words + ["-vv"] * self.is_verbose)
            config._do_configure()
            for lines in config.hook.pytest_assertrepr_compare(
                config=config, op=op, left=left, right=right
            ):
                shown = lines if self.is_verbose else lines[:LONGEST_EXPLANATION]
                return "\n~".join(line.replace("\n", "\\n") for line in shown).replace("%", "%%")
        return None


class MarkedTest:
    def __init__(self, item: pytest.Function) -> None:
        marker = item.get_closest_marker("manyrank")
        assert marker is not None
        self._item, self._config, self._layout = item, item.config, layout_of(item)
        self._options = dict(marker.kwargs, nodes=self._layout.nodes)
        self._options.pop("ranks", None)
        self._expected: str | None = self._options.pop("finds", None)
        if unknown := self._options.keys() - OPTIONS:
            _fail(f"the manyrank marker has no option {min(unknown)!r}")
        if self._expected not in (None, *_core.KINDS):
            _fail(f"there is no kind {self._expected!r}. The kinds are {', '.join(_core.KINDS)}")
        self._add_command_line()

    def run(self) -> None:
        __tracebackhide__ = True
        self._skip_unless_possible()
        answer = self._call()
        findings = answer.report["findings"]
        met = [
            one
            for one in (findings[:1] if api.has_error(answer) else findings)
            if one["kind"] == self._expected
        ]
        for finding in findings:
            if finding["severity"] == "warning" and finding not in met:
                site: dict[str, Any] = next(
                    iter(finding["sites"]), {"file": str(self._item.path), "line": 0}
                )
                warnings.warn_explicit(
                    FindingWarning(finding), FindingWarning, site["file"], site["line"]
                )
        if met and api.has_error(answer):
            return
        try:
            api.values_of(answer)
        except FindingError as error:
            text = (
                f"{error}\n\nThe test expects {self._expected}." if self._expected else str(error)
            )
        else:
            if met or not self._expected:
                return
            text = f"The test expects {self._expected}, but that was not found."
        _fail(text)

    def _add_command_line(self) -> None:
        option, options = self._config.getoption, self._options
        for name in ("silence", "warn", "fatal", "preload"):
            options[name] = [
                *self._config.getini(f"manyrank_{name}"),
                *_listed(options.get(name, ())),
            ]
        options["preload"] += ["_pytest.assertion.rewrite", __name__]
        if option("manyrank_serial"):
            options.update(serial=True, explore=0)
        if option("manyrank_threads"):
            options.setdefault("threads", True)
        if option("manyrank_backend") != "virtual":
            options["backend"] = option("manyrank_backend")
        for name in ("seed", "explore", "on"):
            if (value := option(f"manyrank_{name}")) is not None:
                options[name] = value
        if folder := option("manyrank_html"):
            pages = self._config.invocation_params.dir / Path(folder)
            pages.mkdir(parents=True, exist_ok=True)
            options["html"] = pages / (re.sub(r"[^\w.-]+", "_", self._item.nodeid)[-200:] + ".html")

    def _skip_unless_possible(self) -> None:
        backend = self._options.get("backend", "virtual")
        if backend == "virtual":
            return
        if names := api.needs_simulation(self._options) + ["finds"] * bool(self._expected):
            pytest.skip(f"{names[0]} needs virtual devices")
        if backend == "nccl" and api.gpu_count() < self._layout.ranks:
            pytest.skip(f"it needs {self._layout.ranks} GPUs, and there are {api.gpu_count()}")

    def _body(self) -> Body:
        function, names = self._item.obj, self._item._fixtureinfo.argnames
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            _fail("the manyrank marker does not work on an async test")
        arguments = {name: self._item.funcargs[name] for name in names if name != "rank"}
        for name, value in arguments.items():
            if isinstance(
                value, pytest.CaptureFixture | pytest.LogCaptureFixture | pytest.FixtureRequest
            ):
                _fail(
                    f"the fixture {name!r} belongs to pytest's own process, so a rank cannot use it"
                )
            try:
                pack_function(value)
            except Exception as error:
                _fail(f"the fixture {name!r} cannot be sent to the ranks: {error}")
        return Body(function, arguments, "rank" in names, self._config.getoption("verbose") > 1)

    def _call(self) -> Answer:
        __tracebackhide__ = True
        captured: dict[tuple[int, int], bytearray] = defaultdict(bytearray)

        def capture(output: Output) -> None:
            captured[output.rank, output.fd] += output.data

        test = shlex.quote(self._config.cwd_relative_nodeid(self._item.nodeid))
        try:
            with self._terminal() as terminal:
                return api.Call(
                    self._body(),
                    self._layout.ranks,
                    self._options,
                    api.show_output if self._config.getoption("capture", "no") == "no" else capture,
                    terminal,
                    lambda seed: f"pytest {test} --manyrank-serial --manyrank-seed {seed}",
                ).make()
        finally:
            for (rank, fd), data in sorted(captured.items()):
                name = f"{'stdout' if fd == 1 else 'stderr'} of rank {rank},"
                self._item.add_report_section("call", name, data.decode(errors="replace"))

    @contextlib.contextmanager
    def _terminal(self) -> Iterator[tuple[int, int]]:
        """The real one, for breakpoint(). A worker of pytest-xdist has none."""
        manager = self._config.pluginmanager.getplugin("capturemanager")
        if manager:
            manager.suspend_global_capture(in_=True)
        fds = os.dup(0), os.dup(1)
        if manager:
            manager.resume_global_capture()
        try:
            yield fds
        finally:
            for fd in fds:
                os.close(fd)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str) else [value]


def _fail(text: str) -> NoReturn:
    raise pytest.fail.Exception(text, pytrace=False) from None
