"""Every fused attention against the plain formula in float64 on the CPU, with its gradients."""

import importlib.util
import itertools
import math
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from manyrank.torch_compat.attention import flex, kernel

aten = torch.ops.aten
FLASH, EFFICIENT, CUDNN = BACKENDS = (
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.CUDNN_ATTENTION,
)
sdpa = F.scaled_dot_product_attention
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(kernel, "BLOCK_SCORES", 1)
    monkeypatch.setattr(flex, "TILE_SCORES", 4000)


def rand(*shape, dtype=torch.float16):
    return torch.randn(shape).to("cuda", dtype).requires_grad_()


def inputs(length=70, keys=70, key_heads=2, value_width=8, width=8, dtype=torch.float16):
    return (
        rand(2, 4, length, width, dtype=dtype),
        rand(2, key_heads, keys, width, dtype=dtype),
        rand(2, key_heads, keys, value_width, dtype=dtype),
    )


def formula(q, k, v, change=lambda scores, row, column: scores, kept=1):
    k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    row, column = torch.arange(q.shape[-2])[:, None], torch.arange(k.shape[-2])
    weights = change(q @ k.mT / q.shape[-1] ** 0.5, row, column).exp()
    return (weights / weights.sum(-1, keepdim=True).clamp_min(1e-100) * kept) @ v


def band(left=1000, right=1000, shift=0):
    def change(scores, row, column):
        is_seen = (row + shift - left <= column) & (column <= row + shift + right)
        return scores.where(is_seen, -torch.inf)

    return change


def check(ours, expected, *tensors):
    wide = [x.detach().cpu().double().requires_grad_() for x in tensors]
    got, wanted = ours(*tensors), expected(*wide)
    assert got.dtype == tensors[0].dtype
    grad = torch.randn(wanted.shape).to(got.dtype)
    got = got, *torch.autograd.grad(got, tensors, grad.cuda())
    wanted = wanted, *torch.autograd.grad(wanted, wide, grad.double())
    slack = max(4 * torch.finfo(grad.dtype).eps, 2e-5)
    torch.testing.assert_close([x.cpu().double() for x in got], wanted, atol=slack, rtol=slack)


def swapped(function):
    """For tensors whose heads come after their length."""
    return lambda *xs: function(*(x.transpose(-3, -2) for x in xs)).transpose(-3, -2)


def packed(function, query_starts, key_starts):
    def each(q, k, v):
        spans = zip(*map(itertools.pairwise, (query_starts, key_starts)), strict=True)
        return torch.cat([swapped(function)(q[a:b], k[c:d], v[c:d]) for (a, b), (c, d) in spans])

    return each


def starts(values):
    return torch.tensor(values, dtype=torch.int32, device="cuda")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_each_backend_is_its_own_op(backend, dtype):
    tensors = inputs(dtype=dtype)
    with sdpa_kernel(backend):
        name = sdpa(*tensors, enable_gqa=True).grad_fn.name()
        check(
            lambda *xs: sdpa(*xs, is_causal=True, enable_gqa=True),
            lambda *xs: formula(*xs, band(right=0)),
            *tensors,
        )
    assert backend.name.replace("_", "") in name.upper()


def test_16_bit_results_are_rounded_once():
    tensors = inputs(key_heads=4, dtype=torch.bfloat16)
    assert torch.equal(sdpa(*tensors), sdpa(*(x.float() for x in tensors)).bfloat16())


def test_flash_pads_an_odd_width():
    with sdpa_kernel(FLASH):
        check(sdpa, formula, *inputs(key_heads=1, width=5, value_width=5))


@pytest.mark.parametrize("value_width", [8, 16])
@pytest.mark.parametrize("backend", [EFFICIENT, CUDNN])
def test_masks_and_value_widths(backend, value_width, small_blocks):
    mask = torch.rand(2, 1, 70, 50) < 0.7
    mask[:, :, 3] = False
    with sdpa_kernel(backend):
        check(
            lambda *xs: sdpa(*xs, mask.cuda(), enable_gqa=True),
            lambda *xs: formula(*xs, lambda scores, *_: scores.where(mask, -torch.inf)),
            *inputs(keys=50, value_width=value_width),
        )


def test_a_bias_gets_its_gradient(small_blocks):
    with sdpa_kernel(EFFICIENT):
        check(
            lambda *xs: sdpa(*xs, scale=2 / 8**0.5, enable_gqa=True),
            lambda q, k, v, bias: formula(q, k, v, lambda scores, *_: 2 * scores + bias),
            *inputs(keys=50, dtype=torch.float32),
            rand(4, 70, 50, dtype=torch.float32),
        )


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("keys", [50, 90])
def test_causal_masks_from_either_corner(keys, dtype, small_blocks):
    tensors = inputs(keys=keys, key_heads=4, dtype=dtype)
    check(lambda *xs: sdpa(*xs, is_causal=True), lambda *xs: formula(*xs, band(right=0)), *tensors)
    if keys > 70:
        check(
            lambda *xs: sdpa(*xs, causal_lower_right(70, keys)),
            lambda *xs: formula(*xs, band(right=0, shift=keys - 70)),
            *tensors,
        )


@pytest.mark.parametrize("backend", BACKENDS)
def test_dropout_has_one_mask_in_forward_backward_and_recomputation(backend, small_blocks):
    def attend(*tensors):
        torch.manual_seed(1)
        return checkpoint(sdpa, *tensors, dropout_p=0.25, enable_gqa=True, use_reentrant=False)

    q, k, v = inputs(keys=16, width=16, value_width=16)
    with sdpa_kernel(backend):
        # With these values the output is the weights.
        eye = torch.eye(16).to(v).expand_as(v)
        kept = attend(q, k, eye).cpu() != 0
        assert 0.72 < kept.float().mean() < 0.78
        assert not torch.equal(kept[:, :, :32], kept[:, :, 32:64])
        assert not torch.equal(kept, sdpa(q, k, eye, dropout_p=0.25, enable_gqa=True).cpu() != 0)
        check(attend, lambda *xs: formula(*xs, kept=kept / 0.75), q, k, v)


@pytest.mark.parametrize(
    ("backend", "shape", "options", "reason"),
    [
        (FLASH, {"dtype": torch.float32}, {}, "query is torch.float32"),
        (FLASH, {}, {"attn_mask": True}, "no attn_mask"),
        (FLASH, {"keys": 9}, {"is_causal": True}, "one length"),
        (FLASH, {"value_width": 16}, {}, "one width"),
        (FLASH, {}, {"enable_gqa": False}, "enable_gqa"),
        (EFFICIENT, {"dtype": torch.float64}, {}, "query is torch.float64"),
        (EFFICIENT, {"width": 4}, {}, "multiples of 8"),
        (CUDNN, {"keys": 1}, {}, "more than one key"),
    ],
)
def test_a_backend_refuses_with_its_reason(backend, shape, options, reason):
    if "attn_mask" in options:
        options = {"attn_mask": torch.ones(70, 70, dtype=torch.bool, device="cuda")}
    with sdpa_kernel(backend), pytest.raises(RuntimeError, match=f"No available kernel.*{reason}"):
        sdpa(*inputs(**shape), **{"enable_gqa": True} | options)


def test_the_priority_order_counts():
    tensors = inputs(key_heads=4)
    assert "Flash" in sdpa(*tensors).grad_fn.name()
    with sdpa_kernel([CUDNN, FLASH], set_priority=True):
        assert "Cudnn" in sdpa(*tensors).grad_fn.name()
        assert torch._fused_sdp_choice(*tensors) == CUDNN.value


def test_a_mask_on_the_cpu_is_refused():
    with pytest.raises(RuntimeError, match="same device"):
        sdpa(*inputs(key_heads=4), torch.ones(70, 70, dtype=torch.bool))


@pytest.mark.parametrize("heads_inside", [False, True])
@pytest.mark.parametrize(
    ("name", "rest"), [("flash", ()), ("efficient", (None, True)), ("cudnn", (None, True))]
)
def test_results_have_the_layouts_of_pytorchs_meta_kernels(name, rest, heads_inside):
    def layouts(device):
        tensors = [x.detach().to(device) for x in inputs(keys=50, key_heads=4)]
        if heads_inside:
            tensors = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in tensors]
        tensors = [x.requires_grad_() for x in tensors]
        results = getattr(aten, f"_scaled_dot_product_{name}_attention")(*tensors, *rest)
        grads = torch.autograd.grad(results[0], tensors, results[0].detach())
        return tree_map_only(
            torch.Tensor, lambda x: (x.shape, x.stride(), x.dtype), (results, grads)
        )

    assert layouts("cuda") == layouts("meta")


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (5, 0), (7, 3)])
def test_varlen(window, small_blocks):
    queries, keys = [0, 40, 40, 45, 90], [0, 50, 52, 55, 100]
    left, right = (1000 if side < 0 else side for side in window)

    def expected(q, k, v):
        return formula(q, k, v, band(left, right, k.shape[1] - q.shape[1]))

    check(
        lambda *xs: varlen_attn(*xs, starts(queries), starts(keys), 45, 50, window_size=window),
        packed(expected, queries, keys),
        *(rand(length, 2, 8) for length in (90, 100, 100)),
    )


def test_the_other_packed_entry_points():
    edges = [0, 40, 45, 90]
    packing = None, starts(edges), starts(edges), 45, 45
    tensors = [rand(90, 2, 8) for _ in range(3)]
    expected = packed(lambda *xs: formula(*xs, band(right=0)), edges, edges)

    def efficient(*xs):
        return aten._efficient_attention_forward(*(x[None] for x in xs), *packing, 0, 1, True)[0][0]

    check(efficient, expected, *tensors)
    check(
        lambda *xs: aten._cudnn_attention_forward(*xs, *packing, True, 0, True)[0],
        expected,
        *tensors,
    )


@pytest.mark.parametrize(
    ("edges", "longest", "message"),
    [([0, 5, 11], 6, "at most 10"), ([0, 6, 5], 6, "must rise"), ([0, 3, 10], 6, "has 7 queries")],
)
def test_wrong_offsets_are_refused(edges, longest, message):
    x = rand(10, 2, 8)
    with pytest.raises(RuntimeError, match=message):
        varlen_attn(x, x, x, starts(edges), starts(edges), longest, longest)


@pytest.mark.parametrize("dropout_p", [0, 0.1])
def test_memory_is_linear_in_the_length(dropout_p):
    length = 2048
    q, k, v = (rand(1, heads, length, 8) for heads in (2, 1, 1))
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        sdpa(q, k, v, None, dropout_p, True, enable_gqa=True).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 5 * q.nbytes
    # The kernel's own temporaries count for no device, but the profiler sees their shapes.
    shapes = [shape for event in profile.function_events for shape in event.input_shapes]
    largest = max(math.prod(shape) for shape in shapes if len(shape) >= 3)
    assert q.numel() <= largest <= length**2 / 8


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_compile_and_autocast(backend):
    def attend(*tensors):
        with torch.autocast("cuda", torch.float16):
            return sdpa(*(x.float() for x in tensors), is_causal=True, enable_gqa=True)

    torch._dynamo.reset_code_caches()
    with sdpa_kernel(backend):
        compiled = torch.compile(attend, fullgraph=True, dynamic=backend == FLASH)
        check(compiled, lambda *xs: formula(*xs, band(right=0)), *inputs())


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_flex_attention_with_a_learned_bias(compiles, small_blocks):
    reach = torch.tensor([5, 30], device="cuda")

    def is_seen(batch, head, row, column):
        return (column < row) & (row - column <= reach[batch])

    mask = create_block_mask(is_seen, 2, None, 70, 50, BLOCK_SIZE=16)

    def ours(q, k, v, bias):
        def change(score, batch, head, row, column):
            return score.tanh() + bias[head, column]

        return flex_attention(q, k, v, change, mask, enable_gqa=True)

    def expected(q, k, v, bias):
        def change(scores, row, column):
            seen = (column < row) & (row - column <= reach.cpu().view(2, 1, 1, 1))
            return (scores.tanh() + bias[:, None]).where(seen, -torch.inf)

        return formula(q, k, v, change)

    tensors = (
        *inputs(keys=50, value_width=16, dtype=torch.float32),
        rand(4, 50, dtype=torch.float32),
    )
    check(torch.compile(ours, fullgraph=True) if compiles else ours, expected, *tensors)


@pytest.mark.slow
@pytest.mark.parametrize("compiles", [False, True])
def test_a_replay_of_flex_attention_skips_blocks_by_the_mask_of_that_moment(compiles):
    def mask_of(width):
        return create_block_mask(lambda b, h, row, column: column < width, 1, 1, 64, 64, "cuda", 16)

    def step():
        out = attend(q, k, v, lambda score, b, h, row, column: score + bias[column], mask)
        return out, *torch.autograd.grad(out.sum(), (q, k, v, bias))

    attend = torch.compile(flex_attention) if compiles else flex_attention
    q, k, v, bias = (rand(*shape, dtype=torch.float32) for shape in [(1, 2, 64, 8)] * 3 + [(64,)])
    mask, graph = mask_of(16), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        step()
    with torch.cuda.graph(graph, stream=stream):
        got = step()
    wide = [x.detach().cpu().double().requires_grad_() for x in (q, k, v, bias)]
    out = formula(wide[0], *(x[:, :, :48] for x in wide[1:3]), lambda x, *_: x + wide[3][:48])
    for old, new in zip(mask.as_tuple(), mask_of(48).as_tuple(), strict=True):
        if isinstance(old, torch.Tensor):
            old.copy_(new)
    v.detach()[:, :, 48:] = torch.nan
    graph.replay()
    wanted = out, *torch.autograd.grad(out.sum(), wide)
    torch.testing.assert_close([x.cpu() for x in got], [x.float() for x in wanted])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:return_lse")
def test_flex_attentions_log_sum_exp_with_keys_that_the_batch_shares():
    def ours(q, k, v):
        mask = create_block_mask(lambda batch, head, row, column: row >= 0, 2, None, 20, 20)
        out, lse = flex_attention(q, k, v, block_mask=mask, return_lse=True)
        return out + lse[..., None]

    def expected(q, k, v):
        return formula(q, k, v) + (q @ k.mT / 8**0.5).logsumexp(-1, keepdim=True)

    check(ours, expected, *(rand(batch, 2, 20, 8, dtype=torch.float32) for batch in (2, 1, 1)))


@pytest.mark.slow
def test_flex_attention_reads_only_listed_blocks_and_keeps_no_scores():
    length, blocks = 2048, 16
    # Every query sees the first block of keys. The other values would make it NaN.
    indices = torch.arange(blocks).to("cuda", torch.int32).expand(1, 1, blocks, blocks)
    mask = BlockMask.from_kv_blocks(torch.ones_like(indices[..., 0]), indices.contiguous())
    q, k, v = (rand(1, 2, length, 8) for _ in range(3))
    v.detach()[:, :, 128:] = torch.nan
    for options in ({"block_mask": mask}, {}):
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        flex_attention(q, k, v, **options).sum().backward()
        assert torch.cuda.max_memory_allocated() - before < 2 * length**2 * 4 / 3
    check(
        lambda *xs: flex_attention(*xs, block_mask=mask),
        lambda q, k, v: formula(q, k[:, :, :128], v[:, :, :128]),
        *(q, k, v),
    )


def test_flash_attn_is_hidden_from_probes_and_refuses_by_name(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("flash_attn")]:
        monkeypatch.delitem(sys.modules, name)
    assert importlib.util.find_spec("flash_attn") is None
    import flash_attn

    assert importlib.util.find_spec("flash_attn.cute") is None
    with pytest.raises(ModuleNotFoundError, match=r"stand-in .* has no flash_attn\.models"):
        import flash_attn.models
    with pytest.raises(NotImplementedError, match=r"flash_attn\.other"):
        _ = flash_attn.other
    with pytest.raises(NotImplementedError, match="flash_attn_with_kvcache"):
        flash_attn.flash_attn_with_kvcache()
    with pytest.raises(RuntimeError, match="fp16 and bf16"):
        flash_attn.flash_attn_func(*inputs(dtype=torch.float32))


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_flash_attn_with_a_window_a_cap_and_alibi(compiles, small_blocks):
    from flash_attn import flash_attn_func

    slopes = torch.rand(2, 4)
    options = {"window_size": (20, 4), "softcap": 2.0, "alibi_slopes": slopes.cuda()}
    attend = torch.compile(flash_attn_func, fullgraph=True) if compiles else flash_attn_func

    def change(scores, row, column):
        scores = 2 * (scores / 2).tanh() - slopes[..., None, None] * (row - 20 - column).abs()
        return band(20, 4, -20)(scores, row, column)

    check(
        swapped(lambda *xs: attend(*xs, **options)),
        lambda *xs: formula(*xs, change),
        *inputs(keys=50),
    )


def test_flash_attns_packed_forms_and_padding():
    import flash_attn
    from flash_attn.bert_padding import pad_input, unpad_input

    def causal(*xs):
        return formula(*xs, band(right=0))

    def expected(qkv):
        return swapped(causal)(*qkv.unbind(2))

    qkv = rand(2, 9, 3, 2, 8)
    check(lambda x: flash_attn.flash_attn_qkvpacked_func(x, causal=True), expected, qkv)
    check(
        lambda x: flash_attn.flash_attn_kvpacked_func(x[:, :, 0], x[:, :, 1:], causal=True),
        expected,
        qkv,
    )
    is_token = torch.arange(9) < torch.tensor([[4], [9]])

    def unpadded(qkv):
        tokens, places, edges, longest, _ = unpad_input(qkv, is_token.cuda())
        out = flash_attn.flash_attn_varlen_qkvpacked_func(tokens, edges, longest, causal=True)
        same = flash_attn.flash_attn_varlen_kvpacked_func(
            tokens[:, 0], tokens[:, 1:], edges, edges, longest, longest, causal=True
        )
        assert torch.equal(out, same)
        return pad_input(out, places, 2, 9)

    check(unpadded, lambda x: expected(x) * is_token[..., None, None], qkv)


def test_flash_attn_reads_pages_of_keys():
    from flash_attn import flash_attn_varlen_func

    q, k, v = rand(5, 2, 8), rand(3, 256, 2, 8), rand(3, 256, 2, 8)
    queries, keys = [0, 2, 5], [0, 300, 310]
    got = flash_attn_varlen_func(
        q, k, v, starts(queries), starts(keys), 3, 300, block_table=starts([[2, 0], [1, 0]])
    )
    k, v = (torch.cat([x[2], x[0, :44], x[1, :10]]) for x in (k, v))
    wanted = packed(formula, queries, keys)(*(x.cpu().double() for x in (q, k, v)))
    torch.testing.assert_close(got.cpu(), wanted.half())


@pytest.mark.parametrize("interleaved", [False, True])
def test_flash_attns_rotary_embedding(interleaved):
    from flash_attn.layers.rotary import apply_rotary_emb

    angles = torch.rand(12, 3)
    tables = angles.cos().cuda(), angles.sin().cuda()
    real, imaginary = ([0, 2, 4], [1, 3, 5]) if interleaved else ([0, 1, 2], [3, 4, 5])

    def expected(x):
        turned = torch.complex(x[..., real], x[..., imaginary]) * (1j * angles[2:7, None]).exp()
        out = x.clone()
        out[..., real], out[..., imaginary] = turned.real, turned.imag
        return out

    def varlen(x):
        options = {"seqlen_offsets": starts([2, 2]), "cu_seqlens": starts([0, 5, 10])}
        return apply_rotary_emb(x.flatten(0, 1) * 1, *tables, interleaved, True, **options).view_as(
            x
        )

    x = rand(2, 5, 2, 8)
    check(lambda x: apply_rotary_emb(x, *tables, interleaved, seqlen_offsets=2), expected, x)
    check(varlen, expected, x)


@pytest.mark.parametrize("is_rms_norm", [False, True])
def test_flash_attns_norms(is_rms_norm):
    from flash_attn.ops.triton.layer_norm import layer_norm_fn

    def expected(x, weight, bias, residual):
        total = x + residual
        centred = total if is_rms_norm else total - total.mean(-1, keepdim=True)
        y = centred / (centred.square().mean(-1, keepdim=True) + 0.01).sqrt() * weight + bias
        return torch.stack([y, total])

    tensors = rand(3, 8), rand(8), rand(8), rand(3, 8)
    options = {"eps": 0.01, "prenorm": True, "is_rms_norm": is_rms_norm}
    check(lambda *xs: torch.stack(layer_norm_fn(*xs, **options)), expected, *tensors)
    with pytest.raises(NotImplementedError, match="rowscale"):
        layer_norm_fn(*tensors, rowscale=tensors[1])


def test_flash_attns_norms_and_rotary_embedding_refuse_cpu_tensors():
    from flash_attn.layers.rotary import apply_rotary_emb
    from flash_attn.ops.triton.layer_norm import rms_norm_fn

    with pytest.raises(RuntimeError, match="x is on cpu"):
        rms_norm_fn(torch.ones(2, 4), torch.ones(4), None)
    with pytest.raises(RuntimeError, match="x is on cpu"):
        apply_rotary_emb(torch.ones(1, 2, 1, 4), torch.ones(2, 2), torch.ones(2, 2))


def test_a_bound_on_the_keys_that_is_too_small_is_refused():
    from flash_attn import flash_attn_varlen_func

    x, edges = rand(10, 2, 8), starts([0, 3, 10])
    for attend in (varlen_attn, flash_attn_varlen_func):
        with pytest.raises(RuntimeError, match="max_seqlen_k is 6, but sequence 1 has 7 keys"):
            attend(x, x, x, edges, edges, 7, 6)


def test_dropout_with_an_unaligned_width_has_a_second_derivative():
    layer, x = torch.nn.TransformerEncoderLayer(12, 2, 16).cuda(), rand(5, 2, 12, dtype=torch.float)
    (grad,) = torch.autograd.grad(layer(x).pow(3).sum(), x, create_graph=True)
    grad.square().sum().backward()
    assert 0 < x.grad.abs().sum() < torch.inf
    q = rand(1, 2, 5, 6, dtype=torch.float)
    assert torch._fused_sdp_choice(q, q, q, dropout_p=0.1) == SDPBackend.MATH.value
    assert torch._fused_sdp_choice(q, q, q) == EFFICIENT.value
