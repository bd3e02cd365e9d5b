"""One rank's blocks of device memory and their history, in the format of PyTorch's snapshots.

Each block is shown as a segment of its own, so the cache does not appear.
"""

import sys
import time
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from manyrank.torch_compat.state import native
from manyrank.torch_compat.world import World

PoolId = tuple[int, int]
Frames = list[dict[str, Any]]
Entry = dict[str, Any]

NO_POOL: PoolId = (0, 0)
BLOCK_ROUNDING = 512
LARGEST_SMALL_BLOCK = 1 << 20
# The values of _record_memory_history's `context`. Each keeps the stacks of those before it too.
CONTEXTS = (None, "state", "alloc", "all")

# The code that runs between a program's op and this module.
_INNER_FILES = (
    str(Path(__file__).parent),
    *(str(Path(torch.__file__).parent / name) for name in ("_compile.py", "_dynamo/eval_frame.py")),
)


@dataclass
class Block:
    device: int
    address: int
    requested: int
    stream: int = 0
    pool: PoolId = NO_POOL
    frames: Frames = field(default_factory=list)
    size: int = field(init=False)

    def __post_init__(self) -> None:
        rounded = -(-self.requested // BLOCK_ROUNDING) * BLOCK_ROUNDING
        self.size = native().allocated_size(self.address) or rounded

    def as_segment(self) -> Entry:
        common = {"address": self.address, "requested_size": self.requested}
        block = common | {"size": self.size, "state": "active_allocated", "frames": self.frames}
        return common | {
            "device": self.device,
            "total_size": self.size,
            "allocated_size": self.size,
            "active_size": self.size,
            "stream": self.stream,
            "segment_type": "small" if self.size <= LARGEST_SMALL_BLOCK else "large",
            "segment_pool_id": self.pool,
            "is_expandable": False,
            "frames": self.frames,
            "blocks": [block],
        }


@dataclass(frozen=True)
class Recording:
    """The arguments of _record_memory_history."""

    enabled: str | None = None  # "state" keeps the blocks' stacks, and "all" a trace too
    context: str | None = None
    max_entries: int = 1
    skip_actions: tuple[str, ...] = ()


class MemoryLog:
    """It knows only the storages that it is shown, and learns by itself when they are freed."""

    def __init__(self) -> None:
        self.recording = Recording()
        self.metadata = ""  # goes into every entry of the trace
        self.oom_observers: list[Callable[[int, int, int, int], object]] = []
        # Both are by the id of a storage. PyTorch keeps that object for as long as its bytes.
        self._blocks: dict[int, Block] = {}
        self._references: dict[int, weakref.ref[Any]] = {}
        self._traces: dict[int, deque[Entry]] = {}

    @staticmethod
    def of_this_rank() -> "MemoryLog":
        if "memory log" not in World.stand_in_state:
            World.stand_in_state["memory log"] = MemoryLog()
        log: MemoryLog = World.stand_in_state["memory log"]
        return log

    def record(self, recording: Recording, clear_history: bool) -> None:
        self.recording = recording
        kept = {} if clear_history or not recording.enabled else self._traces
        self._traces = {key: deque(trace, recording.max_entries) for key, trace in kept.items()}

    def note_existing(self, storage: torch.UntypedStorage) -> None:
        """For a storage that was allocated at some earlier time."""
        if id(storage) in self._references:
            self.note_result(storage, NO_POOL)
        else:
            self._follow(storage)

    def note_result(self, storage: torch.UntypedStorage, pool: PoolId) -> None:
        """For a storage that has just been allocated or resized, unless it is known as it is."""
        if old := self._blocks.get(id(storage)):
            if (old.address, old.requested) == (storage.data_ptr(), storage.nbytes()):
                return
            self._free(id(storage))
        if block := self._follow(storage):
            block.stream = torch._C._accelerator_getStream(block.device).stream_id
            block.pool, block.frames = pool, self._frames("state")
            frames = block.frames if self._keeps_stacks("alloc") else []
            self._trace("segment_alloc", block, frames, size=block.size)
            self._trace("alloc", block, frames)

    def note_out_of_memory(self, device: int, size: int) -> None:
        free, total = torch.cuda.mem_get_info(device)
        self._trace("oom", Block(device, 0, size), self._frames("alloc"), device_free=free)
        for observe in self.oom_observers:
            observe(device, size, total, free)

    def annotate(self, address: int, text: str) -> None:
        if (block := self.block_at(address)) is None:
            raise RuntimeError(f"no block of device memory begins at {address:#x}")
        self._trace("annotate", block, self._frames("alloc"), user_metadata=text)

    def block_at(self, address: int) -> Block | None:
        return next((block for block in self.blocks() if block.address == address), None)

    def blocks(self) -> list[Block]:
        """Storages that share their bytes, as through DLPack, give one block."""
        unique = {block.address: block for block in reversed(self._blocks.copy().values())}
        return [unique[address] for address in sorted(unique)]

    def trace(self, device: int) -> list[Entry]:
        return list(self._traces.get(device, ()))

    def _follow(self, storage: torch.UntypedStorage) -> Block | None:
        key = id(storage)
        if key not in self._references:
            self._references[key] = weakref.ref(storage, lambda _: self._forget(key))
        if storage.nbytes() and storage.data_ptr():
            self._blocks[key] = Block(storage.device.index, storage.data_ptr(), storage.nbytes())
        return self._blocks.get(key)

    def _forget(self, key: int) -> None:
        del self._references[key]
        self._free(key)

    def _free(self, key: int) -> None:
        block = self._blocks.pop(key, None)
        if block and self.recording.enabled == "all":
            frames = self._frames("all")
            self._trace("free_requested", block, frames)
            self._trace("free_completed", block, frames)
            self._trace("segment_free", block, frames, size=block.size)

    def _trace(self, action: str, block: Block, frames: Frames, **fields: object) -> None:
        if self.recording.enabled != "all" or action in self.recording.skip_actions:
            return
        entry = {
            "action": action,
            "addr": block.address,
            "size": block.requested,
            "stream": block.stream,
            "pool_id": block.pool,
            "time_us": time.time_ns() // 1000,
            "user_metadata": self.metadata,
            "frames": frames,
        }
        trace = self._traces.setdefault(block.device, deque(maxlen=self.recording.max_entries))
        trace.append(entry | fields)

    def _keeps_stacks(self, context: str) -> bool:
        return CONTEXTS.index(self.recording.context) >= CONTEXTS.index(context)

    def _frames(self, context: str) -> Frames:
        """The caller's stack, innermost first, if the recording has asked for such stacks."""
        frames: Frames = []
        frame = sys._getframe() if self._keeps_stacks(context) else None
        while frame:
            file, name = frame.f_code.co_filename, frame.f_code.co_name
            if frames or not file.startswith(_INNER_FILES):
                frames.append({"filename": file, "line": frame.f_lineno or 0, "name": name})
            frame = frame.f_back
        return frames
