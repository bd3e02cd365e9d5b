"""Run distributed PyTorch on N virtual GPUs. Importing this package changes nothing."""

from manyrank.parity import record

__all__ = ["record"]
