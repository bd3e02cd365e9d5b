"""Tests that end the same way with and without the marker. Each name begins with that way."""

import asyncio
import contextlib
import decimal
import functools
import logging
import os
import random
import sys
import threading
import time
import types
import warnings
from unittest import mock

import library
import logger
import numpy as np
import pytest
import soft_plugin
import torch
from library import OPEN_FILES, REGISTRY

torch.set_default_dtype(torch.float64)
SEEN = []
TOTAL = 0


@contextlib.contextmanager
def setting(get, put, value):
    old = get()
    put(value)
    yield
    put(old)


def test_passed_first_with_a_variable_that_the_fork_server_must_not_keep(optimizing):
    assert os.environ["PYTHONOPTIMIZE"] == "1"


@pytest.fixture
def optimizing(monkeypatch):
    monkeypatch.setenv("PYTHONOPTIMIZE", "1")


def test_passed_next_without_that_variable():
    assert sys.flags.optimize == 0


# Warnings


@pytest.mark.filterwarnings("error::library.OldWay")
def test_failed_filter_of_a_mark():
    warnings.warn("old", library.OldWay, stacklevel=1)


@pytest.mark.filterwarnings("error::library.OldWay")
def test_passed_filter_of_another_category():
    warnings.warn("seen once in the summary", FutureWarning, stacklevel=1)


@pytest.mark.parametrize("text", ["command line", "ini file"])
def test_failed_filter_of_the(text):
    warnings.warn(text, stacklevel=1)


class Local(UserWarning):
    pass


@pytest.fixture
def local_is_an_error():
    warnings.simplefilter("error", Local)


def test_failed_filter_of_a_fixture(local_is_an_error):
    warnings.warn("here", Local, stacklevel=1)


def test_passed_recwarn(recwarn):
    warnings.warn("old", library.OldWay, stacklevel=1)
    assert len(recwarn) == 1
    assert str(recwarn.pop(library.OldWay).message) == "old"


@pytest.fixture
def quiet():
    with warnings.catch_warnings(record=True) as caught:
        yield {"caught": caught}
    assert not caught


def test_failed_warning_seen_at_teardown(quiet):
    warnings.warn("loud", stacklevel=1)
    assert len(quiet["caught"]) == 1


@pytest.fixture
def must_warn():
    with pytest.warns(library.OldWay, match="old"):
        yield


def test_passed_warns_in_a_fixture(must_warn):
    warnings.warn("old", library.OldWay, stacklevel=1)


@pytest.mark.filterwarnings("error")
def test_passed_training_with_warnings_as_errors():
    with pytest.warns(Local):
        warnings.warn("here", Local, stacklevel=1)
    torch.nn.Linear(2, 2)(torch.ones(2)).sum().backward()


def test_failed_exception_in_a_thread():
    thread = threading.Thread(target=lambda: 1 / 0)
    thread.start()
    thread.join()


def test_failed_exception_in_a_finalizer():
    class Broken:
        def __del__(self):
            raise ValueError

    Broken()


# How a test ends


def test_failed_return_value():
    return False


def test_failed_awaitable():
    return asyncio.Future(loop=mock.Mock())


def test_failed_exit():
    sys.exit(0)


def test_skipped():
    pytest.skip("not today")


def test_xfailed_by_a_call():
    pytest.xfail("known")


@pytest.mark.xfail(strict=True)
def test_failed_strict_xfail_that_passes():
    assert library.answer() == 42


@pytest.mark.xfail(raises=KeyError)
def test_xfailed_with_the_named_exception():
    raise KeyError


@pytest.mark.xfail(raises=pytest.fail.Exception)
def test_failed_with_another_exception():
    raise KeyError


# Settings of the process


def raises(kind, function):
    with pytest.raises(kind):
        function()
    return True


def module_hook():
    return torch.nn.modules.module.register_module_forward_hook(lambda *_: "hooked")


def dynamo_config():
    import torch._dynamo

    return torch._dynamo.config.patch(suppress_errors=True)


def weight():
    return torch.ones(1, requires_grad=True)


SETTINGS = {
    "device": (lambda: torch.device("meta"), lambda: torch.ones(1).is_meta),
    "no_grad": (torch.no_grad, lambda: not (2 * weight()).requires_grad),
    "inference": (torch.inference_mode, lambda: torch.ones(1).is_inference()),
    "anomaly": (
        lambda: torch.autograd.set_detect_anomaly(True),
        lambda: raises(RuntimeError, (-weight()).sqrt().backward),
    ),
    "deterministic": (
        lambda: setting(bool, torch.use_deterministic_algorithms, True),
        torch.are_deterministic_algorithms_enabled,
    ),
    "precision": (
        lambda: setting(
            torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "medium"
        ),
        lambda: torch.get_float32_matmul_precision() == "medium",
    ),
    "autocast": (
        lambda: torch.autocast("cpu", torch.float16),
        lambda: (torch.eye(2).float() @ torch.eye(2).float()).dtype == torch.float16,
    ),
    "saved_tensors": (
        lambda: torch.autograd.graph.saved_tensors_hooks(lambda x: 1 / 0, print),
        lambda: raises(ZeroDivisionError, weight().square),
    ),
    "module_hook": (module_hook, lambda: torch.nn.Identity()(1) == "hooked"),
    "dynamo": (dynamo_config, lambda: torch._dynamo.config.suppress_errors),
    "errstate": (
        lambda: np.errstate(all="raise"),
        lambda: raises(FloatingPointError, lambda: np.ones(1) / 0),
    ),
    "decimal": (
        lambda: decimal.localcontext(decimal.Context(prec=2)),
        lambda: str(decimal.Decimal(1) / 3) == "0.33",
    ),
    "recursion": (
        lambda: setting(sys.getrecursionlimit, sys.setrecursionlimit, 4321),
        lambda: sys.getrecursionlimit() == 4321,
    ),
    "log_level": (
        lambda: setting(int, library.log.setLevel, logging.DEBUG),
        lambda: library.log.isEnabledFor(logging.DEBUG),
    ),
    "patch": (lambda: mock.patch("library.answer", return_value=1), lambda: library.twice() == 2),
    "patch_of_a_method": (
        lambda: mock.patch.object(library.Model, "size", autospec=True, return_value=5),
        lambda: library.Model().size() == 5,
    ),
    "patch_of_a_dict": (lambda: mock.patch.dict(REGISTRY, a=1), lambda: library.lookup("a") == 1),
    "patch_of_a_module": (
        lambda: mock.patch.dict(sys.modules, absent=mock.MagicMock(name="absent")),
        lambda: len(__import__("absent").things) == 0,
    ),
    "patch_of_time": (lambda: mock.patch("time.ctime", return_value=0), lambda: time.ctime() == 0),
}


@pytest.fixture(params=SETTINGS)
def is_in_effect(request):
    make, check = SETTINGS[request.param]
    with make():
        yield check


def test_passed_setting_of_a_fixture(is_in_effect):
    assert is_in_effect()


def test_passed_no_setting_is_left_over():
    assert weight().square().requires_grad and not torch.ones(1).is_meta
    assert not torch.is_anomaly_enabled() and not torch.is_autocast_enabled("cpu")
    assert library.twice() == 84 and sys.getrecursionlimit() != 4321


def test_passed_settings_of_the_top_level():
    assert torch.ones(1).dtype == torch.float64
    assert torch.backends.cudnn.benchmark and library.SET_BY_CONFTEST


@pytest.fixture
def seeded():
    random.seed(1), np.random.seed(2), torch.manual_seed(3)
    return torch.rand(1)


@pytest.mark.parametrize("repeat", range(2))
def test_passed_seeds(seeded, repeat):
    generator = torch.Generator().manual_seed(3)
    expected = [torch.rand(1, generator=generator) for _ in range(2)]
    assert [seeded, torch.rand(1)] == expected
    assert random.random() == random.Random(1).random()
    assert np.random.rand() == np.random.RandomState(2).rand()


# Patches


@pytest.fixture
def patched(monkeypatch):
    ones, kind = torch.ones, library.Model.kind
    monkeypatch.setattr(torch, "ones", lambda size: ones(size) + 1)
    monkeypatch.setattr(library.Model, "kind", staticmethod(lambda: f"very {kind()}"))
    monkeypatch.setattr(library.CONFIG, "rate", 3)
    monkeypatch.setitem(REGISTRY, "b", 2)
    monkeypatch.delattr(library, "answer")


def test_passed_monkeypatch(patched, monkeypatch):
    assert torch.ones(1).item() == 2 and library.Model().kind() == "very plain"
    assert (library.CONFIG.rate, library.lookup("b")) == (3, 2)
    assert not hasattr(library, "answer")
    monkeypatch.setenv("OWN", "1")
    assert os.environ["OWN"] == "1"


@pytest.fixture(scope="class")
def assigned():
    library.set_mode("strict")
    library.connect()
    REGISTRY["c"], old = 3, time.asctime
    time.asctime = lambda: "noon"
    yield
    library.set_mode("lax")
    del REGISTRY["c"]
    time.asctime = old


@pytest.mark.usefixtures("assigned")
class TestAssignments:
    @pytest.mark.parametrize("repeat", range(2))
    def test_passed_plain_assignments(self, repeat):
        assert (library.MODE, library.lookup("c"), time.asctime()) == ("strict", 3, "noon")
        assert not library.connect().locked()


def test_passed_imported_object_is_the_librarys():
    library.leak()
    assert OPEN_FILES.pop() == "file"


@pytest.fixture
def counter():
    count = 0

    def add():
        nonlocal count
        count += 1

    yield add, lambda: count
    assert count == 1


def test_passed_closures_share_a_variable(counter):
    counter[0]()
    assert counter[1]() == 1


# Teardowns that check


@pytest.fixture
def errors():
    found = []
    yield found
    assert not found


def test_failed_list(errors):
    errors.append(torch.ones(1))


def test_passed_list(errors):
    assert errors == []


@pytest.fixture
def answer():
    with mock.patch("library.answer", return_value=1) as spy:
        yield spy
    spy.assert_called_once_with()


def test_passed_mock_called_once(answer):
    library.twice()
    assert answer.call_args_list == [mock.call()]


@pytest.mark.usefixtures("answer")
def test_failed_mock_called_twice():
    library.twice(), library.twice()


class Ledger:
    __slots__ = ("balance",)

    def close(self):
        if self.balance:
            raise ValueError(self.balance)


@pytest.fixture
def ledger(request):
    made = Ledger()
    made.balance = 0
    request.addfinalizer(functools.partial(made.close))
    return {"wrapped": [made]}


def test_failed_finalizer(ledger):
    ledger["wrapped"][0].balance += 1


@pytest.fixture
def frozen():
    model = torch.nn.Linear(1, 1)
    before = model.weight.clone()
    yield model
    torch.testing.assert_close(model.weight, before)


def test_failed_tensor_written(frozen):
    frozen.weight.data += 1


def test_passed_tensor_read(frozen):
    frozen(torch.ones(1)).backward()


@pytest.fixture
def nothing_leaks():
    yield
    state = [*SEEN, TOTAL, *library.OPEN_FILES, library.COUNT]
    SEEN.clear(), library.OPEN_FILES.clear()
    globals()["TOTAL"] = library.COUNT = 0
    assert state == [0, 0]


def add_to_total():
    global TOTAL
    TOTAL += 1


@pytest.mark.parametrize(
    "leak",
    [lambda: SEEN.append(1), add_to_total, library.leak, library.count],
    ids=["list", "number", "library_list", "library_number"],
)
def test_failed_global(nothing_leaks, leak):
    leak()


def test_passed_global_that_is_only_patched(nothing_leaks, monkeypatch):
    monkeypatch.setattr(library, "COUNT", 5)


@pytest.fixture
def process_is_restored():
    yield
    state = torch.get_default_dtype(), os.environ.pop("LEAKED", None)
    torch.set_default_dtype(torch.float64)
    assert state == (torch.float64, None)


def test_failed_setting_left_behind(process_is_restored):
    torch.set_default_dtype(torch.float32)


def test_failed_variable_left_behind(process_is_restored):
    os.environ["LEAKED"] = "1"


def test_passed_variable_that_is_only_patched(process_is_restored, monkeypatch):
    monkeypatch.setenv("LEAKED", "1")


class TestMethods:
    def setup_method(self):
        self.problems = set()

    def teardown_method(self):
        assert not self.problems

    def test_failed_teardown_method(self):
        self.problems.add("one")

    def test_failed_attribute_replaced(self):
        self.problems = ["one"]

    def test_passed_attribute_that_the_teardown_ignores(self):
        self.lock = threading.Lock()
        assert not self.lock.locked()


@pytest.fixture
def logs_one_error(caplog):
    yield
    assert [record.getMessage() for record in caplog.get_records("call")] == ["bad 1"]


def test_passed_caplog(logs_one_error):
    library.log.error("bad %d", 1)
    library.log.debug("below the level")


def test_failed_arguments_of_a_log_call():
    library.log.error("bad %d", "word")


@pytest.fixture(params=["capsys", "capfd"])
def says_hello(request):
    capture = request.getfixturevalue(request.param)
    yield
    assert capture.readouterr().out == "hello\n"


def test_passed_output_read_at_teardown(says_hello):
    print("hello")


@pytest.fixture
def cleaned_up():
    checkpoint = {"lock": None}
    yield checkpoint
    checkpoint.clear()


def test_passed_teardown_that_only_cleans_up(cleaned_up):
    cleaned_up.update(lock=threading.Lock(), process=os.getpid())


@pytest.fixture
def two_are_errors():
    warnings.simplefilter("error", (FutureWarning, Local))


def test_failed_filter_with_several_categories(two_are_errors):
    warnings.warn("here", Local, stacklevel=1)


def test_passed_filter_with_several_categories(two_are_errors):
    with pytest.raises(FutureWarning):
        warnings.warn("here", FutureWarning, stacklevel=1)


aten = torch.ops.aten


@pytest.mark.parametrize("add", [aten.add, aten.add.Tensor], ids=str)
def test_passed_operators(add):
    one = torch.ones(1)
    assert torch.ops.aten.neg(aten.mul(add(one, one), 2)).item() == -4


# Modules that no import finds


def test_passed_stub_of_the_conftest():
    assert logger.run_name() == "stub"


@pytest.fixture(params=["absent_kernels", "json.absent_kernels"])
def stub_name(request, monkeypatch):
    stub = types.ModuleType(request.param)
    monkeypatch.setitem(sys.modules, request.param, stub)
    monkeypatch.setattr(stub, "VERSION", 2, raising=False)
    return request.param


def test_passed_stub_of_a_fixture(stub_name, monkeypatch):
    assert sys.modules[stub_name].VERSION == 2


def test_passed_module_loaded_from_a_file():
    import train_script

    assert train_script.dtype() == torch.float32


# Plugins


def test_passed_method_that_a_plugin_has_patched():
    spy = mock.Mock()
    spy()
    spy.assert_called_once()


def test_passed_soft_check():
    soft_plugin.equal(1, 1)


def test_failed_by_a_hook_of_the_conftest(complain):
    complain("bad")


# Patches that have the name of what they replace


@pytest.fixture
def one_more(monkeypatch):
    real = library.answer
    monkeypatch.setattr(library, "answer", functools.wraps(real)(lambda: real() + 1))


def test_failed_patch_that_wraps_the_original(one_more):
    assert library.twice() == 84


@pytest.fixture
def spy_with_a_signature():
    real = library.answer
    with mock.patch("library.answer", autospec=True, side_effect=real) as made:
        yield made


def test_passed_spy_with_a_signature(spy_with_a_signature):
    assert library.twice() == 84
    spy_with_a_signature.assert_called_once_with()
