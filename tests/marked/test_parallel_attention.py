"""DTensor's tensor and context parallelism over each fused attention op."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.experimental._attention import context_parallel_unshard
from torch.nn import attention

BACKENDS = "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"


def only(backend):
    return attention.sdpa_kernel(getattr(attention.SDPBackend, backend))


def problem():
    """Queries, keys and values, and the causal output and its sum's gradients in float64."""
    torch.manual_seed(0)
    tensors = [torch.randn(1, heads, 128, 8).half() for heads in (4, 2, 2)]
    q, k, v = wide = [x.double().requires_grad_() for x in tensors]
    scores = q @ k.repeat_interleave(2, 1).mT / 8**0.5 + torch.full((128, 128), -torch.inf).triu(1)
    out = scores.softmax(-1) @ v.repeat_interleave(2, 1)
    return [x.cuda() for x in tensors], [out, *torch.autograd.grad(out.sum(), wide)]


def results(tensors, **options):
    tensors = [x.detach().requires_grad_() for x in tensors]
    out = F.scaled_dot_product_attention(*tensors, is_causal=True, enable_gqa=True, **options)
    return [out, *torch.autograd.grad(out.sum(), tensors)]


def assert_close(got, expected):
    torch.testing.assert_close([x.cpu().double() for x in got], expected, atol=0.01, rtol=0.01)


@pytest.mark.manyrank(2, fatal="warnings")
def test_heads_are_sharded():
    mesh = init_device_mesh("cuda", (dist.get_world_size(),))
    tensors, expected = problem()
    shards = [distribute_tensor(x, mesh, [Shard(1)]) for x in tensors]
    for backend in BACKENDS:
        with only(backend):
            got, dropped = results(shards), results(shards, dropout_p=0.25)
        assert {x.placements for x in got + dropped} == {(Shard(1),)}
        assert_close([x.full_tensor() for x in got], expected)


@pytest.mark.manyrank(2, fatal="warnings")
def test_the_length_is_sharded():
    mesh = init_device_mesh("cuda", (dist.get_world_size(),))
    for backend in BACKENDS:
        tensors, expected = problem()
        with (
            only(backend),
            context_parallel(mesh, buffers=tensors, buffer_seq_dims=[2] * 3),
        ):
            got = results(tensors)
        assert_close(context_parallel_unshard(mesh, got, [2] * 4), expected)
