"""Gives each iterator of a DataLoader an Epoch, and tells that of its indices and batches."""

import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

import torch

from manyrank.torch_compat.registry import Patches
from manyrank.torch_compat.state import native
from manyrank.training import hooks, optimizers
from manyrank.training.epochs import SET_EPOCH, Epoch, report_order
from manyrank.training.samplers import sampling_of

ITERATOR = "torch.utils.data.dataloader._BaseDataLoaderIter"
ATTRIBUTE = "_manyrank_epoch"
MOST_DATASETS = 32

PATCHES = Patches("the checks of training must see the samples that a loader gives")


class _Latest(threading.local):
    def __init__(self) -> None:
        self.epochs: dict[int, Epoch] = {}  # by the dataset's id, the oldest first
        # The order of the DistributedSampler that was last iterated with no loader, and the site.
        self.bare: tuple[tuple[int, ...], int] | None = None
        self.trained: tuple[int, ...] | None = None  # the last such order that a step has followed
        self.stepped: set[int] = set()  # the ids of the optimizers that have trained in that order


_latest = _Latest()


def install() -> None:
    optimizers.watch_updates(lambda *_: None, _after_step)
    PATCHES.apply()


def _begin_epoch(iterator: Any, /, loader: Any, first_iter: bool = False) -> None:
    if first_iter:  # an iterator with workers resets itself when it is created
        return
    vars(iterator).pop(ATTRIBUTE, None)
    _latest.bare = None  # the steps that follow are this loader's
    if hooks.is_watching():
        epochs, key = _latest.epochs, id(loader.dataset)
        epochs[key] = vars(iterator)[ATTRIBUTE] = Epoch(
            sampling_of(loader), epochs.pop(key, None), loader.dataset
        )
        if len(epochs) > MOST_DATASETS:
            del epochs[next(iter(epochs))]


def _note_sampler(sampler: Any, /) -> None:
    frames = [
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe())
    ]
    is_bare = "torch.utils.data.dataloader" not in frames
    if is_bare and sampler.shuffle and torch.is_grad_enabled() and hooks.is_watching():
        order = id(sampler.dataset), sampler.seed, sampler.epoch
        _latest.bare = order, native().training.site()


@hooks.never_compiled
def _after_step(optimizer: object, *_: Any) -> None:
    if _latest.bare and hooks.is_watching():
        (order, site), _latest.bare = _latest.bare, None
        order = *order, hooks.rank.optimizers  # a second training may start again
        if order != _latest.trained:
            _latest.trained, _latest.stepped = order, set()
        if id(optimizer) in _latest.stepped:
            report_order(site, SET_EPOCH)
        _latest.stepped.add(id(optimizer))


PATCHES.derive("torch.utils.data.DataLoader.__init__", hooks.calling(after=hooks.note_site))
PATCHES.derive("torch.utils.data.DistributedSampler.__init__", hooks.calling(after=hooks.note_site))
PATCHES.derive("torch.utils.data.DistributedSampler.__iter__", hooks.calling(after=_note_sampler))
PATCHES.derive(f"{ITERATOR}.__init__", hooks.calling(after=_begin_epoch))
PATCHES.derive(f"{ITERATOR}._reset", hooks.calling(after=_begin_epoch))


@PATCHES.wrap(f"{ITERATOR}._next_index")
def _note_indices(next_index: Callable[[Any], Any], iterator: Any, /) -> Any:
    indices = next_index(iterator)
    if epoch := vars(iterator).get(ATTRIBUTE):
        epoch.indices.append(indices)
    return indices


@PATCHES.wrap(f"{ITERATOR}.__next__")
def _note_batch(next_batch: Callable[[Any], Any], iterator: Any, /) -> Any:
    try:
        batch = next_batch(iterator)
    except StopIteration:
        if (epoch := vars(iterator).pop(ATTRIBUTE, None)) and hooks.is_watching():
            epoch.note_end(iterator)
        raise
    if (epoch := vars(iterator).get(ATTRIBUTE)) and hooks.is_watching():
        epoch.note_batch(batch)
    return batch
