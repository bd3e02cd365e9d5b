"""Scaled, grouped and integer products. Whole numbers and powers of two keep the sums exact."""

import itertools

import pytest
import torch
import torch.nn.functional as F

E4M3, E5M2, BF16 = torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16
TYPES = F.ScalingType


def whole(*shape):
    return torch.randint(-4, 8, shape, generator=torch.Generator().manual_seed(sum(shape))).double()


def powers(*shape):
    return 2.0 ** (whole(*shape).float() % 3 - 1)


def by_columns(matrix):
    return matrix.mT.contiguous().mT


def on_device(exact, dtype):
    return exact.float().to("cuda", dtype)


def spread(scale, rows, columns):
    """The scale of each element, from those of equal blocks."""
    scale = scale.double().contiguous().reshape(scale.shape or (1, 1))
    return torch.kron(scale, torch.ones(rows // scale.size(0), columns // scale.size(1)))


def equals(result, exact, dtype):
    return result.dtype == dtype and torch.equal(result.cpu().float(), exact.to(dtype).float())


M, K, N = 128, 256, 256
SCALES = {
    "tensors": (powers(1)[0], powers(2)[1]),
    "rows": (powers(M, 1), powers(1, N)),
    "strips and squares": (by_columns(powers(M, 2)), by_columns(powers(2, 2))),
    "squares and strips": (powers(1, 2), powers(2, N)),
    "strips": (by_columns(powers(M, 2)), powers(2, N)),
}


def scaled_operands(scaling):
    left, right, scales = whole(M, K), whole(K, N), SCALES[scaling]
    exact = (left * spread(scales[0], M, K)) @ (right * spread(scales[1], K, N))
    return on_device(left, E5M2), by_columns(on_device(right, E4M3)), *map(cuda, scales), exact


def cuda(tensor):
    return tensor.cuda()


@pytest.mark.parametrize("scaling", SCALES)
def test_a_scaled_product_is_rounded_once(scaling):
    *operands, exact = scaled_operands(scaling)
    bias = on_device(whole(N), BF16)
    assert equals(torch._scaled_mm(*operands, bias, out_dtype=BF16), exact + whole(N), BF16)
    out = torch.empty(0, device="cuda")
    assert torch._scaled_mm(*operands, out=out) is out and equals(out, exact, torch.float32)


def padded(squares):
    """As the second form wants them: a column for each block of the result, of 16 bytes."""
    return F.pad(squares, (0, 2)).contiguous().t()


SECOND_FORMS = {
    "tensors": lambda a, b: (a, TYPES.TensorWise, b, TYPES.TensorWise),
    "rows": lambda a, b: (a, TYPES.RowWise, b, TYPES.RowWise),
    "strips": lambda a, b: (a, TYPES.BlockWise1x128, b.t(), TYPES.BlockWise1x128),
    "strips and squares": lambda a, b: (
        *(a, TYPES.BlockWise1x128),
        *(padded(b.t()), TYPES.BlockWise128x128),
    ),
    "squares and strips": lambda a, b: (
        *(padded(a), TYPES.BlockWise128x128),
        *(b.t(), TYPES.BlockWise1x128),
    ),
}


@pytest.mark.parametrize("scaling", SCALES)
def test_the_second_form_names_its_scaling(scaling):
    left, right, *scales, exact = scaled_operands(scaling)
    assert equals(F.scaled_mm(left, right, *SECOND_FORMS[scaling](*scales)), exact, BF16)
    with pytest.raises(ValueError, match="Invalid scaling configuration"):
        F.scaled_mm(left, right, scales[0], TYPES.BlockWise1x32, scales[1], TYPES.BlockWise1x32)


def test_a_result_in_eight_bits_is_scaled_and_saturates():
    *operands, exact = scaled_operands("tensors")
    scale = torch.tensor(2.0, device="cuda")
    result = torch._scaled_mm(*operands, scale_result=scale, out_dtype=E4M3)
    assert (2 * exact).max() > 500 and equals(result, (2 * exact).clamp(-448, 448).float(), E4M3)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda a, b, s: (a, b.contiguous(), s, s), "row-major and column-major"),
        (lambda a, b, s: (by_columns(a), b, s, s), "row-major and column-major"),
        (lambda a, b, s: (a, b[:, :24], s, s), "divisible by 16"),
        (lambda a, b, s: (a, b.to(E5M2), s, s), "two Float8_e5m2"),
        (lambda a, b, s: (a.to(BF16), b, s, s), "to be Float8"),
        (lambda a, b, s: (a, b, s.double(), s), "Invalid scaling configuration"),
        (lambda a, b, s: (a, b, s.repeat(M, 1), s), "Invalid scaling configuration"),
        (lambda a, b, s: (a, b, s.cpu(), s), "same device"),
        (lambda a, b, s: (a, b, s, s, s.repeat(N).to(BF16)), "Bias is not supported"),
    ],
)
def test_a_scaled_product_has_cudas_checks(change, cause):
    arguments = change(*scaled_operands("tensors")[:3])
    with pytest.raises((RuntimeError, ValueError), match=cause):
        torch._scaled_mm(*arguments, out_dtype=torch.float32)


@pytest.mark.parametrize("has_onednn", [True, False])
def test_a_product_of_integers(has_onednn):
    left, right = whole(17, 4096) * 18, whole(4096, 8) * 18 + 1
    operands = on_device(left, torch.int8), on_device(right, torch.int8)
    with torch.backends.mkldnn.flags(enabled=has_onednn, allow_tf32=None):
        assert torch.equal(torch._int_mm(*operands).cpu(), (left.long() @ right.long()).int())
    with pytest.raises(RuntimeError, match="greater than 16, but got 16"):
        torch._int_mm(operands[0][:16], operands[1])
    with pytest.raises(RuntimeError, match="multiple of 8"):
        torch._int_mm(operands[0], operands[1][:, :4])


ENDS = [16, 16, 64]  # the second group is empty
SPANS = [slice(*pair) for pair in itertools.pairwise([0, *ENDS])]
GROUPINGS = {
    "rows": (
        (64, 96),
        (3, 96, 32),
        lambda a, b: torch.cat([a[span] @ b[i] for i, span in enumerate(SPANS)]),
    ),
    "columns": (
        (3, 32, 96),
        (96, 64),
        lambda a, b: torch.cat([a[i] @ b[:, span] for i, span in enumerate(SPANS)], 1),
    ),
    "depth": ((32, 64), (64, 48), lambda a, b: torch.stack([a[:, s] @ b[s] for s in SPANS])),
    "batches": ((3, 32, 96), (3, 96, 16), torch.bmm),
}


def offsets(ends=ENDS):
    return torch.tensor(ends, dtype=torch.int32, device="cuda")


@pytest.mark.parametrize("dtype", [BF16, torch.half, torch.float32], ids=str)
@pytest.mark.parametrize("grouping", GROUPINGS)
def test_grouped_products_and_their_gradients_are_rounded_once(grouping, dtype):
    *shapes, reference = GROUPINGS[grouping]
    exact = [whole(*shape).requires_grad_() for shape in shapes]
    ours = [on_device(operand.detach(), dtype).requires_grad_() for operand in exact]
    expected = reference(*exact)
    result = torch._grouped_mm(*ours, None if grouping == "batches" else offsets())
    assert equals(result, expected, dtype)
    expected.backward(whole(*expected.shape))
    result.backward(on_device(whole(*expected.shape), dtype))
    assert all(equals(a.grad, b.grad, dtype) for a, b in zip(ours, exact, strict=True))


@pytest.mark.parametrize("grouping", GROUPINGS)
def test_scaled_grouped_products(grouping):
    *shapes, reference = GROUPINGS[grouping]
    left, right = whole(*shapes[0]), whole(*shapes[1])
    if grouping == "depth":
        scales = powers(3, 32), powers(3, 48)
        exact = reference(left, right) * scales[0][:, :, None] * scales[1][:, None]
        scales = [scale.flatten() for scale in scales]
    else:
        scales = powers(*left.shape[:-1]), powers(*right.mT.shape[:-1])
        exact = reference(left * scales[0].unsqueeze(-1), right * scales[1].unsqueeze(-2))
    operands = on_device(left, E4M3), by_columns(on_device(right, E4M3))
    a, b, offs = *map(cuda, scales), None if grouping == "batches" else offsets()
    assert equals(torch._scaled_grouped_mm(*operands, a, b, offs), exact, BF16)
    second = F.scaled_grouped_mm(*operands, a, TYPES.RowWise, b, TYPES.RowWise, offs=offs)
    assert equals(second, exact, BF16)
    with pytest.raises(RuntimeError, match="scale must have shape"):
        torch._scaled_grouped_mm(*operands, a[..., :-1], b, offs)


def experts(dtype=BF16):
    return on_device(whole(64, 96), dtype), on_device(whole(3, 96, 32), dtype)


def test_float32_groups_take_offsets_as_slices_do():
    operands, ends = experts(torch.float32), offsets([3, 0, 10, 0, 1000])[::2]
    expected = torch._grouped_mm(*(x.cpu() for x in (*operands, ends)))
    torch.testing.assert_close(torch._grouped_mm(*operands, ends).cpu(), expected)


def test_rows_past_the_last_offset_are_not_written():
    result = torch._grouped_mm(*experts(), offsets([3, 10, 41]))
    assert result[:41].isfinite().all() and result[41:].isnan().all()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda a, b, o: (a, b), "Have to provide offsets"),
        (lambda a, b, o: (a, b, o.long()), "int32"),
        (lambda a, b, o: (a, b, o.cpu()), "same device"),
        (lambda a, b, o: (a, b, o[:2]), "batch sizes have to match"),
        (lambda a, b, o: (a, b.half(), o), "same dtype"),
        (lambda a, b, o: (a, b[..., :12].contiguous(), o), "multiple of 16 bytes"),
        (lambda a, b, o: (a, b[..., 1:9], o), "aligned to 16 bytes"),
        (lambda a, b, o: (a, b, o.flip(0)), "less than the one before"),
        (lambda a, b, o: (a, b, o + 8), "past the end"),
        (lambda a, b, o: (by_columns(a), b, o - 1), "group 0 has size 15"),
    ],
)
def test_a_grouped_product_has_cudas_checks(change, cause):
    with pytest.raises(RuntimeError, match=cause):
        torch._grouped_mm(*change(*experts(), offsets()))


def test_a_graph_reads_the_offsets_of_bfloat16_groups_at_each_replay():
    operands, offs, graph = experts(), offsets([32, 48, 64]), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = torch._grouped_mm(*operands, offs)
    offs.copy_(offsets())
    graph.replay()
    assert equals(result, GROUPINGS["rows"][2](whole(64, 96), whole(3, 96, 32)), BF16)


@pytest.mark.parametrize("dtype", [torch.half, torch.float32], ids=str)
def test_groups_of_other_types_wait_for_their_offsets(dtype):
    operands = *experts(dtype), offsets()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with pytest.raises(RuntimeError, match="synchronizing"):
            torch._grouped_mm(*operands)
    finally:
        torch.cuda.set_sync_debug_mode("default")
