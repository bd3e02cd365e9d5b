"""How the checks of training fit into a process: threads, lifetimes and hash seeds."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel as DDP
from training_toys import clean, slow, train

import manyrank
from corpus.toys import network


@slow
def test_ranks_that_are_threads_are_checked_too():
    def body(rank):
        model = DDP(network())
        train(model.module)

    with pytest.warns(manyrank.FindingWarning, match="forward was not called in this step"):
        manyrank.run(body, 2, threads=True)


@clean
def test_the_checks_keep_nothing_alive_and_leave_no_trace_in_a_copy():
    model = DDP(network())
    optimizer = train(model)
    torch.save([model, optimizer], io.BytesIO())
    assert b"manyrank" not in pickle.dumps(copy.deepcopy(optimizer))
    assert not weakref.getweakrefs(model.module[0].weight)
    del model, optimizer
    gc.collect()
    assert torch.cuda.memory_allocated() == 0


@slow
@clean
def test_a_copy_of_the_model_is_freed_while_the_optimizer_lives():
    model = DDP(network())
    reference = copy.deepcopy(model.module)
    optimizer = train(model)
    before = torch.cuda.memory_allocated()
    del reference
    gc.collect()
    assert before - torch.cuda.memory_allocated() == 4 * 512  # one smallest block for each tensor
    train(model, optimizer=optimizer)


@slow
def test_explored_ranks_differ_in_their_hash_seed_and_a_replay_has_the_same(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    hashes = manyrank.run(lambda rank: hash("text"), 3, explore=2)
    assert len(set(hashes)) == 3
    assert manyrank.run(lambda rank: hash("text"), 3, serial=True, seed=1) == hashes
    monkeypatch.setenv("PYTHONHASHSEED", "0")
    assert len(set(manyrank.run(lambda rank: hash("text"), 3, explore=2))) == 1
