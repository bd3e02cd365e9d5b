"""A job's options have one definition, and its variables have one reader."""

import inspect
import os
import re
from pathlib import Path

import pytest

import manyrank
from manyrank import _core, activation, variable_names
from manyrank.cli import main
from manyrank.gpu import card
from manyrank.launch.options import OPTIONS, Interface, Kind, options_of
from manyrank.launch.settings import UsageError, from_environment, make_settings

ROOT = Path(__file__).parents[2]
# These describe the process or the machine, so no option takes their place.
WITHOUT_OPTION = {"MANYRANK_DEVICES", "MANYRANK_CARD", "MANYRANK_JOB", "MANYRANK_NODE"}


@pytest.fixture(autouse=True)
def no_variables(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in _core.VARIABLES:
        monkeypatch.delenv(name, raising=False)


def test_the_keywords_of_run_are_the_options():
    parameters = inspect.signature(manyrank.run).parameters.values()
    keywords = {one.name for one in parameters if one.kind is one.KEYWORD_ONLY}
    assert keywords == {option.name for option in options_of(Interface.KEYWORD)}


@pytest.mark.parametrize("command", ["run", "parity", "exec"])
def test_a_command_has_its_options_and_no_others(command):
    flags = {flag for parameter in main.commands[command].params for flag in parameter.opts}
    own = {option.flag for option in options_of(Interface[command.upper()])}
    # --nodes is one of the options that place the ranks of a script. Parity has its own --steps.
    others = {"--nodes", "--steps"} if command == "parity" else {"--nodes"}
    assert flags & {option.flag for option in OPTIONS.values()} - others == own


def test_pytest_has_its_options(pytestconfig):
    for option in options_of(Interface.PYTEST):
        if option.kind is Kind.LIST:
            assert isinstance(pytestconfig.getini(f"manyrank_{option.name}"), list)
        else:
            assert hasattr(pytestconfig.option, f"manyrank_{option.name}")


def test_python_and_cpp_know_the_same_variables():
    of_options = {option.variable for option in OPTIONS.values() if option.variable}
    ours = {name for name in of_options if name.startswith("MANYRANK_")}
    assert ours | WITHOUT_OPTION == set(_core.VARIABLES)
    named = {
        value
        for module in (variable_names, activation, card)
        for name, value in vars(module).items()
        if name.endswith("_VARIABLE") and value != "CUDA_VISIBLE_DEVICES"
    }
    among_ranks = {variable_names.FORKED_RANK_VARIABLE, variable_names.WORLD_MEMBER_VARIABLE}
    among_ranks |= {variable_names.STEPS_VARIABLE, variable_names.RUNNING_RANKS_VARIABLE}
    assert named - among_ranks <= set(_core.VARIABLES)


def table_rows():
    """The flags and the variables of each row of the manual's tables that has a flag."""
    for page in (ROOT / "docs").glob("*.md"):
        for row in re.findall(r"^\|(\s*`--.*)", page.read_text(), re.MULTILINE):
            head = "".join(row.split("|")[:2])
            flags = {f"--{name}" for name in re.findall(r"`--(?:no-)?([\w-]+)", head)}
            # A row may shorten MANYRANK_WARN to _WARN after its first variable.
            found = re.findall(r"`(MANYRANK_[A-Z_]+|NCCL_[A-Z_]+|_[A-Z_]+)", head)
            yield flags, {re.sub("^_", "MANYRANK_", name) for name in found}


def test_the_manual_has_each_option_beside_its_variable():
    rows = list(table_rows())
    for option in options_of(Interface.RUN):
        if option.variable:
            assert any(option.flag in flags and option.variable in names for flags, names in rows)
    listed = {name for _, names in rows for name in names if name.startswith("MANYRANK_")}
    assert listed <= set(_core.VARIABLES)


def test_only_the_reader_names_a_setting_in_cpp():
    quoted = re.compile(rf'"({"|".join(_core.VARIABLES)})"')
    folders = "sim fakecomm dropin testing parity pytorch python/src".split()
    sources = [path for folder in folders for path in (ROOT / folder).rglob("*")]
    naming = [
        str(path.relative_to(ROOT))
        for path in sources
        if path.suffix in (".cpp", ".h", ".cu") and quoted.search(path.read_text())
    ]
    assert set(naming) == {"sim/include/manyrank/sim/variables.h"}


def test_the_defaults():
    settings = make_settings(2)
    topology, controls = settings.topology, settings.controls
    assert (topology.device_memory, topology.poison) == (80 * 2**30, True)
    assert (settings.timeout, settings.report) == (600, None)
    assert (controls.serial, controls.seed, controls.on_gpu) == (False, 0, False)


@pytest.mark.parametrize(
    ("name", "text", "inherited", "option", "given", "field"),
    [
        ("memory", "2GB", 2 * 10**9, 4096, 4096, lambda s: s.topology.device_memory),
        ("timeout", " 1.5", 1.5, 0, 0, lambda s: s.timeout),
        ("poison", "0", False, True, True, lambda s: s.topology.poison),
        ("seed", str(2**64 - 1), 2**64 - 1, 0, 0, lambda s: s.controls.seed),
        ("serial", "1", True, False, True, lambda s: s.controls.serial),
        ("report", "a\udcff", "a\udcff", Path("b"), "b", lambda s: os.path.relpath(s.report)),
    ],
)
def test_an_option_overrides_its_variable(monkeypatch, name, text, inherited, option, given, field):
    """But for a flag, which an option can only switch on."""
    monkeypatch.setenv(OPTIONS[name].variable, text)
    assert field(make_settings(2)) == inherited
    assert field(make_settings(2, **{name: option})) == given


def test_a_list_adds_to_its_variable(monkeypatch):
    monkeypatch.setenv("MANYRANK_FAULTS", "oom:rank=0:at=1")
    assert make_settings(2, faults=["kill:rank=1:at=1"]).controls.has_oom_fault
    monkeypatch.setenv("MANYRANK_FAULTS", "kill:rank=1:at=1")
    assert not make_settings(2).controls.has_oom_fault
    assert make_settings(2, faults="oom:rank=0:at=1").controls.has_oom_fault


def test_a_hidden_variable_is_not_read(monkeypatch):
    monkeypatch.setenv("MANYRANK_REPORT", "no/such/report.json")
    assert make_settings(2, hidden=["MANYRANK_REPORT"]).report is None


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("timeout", "-1", " must be a number of seconds, not '-1'"),
        ("timeout", "nan", " must be a number of seconds, not 'nan'"),
        ("timeout", "nan", " must be a number of seconds, not 'nan'"),
        ("timeout", "\udcff", " must be a number of seconds, not '\udcff'"),
        ("seed", "-1", " must be a whole number, not '-1'"),
        ("seed", str(2**64), f" must be a whole number, not '{2**64}'"),
        ("on", "tpu", " must be 'cpu' or 'gpu', not 'tpu'"),
        ("memory", "2TiB", ": '2TiB' is more than the limit of 1 TiB"),
    ],
)
def test_a_bad_value_names_where_it_came_from(monkeypatch, name, text, cause):
    def refusal(read):
        with pytest.raises(UsageError) as caught:
            read()
        return str(caught.value)

    assert refusal(lambda: make_settings(2, **{name: text})) == f"the option '{name}'{cause}"
    variable = OPTIONS[name].variable
    monkeypatch.setenv(variable, text)
    assert refusal(lambda: make_settings(2)) == variable + cause
    monkeypatch.setenv("MANYRANK_DEVICES", "2")
    assert refusal(from_environment) == f"with MANYRANK_DEVICES=2: {variable}{cause}"


def test_an_infinite_timeout_is_never():
    assert make_settings(2, timeout="inf").timeout == 0


def test_an_empty_seed_or_picture_leaves_the_variable_in_force(monkeypatch):
    monkeypatch.setenv("MANYRANK_SEED", "7")
    monkeypatch.setenv("MANYRANK_HTML", "page.html")
    controls = make_settings(2, seed="", html="").controls
    assert (controls.seed, Path(os.fsdecode(controls.html)).name) == (7, "page.html")


def test_an_address_survives_the_environment(monkeypatch):
    assert _core.JobAddress.from_environment() is None
    for name, text in _core.JobAddress("a:b", 4, 3, on_gpu=True).variables().items():
        monkeypatch.setenv(name, text)
    job = _core.JobAddress.from_environment()
    assert (job.server, job.devices, job.node, job.on_gpu) == ("a:b", 4, 3, True)


@pytest.mark.parametrize("text", ["server", "7", "server:", "server:0", "server:two"])
def test_a_malformed_address_is_named(monkeypatch, text):
    monkeypatch.setenv("MANYRANK_JOB", text)
    with pytest.raises(ValueError, match=f"MANYRANK_JOB must be .*, not '{text}'"):
        _core.JobAddress.from_environment()


@pytest.mark.parametrize(
    ("count", "failing", "tried"), [(0, None, [5]), (3, None, [5, 6, 7]), (9, 6, [5, 6])]
)
def test_seeds_are_tried_up_to_the_first_failure(count, failing, tried):
    seeds = []

    def run(seed):
        seeds.append(seed)
        report = _core.Report()
        if seed == failing:
            report.add_failure("planted")
        return report

    report, last = _core.explore_seeds(5, count, run)
    assert (seeds, last, report.exit_status) == (tried, tried[-1], int(failing is not None))
