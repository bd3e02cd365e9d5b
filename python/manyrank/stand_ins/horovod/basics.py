"""Starting and stopping, a rank's place, and compression."""

from typing import Any

import torch
from torch import Tensor

from manyrank.stand_ins.horovod.session import Session, current
from manyrank.torch_compat.state import is_installed
from manyrank.torch_compat.world import World


class Missing(NotImplementedError, AttributeError):
    def __init__(self, what: str) -> None:
        super().__init__(f"manyrank's stand-in for Horovod has no {what}")


def init(comm: Any = None, process_sets: Any = None) -> None:
    if comm or process_sets:
        raise Missing("process sets or MPI communicators")
    if not is_installed():
        raise RuntimeError("manyrank's stand-in for Horovod works only with its virtual devices")
    state = World.stand_in_state
    if not is_initialized():
        state["horovod inits"] = state.get("horovod inits", 0) + 1
        state["horovod"] = Session(state["horovod inits"])


def shutdown() -> None:
    if is_initialized():
        World.stand_in_state.pop("horovod").close()


def is_initialized() -> bool:
    return "horovod" in World.stand_in_state


def rank() -> int:
    return current().rank


def size() -> int:
    return current().size


def local_rank() -> int:
    nodes = current().nodes
    return nodes[: rank()].count(nodes[rank()])


def local_size() -> int:
    return current().nodes.count(current().nodes[rank()])


def _nodes_across() -> list[int]:
    nodes = current().nodes
    return [node for node in dict.fromkeys(nodes) if nodes.count(node) > local_rank()]


def cross_rank() -> int:
    return _nodes_across().index(current().nodes[rank()])


def cross_size() -> int:
    return len(_nodes_across())


def is_homogeneous() -> bool:
    return len(set(map(current().nodes.count, current().nodes))) == 1


class _GlobalProcessSet:
    process_set_id = 0
    rank, size = staticmethod(rank), staticmethod(size)

    @property
    def ranks(self) -> list[int]:
        return list(range(size()))

    def included(self) -> bool:
        return True


global_process_set = _GlobalProcessSet()


class Compression:
    class none:
        @staticmethod
        def compress(tensor: Tensor) -> tuple[Tensor, None]:
            return tensor, None

        @staticmethod
        def decompress(tensor: Tensor, ctx: None) -> Tensor:
            return tensor

    class fp16:
        @staticmethod
        def compress(tensor: Tensor) -> tuple[Tensor, torch.dtype]:
            return tensor.half() if tensor.is_floating_point() else tensor, tensor.dtype

        @staticmethod
        def decompress(tensor: Tensor, ctx: torch.dtype) -> Tensor:
            return tensor.to(ctx)
