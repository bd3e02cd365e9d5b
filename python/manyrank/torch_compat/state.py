"""What this process has installed, and which part it has in its job."""

from types import ModuleType

_native: ModuleType | None = None

# Whether this process forks the ranks of its jobs. On a real GPU, they may use real NCCL in one job
# and the fake in the next, so each rank calls installation.connect() itself. Set before importing
# torch.
ranks_connect = False
# Whether the program's own process runs the engine, as under MANYRANK_DEVICES.
hosts_job = False


def is_installed() -> bool:
    return _native is not None


def native() -> ModuleType:
    """The compiled module that links LibTorch."""
    assert _native is not None, "the virtual devices are not installed"
    return _native


def set_native(module: ModuleType) -> None:
    global _native
    _native = module
