"""Says which ranks should hold copies of an optimizer's tensor, and which of its shards."""

import functools
import itertools
import re
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from manyrank.torch_compat.state import native
from manyrank.training import ddp, hooks, optimizers
from manyrank.training.modules import walk
from manyrank.training.owners import Owner
from manyrank.training.subjects import Subject, own_part

# Tensor parallelism leaves these whole, unless the class says otherwise.
WHOLE_LAYERS = re.compile(r"(?!.*(Parallel|Shard|Split|Dist|TP|Gated|Group)).*(Layer|RMS)Norm")
HEADS = re.compile(r"(^|\.)(lm_head|head|output_layer|unembed\w*)\.weight$|embed")
# Megatron, DeepSpeed, FairScale and FastMoE mark the tensors that are a rank's own.
OWN_MARKS = ("tensor_model_parallel", "model_parallel", "expert", "is_expert", "dp_comm", "ds_id")


class Copies:
    """Works in two stages, since only the end of the first step shows how the ranks cooperate."""

    def __init__(self, tensor: Tensor, owner: Owner | None, place: int, is_adapted: bool) -> None:
        self.subject = Subject(owner.name if owner else f"the optimizer's tensor {place + 1}")
        self.ddp = ddp.record_of(owner.ddp()) if owner and owner.ddp else None
        self._is_own = False  # a shard, or otherwise known to differ
        self._is_added = False  # to a module that DDP had wrapped by then
        self._tie = ""  # what the ends of a pipeline would both call it, if it is a tied embedding
        self._expert = 0, 0  # its first values, and the line that has drawn them
        self._may_be_shard = owner is None and tensor.dim() > 0
        is_input = owner is None and not isinstance(tensor, nn.Parameter) and tensor.numel() > 1
        # It is fitted to the rank's own samples, so an equal start does not make it a copy.
        self._is_fitted = is_input or is_adapted
        is_random = native().training.looks_random(own_part(tensor))
        if hasattr(tensor, "_local_tensor") and hasattr(tensor, "device_mesh"):
            self._read_placements(tensor, is_random)
        elif getattr(tensor, "_fsdp_flattened", False) or hasattr(tensor, "_is_flat_param"):
            self._is_own = True
            self.subject.partners = _fsdp_ranks(owner)
        elif self.ddp and self.ddp.manages(tensor):
            self._is_own = self.ddp.is_local
            self.subject.replicas = 0 if self.ddp.is_local else self.ddp.ranks
            self.subject.remark = self.ddp.remark_on(tensor)
        else:
            self._guess(tensor, owner, is_random)

    def compare_expert(self, tensor: Tensor, placement: Any) -> None:
        """An expert is the rank's own if a step makes it differ from the other ranks'."""
        values, site = self._expert
        if site and placement.team and not placement.is_stage:
            name, training = self.subject.name, native().training
            key = hooks.next_key(f"expert {placement.team} {re.sub('[0-9]+', '', name)}")
            after = training.digest(tensor)
            training.send_shard(
                key, name, placement.team, placement.cohort, values, True, site, after
            )

    def settle(self, placement: Any) -> Subject:
        subject = self.subject
        if self._is_own or subject.replicas or (self._may_be_shard and placement.moves_shards):
            subject.may_be_copy = False
            return subject
        subject.peers = next(iter(placement.peers), 0)
        if placement.is_stage and self._tie:
            subject.alias = self._tie
            subject.cohort = subject.peers = placement.cohort
            subject.may_be_copy = False
        elif placement.is_stage or self._is_fitted or not _are_calls_seen():
            subject.may_be_copy = False
        elif self._is_added and self.ddp and subject.peers:
            subject.replicas = hooks.digest_of(self.ddp.ranks, placement.cohort)
        else:
            subject.cohort = placement.cohort if subject.is_splittable else hooks.digest_of()
        return subject

    def _read_placements(self, tensor: Any, is_random: bool) -> None:
        subject, mesh = self.subject, tensor.device_mesh
        self._is_own = True
        if (coordinates := mesh.get_coordinate()) is None:
            return
        pairs = zip(tensor.placements, coordinates, strict=True)
        place = hooks.digest_of(*(at for placement, at in pairs if not placement.is_replicate()))
        subject.partners = _ranks_of(mesh)
        subject.replicas = hooks.digest_of(subject.partners, place)
        # The experts of an upcycled model start as copies of one layer.
        if is_random and "expert" not in subject.name.lower():
            key = hooks.next_key(f"shard {subject.partners} {subject.name}")
            training, shard = native().training, own_part(tensor)
            values, site = training.digest(shard), training.drawn_at(shard, False)
            training.send_shard(
                key, subject.name, subject.partners, place, values, tensor.is_cuda, site, 0
            )

    def _guess(self, tensor: Tensor, owner: Owner | None, is_random: bool) -> None:
        subject = self.subject
        is_ignored = bool(self.ddp and self.ddp.ignores(tensor))
        is_marked = any(vars(tensor).get(mark) not in (None, False) for mark in OWN_MARKS)
        self._is_own = is_ignored or is_marked or not tensor.is_cuda
        is_expert = "expert" in subject.name.lower()
        is_whole = tensor.dim() == 0 or bool(
            owner and WHOLE_LAYERS.match(type(owner.module()).__name__)
        )
        subject.is_splittable = is_expert or not is_whole
        subject.may_be_copy = is_random and not is_expert
        # The experts of an upcycled model are copies of one layer, and were not drawn in place.
        if is_expert and is_random:
            self._expert = (
                native().training.digest(tensor),
                native().training.drawn_at(tensor, True),
            )
        if (
            is_random
            and owner
            and (isinstance(owner.module(), nn.Embedding) or HEADS.search(owner.name))
        ):
            self._tie = f"tied {list(tensor.shape)}"
        self._is_added = bool(self.ddp and self.ddp.ranks) and not is_expert
        if self.ddp:
            subject.remark = self.ddp.remark_on(tensor)
        elif ddp.is_in_use():
            subject.remark = "it is in no module that DDP wraps"


def compare_hand_split(weights: Iterable[Tensor], settled: list[Subject], placement: Any) -> None:
    """Ranks that split layers, and have one input and equal weights after a step, do equal work.

    `weights` are all of the model's, the frozen ones too.
    """
    name = next((subject.name for subject in settled if subject.may_be_copy), "")
    if placement.splits_layers and name and not any(subject.partners for subject in settled):
        training = native().training
        digests = [training.digest(own_part(weight)) for weight in weights]
        values = hooks.digest_of(training.first_input(), *digests) if all(digests) else 0
        key = hooks.next_key(f"split {placement.team} {name}")
        training.send_shard(key, name, placement.team, placement.cohort, values, True, 0, 0)


def is_inner_loop(optimizer: Optimizer, tensors: list[Tensor]) -> bool:
    """Whether it steps a clone of the weights that an older optimizer trains, as in MAML."""
    older = itertools.takewhile(lambda one: one is not optimizer, optimizers.alive())
    groups = (group for one in older for group in vars(one).get("param_groups", ()))
    own, digest = set(map(id, tensors)), native().training.digest
    originals = [
        one
        for group in groups
        for one in group["params"]
        if type(one) is nn.Parameter and id(one) not in own
    ]

    @functools.cache
    def digests_of(shape: tuple[int, ...]) -> set[int]:
        return {digest(one) for one in originals if one.shape == shape} - {0}

    return all(
        digests_of(one.shape) and digest(own_part(one)) in digests_of(one.shape) for one in tensors
    )


def has_own_gathers(root: nn.Module) -> bool:
    """Whether the model gathers its parameters or statistics, which splits no layer."""
    kinds = {type(module) for _, module, _ in walk(root)}
    names = {base.__name__ for kind in kinds for base in kind.__mro__}
    return bool(names & {"FSDPModule", "FullyShardedDataParallel", "SyncBatchNorm"})


def _are_calls_seen() -> bool:
    return not dist.is_initialized() or "nccl" in dist.get_backend_config()


@functools.lru_cache(maxsize=64)
def _ranks_of(mesh: Any) -> int:
    return hooks.digest_of(*mesh.mesh.flatten().tolist())


def _fsdp_ranks(owner: Owner | None) -> int:
    root = owner and owner.root()
    for _, module, _ in walk(root) if root is not None else ():
        if type(module).__name__ == "FullyShardedDataParallel" and dist.is_initialized():
            return hooks.digest_of(*dist.get_process_group_ranks(module.process_group))
    return 0
