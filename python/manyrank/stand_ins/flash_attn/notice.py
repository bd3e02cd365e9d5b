"""Tells the job, at the first call, that flash_attn is not the real one."""

import functools

import torch

from manyrank.torch_compat.state import native

NOTICE = "manyrank's stand-in ran in place of flash_attn, whose kernels need a real GPU"


@functools.cache
def _post() -> None:
    native().notice(NOTICE)


def announce() -> None:
    _post()


# torch.compile then calls it while it traces, and does not break the graph.
torch.compiler.assume_constant_result(announce)
