"""CUDA graphs. torch's own Python classes stay, over a new native half."""

import itertools
import threading
import types
import weakref
from typing import Any

import torch

from manyrank.torch_compat import memory_pools
from manyrank.torch_compat.memory_log import PoolId
from manyrank.torch_compat.refusals import refusal
from manyrank.torch_compat.registry import Patches
from manyrank.torch_compat.state import native

CAPTURE_MODES = ("global", "thread_local", "relaxed")
NO_HANDLE = "its graphs are not CUDA's, so they have no handle and no nodes to inspect"
NO_CONDITIONS = "its graphs have no conditional nodes"

PATCHES = Patches("a graph must record the virtual devices' ops")

_graph_numbers = itertools.count(1)
_capturing = threading.local()
# A pool lives for as long as one of its graphs does.
_pools: weakref.WeakValueDictionary[PoolId, Any] = weakref.WeakValueDictionary()


class NativeGraph:
    """Stands for torch._C._CUDAGraph. The three capture modes are alike here."""

    _graph: Any
    _pool_id: PoolId | None
    _pool: Any
    _has_graph_exec: bool

    def __new__(cls, keep_graph: bool = False, num_rng_states: int = 0) -> "NativeGraph":
        graph = super().__new__(cls)
        NativeGraph.reset(graph)
        return graph

    def __init__(self, keep_graph: bool = False, num_rng_states: int = 0) -> None:
        pass

    def reset(self) -> None:
        self._graph, self._pool_id, self._pool = native().CudaGraph(), None, None
        self._has_graph_exec = False

    def register_generator_state(self, generator: torch.Generator) -> None:
        self._graph.add_generator(generator)

    def capture_begin(self, pool: PoolId | None = None, capture_error_mode: str = "global") -> None:
        if capture_error_mode not in CAPTURE_MODES:
            raise RuntimeError(
                "Unknown capture error mode. Expected `global`, `thread_local`, or `relaxed`, "
                f"got {capture_error_mode}"
            )
        torch.cuda.init()
        pool_id = pool if pool and any(pool) else (next(_graph_numbers), 0)
        own = _pools.setdefault(pool_id, native().GraphPool())
        self._graph.begin_capture(own)
        self._pool_id, self._pool = pool_id, own
        _capturing.graph = self

    def capture_end(self) -> None:
        _capturing.graph = None
        self._graph.end_capture()

    capture_end_pre = capture_end

    @staticmethod
    def get_currently_capturing_graph() -> Any:
        if not _is_capturing() or getattr(_capturing, "graph", None) is None:
            raise RuntimeError("The current stream is not currently capturing.")
        return _capturing.graph

    def capture_end_post(self) -> None:
        pass

    def instantiate(self) -> None:
        if not self._graph.is_captured():
            raise RuntimeError("capture_end() must have been called before calling instantiate")
        self._has_graph_exec = True

    def replay(self) -> None:
        self._graph.replay()

    def pool(self) -> PoolId:
        if self._pool_id is None or not self._graph.is_captured():
            raise RuntimeError("Called CUDAGraph::pool() without a preceding successful capture.")
        return self._pool_id

    def pools(self) -> list[PoolId]:
        return [NativeGraph.pool(self)]

    def _retain_pool(self, pool: PoolId) -> None:
        """All that a capture allocates comes from the graph's own pool, whatever its label."""

    def _get_rng_state_buffers(self) -> list[torch.Tensor]:
        return []

    def enable_debug_mode(self) -> None:
        pass

    debug_dump = refusal("CUDAGraph.debug_dump", NO_HANDLE)
    raw_cuda_graph = refusal("CUDAGraph.raw_cuda_graph", NO_HANDLE)
    raw_cuda_graph_exec = refusal("CUDAGraph.raw_cuda_graph_exec", NO_HANDLE)
    set_raw_cuda_graph_exec = refusal("CUDAGraph.set_raw_cuda_graph_exec", NO_HANDLE)
    begin_capture_to_if_node = refusal("CUDAGraph.begin_capture_to_if_node", NO_CONDITIONS)
    begin_capture_to_while_node = refusal("CUDAGraph.begin_capture_to_while_node", NO_CONDITIONS)


def _over_native_graph(original: type) -> type:
    """A copy of torch's class with another base. A compiled base cannot be swapped in place."""
    members = {
        name: member
        for name, member in vars(original).items()
        if name not in ("__dict__", "__weakref__", "debug_dump")
    }
    copy = type(original.__name__, (NativeGraph,), members)
    # All methods of a class share the cell from which super() learns that class.
    for member in members.values():
        if isinstance(member, types.FunctionType) and "__class__" in member.__code__.co_freevars:
            cells = dict(zip(member.__code__.co_freevars, member.__closure__ or (), strict=True))
            cells["__class__"].cell_contents = copy
    return copy


def _is_capturing() -> bool:
    return bool(native().is_capturing())


PATCHES.derive("torch.cuda.CUDAGraph", _over_native_graph, also="torch.cuda.graphs.CUDAGraph")
PATCHES.replace("torch.cuda.graphs._graph_pool_handle", memory_pools.new_id)
PATCHES.replace("torch.cuda.graphs._cuda_isCurrentStreamCapturing", _is_capturing)
PATCHES.add("torch._C._cuda_isCurrentStreamCapturing", _is_capturing)
PATCHES.add("torch._C._host_emptyCache", lambda: None)
PATCHES.replace("torch.cuda.graph_annotations.is_available", lambda: False, since=(2, 14))
PATCHES.replace(
    "torch.cuda._graph_annotations._is_tools_id_unavailable", lambda: True, since=(2, 14)
)
