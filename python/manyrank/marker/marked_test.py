"""One test with the `manyrank` marker."""

import contextlib
import inspect
import io
import os
import pickle
import re
import shlex
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

import pytest

from manyrank import _core, api
from manyrank.findings import FindingError, FindingWarning
from manyrank.launch.forkserver.messages import Answer, Output
from manyrank.launch.options import Interface, Kind, options_of
from manyrank.marker import LAYOUT, WATCHER, events
from manyrank.marker.body import Body, RankResult
from manyrank.marker.packed_test import PackedTest
from manyrank.marker.refusal import Refusal
from manyrank.marker.setup_effects import SetupWatcher

OPTIONS = {option.name for option in options_of(Interface.KEYWORD)}
_NOT_ASYNC = "the manyrank marker does not work on an async test"
_REDIRECTING_FIXTURES = {"capsys", "capsysbinary", "capfd", "capfdbinary", "capteesys"}

# For the jobs so far: the options that choose a fork server, or load modules into it.
_started_servers: set[tuple[Any, ...]] = set()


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
    """The test's ranks and nodes: from the marker, or from its parameters of those meanings.

    The parameters are called `world_size` and `nodes`.
    """
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    marker = item.get_closest_marker("manyrank")
    nodes = marker.kwargs.get("nodes", parameters.get("nodes", 1))
    layouts = [parameters[LAYOUT]] if LAYOUT in parameters else layouts_of(marker)
    if not layouts and "world_size" in parameters:
        return Layout(parameters["world_size"], nodes)
    if len(layouts) != 1:
        raise Refusal("the manyrank marker needs a number of ranks, as in @pytest.mark.manyrank(4)")
    return layouts[0] if "nodes" in marker.kwargs else Layout(layouts[0].ranks, nodes)


class MarkedTest:
    def __init__(self, item: pytest.Function) -> None:
        marker = item.get_closest_marker("manyrank")
        assert marker is not None
        self._item, self._config, self._layout = item, item.config, layout_of(item)
        self._options = dict(marker.kwargs, nodes=self._layout.nodes)
        self._options.pop("ranks", None)
        self._expected: str | None = self._options.pop("finds", None)
        if unknown := self._options.keys() - OPTIONS:
            raise Refusal(f"the manyrank marker has no option {min(unknown)!r}")
        if self._expected not in (None, *_core.KINDS):
            raise Refusal(
                f"there is no kind {self._expected!r}. The kinds are {', '.join(_core.KINDS)}"
            )
        self._add_command_line()

    def run(self) -> None:
        __tracebackhide__ = True
        self._skip_unless_possible()
        function = self._item.obj
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            raise Refusal(_NOT_ASYNC)
        watcher = self._config.pluginmanager.getplugin(WATCHER)
        assert isinstance(watcher, SetupWatcher)
        effects = watcher.effects_on(self._item)
        packed = PackedTest(self._item, effects, bool(self._options.get("threads")))
        self._start_server(watcher.session_environment)
        answer = self._call(packed.body)
        results = [pickle.loads(one.value) for one in answer.outcomes if one.value]
        is_found = self._judge_findings(answer)
        packed.apply_changes(results)
        self._act_on(results)
        if self._expected and not is_found:
            _fail(f"The test expects {self._expected}, but that was not found.")

    def _judge_findings(self, answer: Answer) -> bool:
        """Fails for any error but the expected one. Says whether that was found."""
        __tracebackhide__ = True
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
            self._fail_for_other_exceptions(answer)
            return True
        try:
            api.values_of(answer)
        except FindingError as caught:
            error = caught
        else:
            return bool(met)
        # xfail(raises=...) goes by the type of the test's own exception.
        if error.__cause__ and any("raises" in m.kwargs for m in self._item.iter_markers("xfail")):
            raise error.__cause__ from pytest.fail.Exception(str(error))
        _fail(f"{error}\n\nThe test expects {self._expected}." if self._expected else str(error))

    def _fail_for_other_exceptions(self, answer: Answer) -> None:
        """Fails for an exception in a rank, unless it is the expected finding's RuntimeError."""
        __tracebackhide__ = True
        if self._expected == "rank-failed":
            return
        failures = [one for one in answer.report["findings"] if one["kind"] == "rank-failed"]
        for rank, outcome in enumerate(answer.outcomes):
            is_excused = False
            if outcome.error and not any(rank in one["ranks"] for one in failures):
                with contextlib.suppress(Exception):  # many exceptions cannot be unpickled
                    is_excused = isinstance(pickle.loads(outcome.error), RuntimeError)
            if outcome.traceback and not is_excused:
                _fail(f"{self._expected} was found, but rank {rank} failed:\n\n{outcome.traceback}")

    def _act_on(self, results: list[RankResult]) -> None:
        """Does what pytest would have done, had the test run in its own process."""
        __tracebackhide__ = True
        events.reissue([result.events for result in results], self._config)
        if any(result.is_awaitable for result in results):
            raise Refusal(_NOT_ASYNC)
        if returned := next(filter(None, (result.returned for result in results)), None):
            text = (
                f"Test functions should return None, but {self._item.nodeid} returned {returned}.\n"
                "Did you mean to use `assert` instead of `return`?"
            )
            warnings.warn(pytest.PytestReturnNotNoneWarning(text), stacklevel=1)
        for result in results:
            if result.skip:
                getattr(pytest, result.skip[0])(result.skip[1])

    def _add_command_line(self) -> None:
        option, options = self._config.getoption, self._options
        for name in (one.name for one in options_of(Interface.PYTEST) if one.kind is Kind.LIST):
            options[name] = [
                *self._config.getini(f"manyrank_{name}"),
                *_listed(options.get(name, ())),
            ]
        options["preload"] += ["_pytest.assertion.rewrite", Body.__module__]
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

    def _start_server(self, environment: dict[str, str]) -> None:
        """Starts the fork server under the session's environment.

        Otherwise its Python and torch would keep the variables that a fixture has set for this test
        only.
        """
        names = ("backend", "on", "preload")
        options = {name: self._options[name] for name in names if name in self._options}
        if (key := tuple(map(str, options.items()))) in _started_servers:
            return
        _started_servers.add(key)
        ours = {k: v for k, v in os.environ.items() if k.startswith(("MANYRANK_", "PYTEST_"))}
        if environment | ours != os.environ:
            with mock.patch.dict(os.environ, environment | ours, clear=True):
                api.Call(bool, 1, options).make()

    def _call(self, body: Body) -> Answer:
        __tracebackhide__ = True
        captured: dict[tuple[int, int], bytearray] = defaultdict(bytearray)

        def capture(output: Output) -> None:
            captured[output.rank, output.fd] += output.data

        is_redirected = bool(
            _REDIRECTING_FIXTURES.intersection(self._item._request.fixturenames)
        ) or any(isinstance(stream, io.StringIO) for stream in (sys.stdout, sys.stderr))
        is_live = self._config.getoption("capture", "no") == "no" and not is_redirected
        test = shlex.quote(self._config.cwd_relative_nodeid(self._item.nodeid))
        try:
            with self._terminal() as terminal:
                return api.Call(
                    body,
                    self._layout.ranks,
                    self._options,
                    api.show_output if is_live else capture,
                    terminal,
                    lambda seed: f"pytest {test} --manyrank-serial --manyrank-seed {seed}",
                ).make()
        finally:
            for (rank, fd), data in sorted(captured.items()):
                name = f"{'stdout' if fd == 1 else 'stderr'} of rank {rank},"
                self._item.add_report_section("call", name, data.decode(errors="replace"))
            if is_redirected:
                _print_again(captured)

    @contextlib.contextmanager
    def _terminal(self) -> Iterator[tuple[int, int]]:
        """Yields the terminal behind pytest's capture, for breakpoint().

        An xdist worker has none.
        """
        manager = self._config.pluginmanager.getplugin("capturemanager")
        streams = sys.stdin, sys.stdout, sys.stderr
        if manager:
            manager.suspend(in_=True)
        fds = os.dup(0), os.dup(1)
        if manager:
            manager.resume()
        sys.stdin, sys.stdout, sys.stderr = streams  # a fixture may have replaced them
        try:
            yield fds
        finally:
            for fd in fds:
                os.close(fd)


def _print_again(captured: dict[tuple[int, int], bytearray]) -> None:
    """Prints the ranks' output for a fixture like capsys. Lines that ranks share come once."""
    for fd in (1, 2):
        ranks = [bytes(captured[key]).splitlines(True) for key in sorted(captured) if key[1] == fd]
        lines = list(events.merged(ranks, lambda line: line))
        api.show_output(Output(0, fd, b"".join(lines)))


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str) else [value]


def _fail(text: str) -> NoReturn:
    raise pytest.fail.Exception(text, pytrace=False) from None
