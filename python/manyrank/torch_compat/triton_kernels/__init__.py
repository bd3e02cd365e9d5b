"""Runs Triton kernels on the virtual devices, with Triton's own interpreter.

A kernel stays the JITFunction that it is on a GPU, so that torch.compile and libraries treat it
alike. Only its launch differs. patches.py needs no Triton; the first launch imports the rest.
"""
