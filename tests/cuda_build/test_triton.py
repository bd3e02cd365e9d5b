"""Needs a CUDA build of torch, which brings Triton, so only ./dev test-wheel runs it."""

import pytest
import torch
import triton
import triton.language as tl


@triton.jit
def fill(pointer):
    tl.store(pointer, 1.0)


@pytest.mark.parametrize("tuned", [False, True])
def test_a_triton_kernel_fails_and_says_why(tuned):
    configs = [triton.Config({}, num_warps=warps) for warps in (1, 2)]
    kernel = triton.autotune(configs, key=[])(fill) if tuned else fill
    with pytest.raises(NotImplementedError, match="manyrank cannot run Triton kernels"):
        kernel[(1,)](torch.zeros(1, device="cuda"))
