"""ProcessGroupNCCL.Options, and how a backend keeps them."""

import pickle
from collections.abc import Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

from manyrank.torch_compat.refusals import NO_GPU, refusal

NCCL_TIMEOUT = timedelta(minutes=10)
NCCL_CONFIG_UNDEF_INT = -(2**31)


class NCCLConfig(SimpleNamespace):
    """Its fields tune NCCL's speed. They can be set and read, and have no effect."""

    blocking = cga_cluster_size = min_ctas = max_ctas = split_share = NCCL_CONFIG_UNDEF_INT
    traffic_class = collnet_enable = cta_policy = nvls_ctas = NCCL_CONFIG_UNDEF_INT
    nvls_host_mode = host_cft_mode = max_p2p_peers = NCCL_CONFIG_UNDEF_INT
    net_name = comm_name = None
    unsafe_get_ptr = refusal("ProcessGroupNCCL.NCCLConfig.unsafe_get_ptr", NO_GPU)


class Options:
    """Only the timeout, the group's name, its ranks and nccl2's `lazy_init` have an effect."""

    group_desc = ""
    split_color = -2  # as in PyTorch: none has been chosen
    enable_reconfigure = lazy_init = use_pg_for_symm_mem_rendezvous = False
    encryption_psk = None

    def __init__(self, is_high_priority_stream: bool = False) -> None:
        self.is_high_priority_stream = is_high_priority_stream
        self.backend = "nccl"
        self.config = NCCLConfig()
        self.global_ranks_in_group: Sequence[int] = []
        self.group_name = ""
        self.split_from: Any = None
        self._timeout = NCCL_TIMEOUT

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy belongs to no backend."""
        return Options, (), vars(self) | {"_timeout": self._timeout, "split_from": None}


class BackendOptions(Options):
    """`backend.options`. Setting `_timeout` changes the backend's."""

    __slots__ = ("_base",)

    def __init__(self, backend: Any) -> None:
        self._base = backend._base_options
        kept = pickle.loads(backend._other_options) if backend._other_options else Options()
        vars(self).update(vars(kept))
        self.group_name, self.global_ranks_in_group = backend._name_and_ranks

    @property
    def _timeout(self) -> Any:
        return self._base._timeout

    @_timeout.setter
    def _timeout(self, timeout: timedelta) -> None:
        self._base._timeout = timeout


def keep_options(backend: Any, options: Options) -> None:
    """In C++, since a backend outlives its Python object."""
    backend._other_options = pickle.dumps(options)
