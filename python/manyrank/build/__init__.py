"""Compiles the part of manyrank that links LibTorch, for the torch that is installed."""
