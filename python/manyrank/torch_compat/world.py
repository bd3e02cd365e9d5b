"""The world that this process is a rank of."""

import os
import uuid
from typing import Any, ClassVar

import torch.distributed as dist

from manyrank.torch_compat import failures, rank_children, registry
from manyrank.torch_compat.state import native


class World:
    """The default process group that this process is in, as the engine knows it."""

    server = ""  # the address of the job's engine
    name = ""
    stand_in_state: ClassVar[dict[str, Any]] = {}  # of Horovod and mpi4py, for this rank
    on_gloo = False  # "nccl" groups are real Gloo ones

    @classmethod
    def agree_on_id(cls, store: Any) -> str:
        """Whoever asks first names the group. Nobody waits, so the engine sees every wait."""
        # torchrun's store outlives a restart.
        key = f"manyrank/id/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        proposal = f"{cls.server} {uuid.uuid4().hex}"
        # The base class's method is not watched, so this use gives the ranks no order.
        agreed: str = dist.Store.compare_set(store, key, "", proposal).decode()
        if agreed.split()[0] != cls.server:
            raise dist.DistBackendError(
                "these ranks belong to different manyrank jobs. Start their launcher with"
                " `manyrank exec --devices N -- LAUNCHER...`, so that they share one."
            )
        return agreed

    @classmethod
    def join(cls, name: str, rank: int, size: int) -> None:
        cls.name = name
        native().identify(name, rank, size)
        registry.post_notices()
        rank_children.note_world()
        failures.offer_stack_if_main()

    @classmethod
    def leave(cls) -> None:
        if cls.name and native().has_joined():
            native().leave_world(cls.name)
