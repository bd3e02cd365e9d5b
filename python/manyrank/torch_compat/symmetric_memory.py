"""A backend for symmetric memory can be chosen, which allocates nothing. Using it is refused."""

from types import SimpleNamespace

import torch

from manyrank.torch_compat.refusals import refusal
from manyrank.torch_compat.registry import Patches

CLASS = "torch._C._distributed_c10d._SymmetricMemory"
BACKENDS = ("CUDA", "NCCL", "NVSHMEM")
NO_PEER_MEMORY = "a rank cannot map another rank's memory. Use the collectives of torch.distributed"

PATCHES = Patches("symmetric memory needs real GPUs")

_chosen = SimpleNamespace(backend="CUDA")


def _set_backend(name: str) -> None:
    if name not in BACKENDS:
        raise RuntimeError(f"SymmetricMemory does not find allocation backend {name}")
    _chosen.backend = name


def _get_backend(device: torch.device) -> str | None:
    return _chosen.backend if device.type == "cuda" else None


PATCHES.replace(f"{CLASS}.set_backend", staticmethod(_set_backend))
PATCHES.replace(f"{CLASS}.get_backend", staticmethod(_get_backend))
PATCHES.replace(f"{CLASS}.has_multicast_support", staticmethod(lambda kind, index: False))
for _name in ("empty_strided_p2p", "get_mempool_allocator", "rendezvous"):
    PATCHES.replace(f"{CLASS}.{_name}", staticmethod(refusal("symmetric memory", NO_PEER_MEMORY)))
