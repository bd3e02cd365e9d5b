"""Compares manyrank with the host code of a real libnccl, which runs here without a GPU."""
