"""Marked tests that have no unmarked twin. Each name begins with the way that it must end."""

import logging
import os
import random
import subprocess
import sys
import threading
from unittest import mock

import library
import pytest
import soft_plugin
import torch
import torch.distributed as dist
from library import DEVICE, FOLDER
from torch.utils.flop_counter import FlopCounterMode

two = pytest.mark.manyrank(2)


def gathered(value):
    dist.all_gather_object(values := [None, None], value)
    return values


def test_passed_unmarked_test_that_seeds():
    assert torch.manual_seed(0).initial_seed() == 0
    random.seed(0)


@pytest.fixture
def drawn():
    return torch.rand(1), random.random()


@two
def test_passed_ranks_differ_unless_a_fixture_seeds(drawn):
    for value in (torch.rand(1).item(), random.random()):
        assert len(set(gathered(value))) == 2


@pytest.fixture
def seeded():
    torch.manual_seed(7)


@two
def test_passed_device_is_seeded(seeded):
    first = torch.rand(4, device="cuda")
    torch.manual_seed(7)
    assert first.equal(torch.rand(4, device="cuda"))


@pytest.fixture
def model(tmp_path):
    made = torch.nn.Linear(2, 2)
    yield made
    assert not list(tmp_path.iterdir())


@two
def test_passed_fixture_moved_to_a_device(model, rank):
    replica = torch.nn.parallel.DistributedDataParallel(model.cuda())
    replica(torch.full((2,), rank + 1.0, device="cuda")).sum().backward()
    assert model.weight.grad.unique().tolist() == [1.5]


@two
def test_failed_skip_beside_a_failure(rank):
    assert rank == 0
    pytest.skip()


@two
def test_failed_abrupt_exit():
    os._exit(0)


@two
def test_failed_pytest_exit():
    pytest.exit("enough", returncode=0)


@pytest.mark.manyrank(3, finds="collective-mismatch")
def test_failed_assertion_beside_the_expected_error(rank):
    pair = dist.new_group([0, 1])
    assert rank != 2
    dist.all_reduce(torch.ones(rank + 1, device="cuda"), group=pair)


@pytest.mark.manyrank(2, finds="overflow")
def test_failed_assertion_after_the_expected_warning():
    dist.all_reduce(x := torch.tensor([3e38], device="cuda"))
    assert x.isfinite().item()


@pytest.mark.manyrank(2, finds="deadlock")
def test_skipped_rank_is_not_the_expected_deadlock(rank):
    dist.barrier() if rank else pytest.skip()


@pytest.mark.manyrank(2, finds="out-of-memory", memory="1MiB")
def test_passed_exception_of_the_expected_error():
    torch.empty(1 << 24, device="cuda")


@pytest.fixture
def errors():
    found = []
    yield found
    assert not found


@two
def test_failed_change_on_one_rank(errors, rank):
    errors += ["bad"] * rank


@two
def test_refused_different_changes(errors, rank):
    errors.append(rank)


@two
def test_refused_change_that_cannot_come_back(errors):
    errors.append(threading.Lock())


@pytest.fixture(params=["caplog", "capsys", "request", "record_property", "subtests"])
def wrapped(request):
    return {"inside": request.getfixturevalue(request.param)}


@two
def test_refused_object_of_pytest(wrapped):
    assert wrapped


@two
@pytest.mark.xfail
def test_refused_despite_xfail(capsys):
    assert capsys


@pytest.fixture
def records():
    found, handler = [], logging.Handler()
    handler.emit = found.append
    library.log.addHandler(handler)
    yield found
    library.log.removeHandler(handler)


@two
def test_refused_log_handler(records):
    library.log.error("bad")
    assert not records


@pytest.fixture
def counting():
    with FlopCounterMode(display=False):
        yield


@two
def test_refused_dispatch_mode(counting):
    assert torch.ones(1)


@pytest.fixture
def locked(monkeypatch):
    monkeypatch.setattr(library, "MODE", threading.Lock())


@two
def test_refused_patch(locked):
    assert library.MODE == "lax"


@pytest.fixture
def clock():
    with mock.patch("time.ctime") as made:
        yield made


@pytest.mark.manyrank(2, threads=True)
def test_refused_mock_that_threads_would_share(clock):
    clock.assert_not_called()


@pytest.fixture
def job(tmp_path):
    made = {"folder": tmp_path}
    yield made
    subprocess.check_call(["rmdir", made["folder"]])


@two
def test_passed_teardown_that_runs_a_command(job, rank):
    job["rank"] = rank
    assert gathered(job["rank"]) == [0, 1]


@two
def test_passed_library_keeps_its_own_values(rank):
    assert (DEVICE.type, FOLDER.name) == ("cpu", "none")
    assert (library.DEVICE.type, library.FOLDER.name) == ("cuda", str(rank))


@two
def test_passed_unused_module_is_not_imported():
    assert "train_script" not in sys.modules


@two
def test_refused_soft_check(rank):
    soft_plugin.equal(rank, 0)
