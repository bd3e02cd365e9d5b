"""torch.cuda.memory's history and snapshots, which PyTorch's memory viewer opens."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from manyrank.torch_compat import memory_watch
from manyrank.torch_compat.memory_log import (
    CONTEXTS,
    NO_POOL,
    Block,
    Entry,
    Frames,
    MemoryLog,
    Recording,
)
from manyrank.torch_compat.registry import Patches

# Memory that the allocator counts, but that the log was not shown, is one block with this stack.
UNSEEN_FRAME = {"filename": "<manyrank>", "line": 0, "name": "held by C++ code or another thread"}
# That block lies above all real addresses, with room for each device's.
UNSEEN_ADDRESS = 1 << 48
LARGEST_DEVICE = 1 << 40

PATCHES = Patches("the virtual devices' allocator keeps no history")


def _record(
    enabled: str | None,
    context: str | None,
    stacks: str,
    max_entries: int,
    clear_history: bool = False,
    compile_context: bool = False,
    global_record_annotations: bool = False,
    skip_actions: Sequence[str] = (),
    record_pinned_host_memory: bool = False,
    record_cuda: bool = True,
) -> None:
    for name, value, choices in (
        ("enabled", enabled, (None, "state", "all")),
        ("context", context, CONTEXTS),
        ("stacks", stacks, ("python", "all")),
    ):
        if value not in choices:
            raise RuntimeError(f"expected {name} to be one of {choices}, not {value!r}")
    torch.cuda.init()
    recording = Recording()
    if enabled and record_cuda:
        memory_watch.note_reachable()
        recording = Recording(enabled, context, max(max_entries, 1), tuple(skip_actions))
    MemoryLog.of_this_rank().record(recording, clear_history)
    memory_watch.update()


def _record_legacy(
    enabled: bool,
    has_stacks: bool,
    max_entries: int,
    has_stacks_in_trace: bool,
    has_cpp_stacks: bool,
    *rest: Any,
) -> None:
    context = "all" if has_stacks_in_trace else "state" if has_stacks else None
    _record("all" if enabled else None, context, "python", max_entries, *rest)


def _unseen_blocks(seen: list[Block]) -> list[Block]:
    blocks = []
    for device in range(torch.cuda.device_count()):
        known = sum(block.size for block in seen if block.device == device)
        if (rest := torch.cuda.memory_allocated(device) - known) > 0:
            address = UNSEEN_ADDRESS + device * LARGEST_DEVICE
            blocks.append(Block(device, address, rest, frames=[UNSEEN_FRAME]))
    return blocks


def _snapshot(request: tuple[Any, ...] | None = None) -> Entry:
    """`request` has the two numbers of a pool's id, and may then say whether to include traces."""
    pool, has_traces = (request[:2], all(request[2:])) if request else (NO_POOL, True)
    log = MemoryLog.of_this_rank()
    if pool == NO_POOL:
        memory_watch.note_reachable()
        blocks = log.blocks()
        blocks += _unseen_blocks(blocks)
    else:
        blocks = [block for block in log.blocks() if block.pool == pool]
    devices = range(torch.cuda.device_count())
    return {
        "segments": [block.as_segment() for block in blocks],
        "device_traces": [log.trace(device) if has_traces else [] for device in devices],
        "allocator_settings": {},
        "external_annotations": [],
    }


def _observe_out_of_memory(observer: Callable[[int, int, int, int], object]) -> None:
    MemoryLog.of_this_rank().oom_observers.append(observer)
    memory_watch.update()


def _set_metadata(text: str) -> None:
    MemoryLog.of_this_rank().metadata = text


def _annotate(address: int, text: str) -> None:
    log = MemoryLog.of_this_rank()
    if log.recording.enabled:
        log.annotate(address, text)


def _allocation_stack(address: int) -> Frames | None:
    block = MemoryLog.of_this_rank().block_at(address)
    return block.frames if block and block.frames else None


PATCHES.add("torch._C._cuda_record_memory_history", _record)
PATCHES.add("torch._C._cuda_record_memory_history_legacy", _record_legacy)
PATCHES.add("torch._C._cuda_memorySnapshot", _snapshot)
PATCHES.add(
    "torch._C._cuda_isHistoryEnabled", lambda: bool(MemoryLog.of_this_rank().recording.enabled)
)
PATCHES.add(
    "torch._C._cuda_attach_out_of_memory_observer", _observe_out_of_memory, "_dynamo/trace_rules.py"
)
PATCHES.add("torch._C._cuda_setMemoryMetadata", _set_metadata)
PATCHES.add("torch._C._cuda_getMemoryMetadata", lambda: MemoryLog.of_this_rank().metadata)
PATCHES.add("torch._C._cuda_memoryMetadataSupported", lambda: True, since=(2, 14))
PATCHES.add("torch._C._cuda_annotateMemory", _annotate, since=(2, 14))
PATCHES.add("torch._C._cuda_allocationTraceback", _allocation_stack, since=(2, 14))
