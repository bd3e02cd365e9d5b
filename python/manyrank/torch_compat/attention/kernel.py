"""The two ops, forward and backward, behind every fused attention but flex_attention.

Each is one op to the virtual device, as a GPU's kernel is, and fills results that the caller has
allocated. Its body runs on CPU tensors over the device's bytes. So its widened copies and blocks
count for no device, and it reads sequence offsets without a host sync.

Tensors are (batch, heads, length, width). Packed sequences lie end to end in a batch of one.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

aten = torch.ops.aten

# A block is some queries with all keys that they can see. It has about this many scores, unless
# that would leave it too few queries for a fast product.
BLOCK_SCORES = 1 << 19
FEWEST_BLOCK_ROWS = 32


class Options(NamedTuple):
    dropout_p: float = 0.0
    scale: float | None = None
    # How many keys a query sees before and after its own position. Negative means all.
    left: int = -1
    right: int = -1
    aligns_ends: bool = False  # the last query has the last key's position, not the first the first
    softcap: float = 0.0
    empty_lse: float = 0.0  # the log-sum-exp of a query that sees no key
    longest: int = 0  # the caller's bound on the queries of a packed sequence
    longest_keys: int = -1  # and that on its keys, or negative for none
    seed: Tensor | None = None  # for dropout
    bias: Tensor | None = None
    slopes: Tensor | None = None  # ALiBi's, by head or by sequence and head
    query_starts: Tensor | None = None
    key_starts: Tensor | None = None
    key_counts: Tensor | None = None  # how many of each packed sequence's keys are in use
    page_table: Tensor | None = None  # with it, the batch of keys and values is one of pages


def draw_seed(like: Tensor, shape: tuple[int, ...] = ()) -> Tensor:
    """From the device's generator, so that activation checkpointing draws the same again."""
    return like.new_empty(shape, dtype=torch.int64).random_()


def forward(q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, options: Options) -> None:
    """`lse` is (batch, heads, length), or has a row for each packed sequence. It may be padded."""
    torch.ops.manyrank.attention.default(q, k, v, out, lse, *options)


def backward(
    grad: Tensor,
    inputs: tuple[Tensor, ...],
    out: Tensor,
    lse: Tensor,
    grads: tuple[Tensor, ...],
    options: Options,
    grad_bias: Tensor | None = None,
) -> None:
    """`inputs` are the queries, keys and values, and `grads` receive their gradients."""
    torch.ops.manyrank.attention_backward.default(
        grad, *inputs, out, lse, *grads, grad_bias, *options
    )


def _check_shapes(q: Tensor, k: Tensor, v: Tensor, options: Options) -> None:
    if not (
        q.dim() == k.dim() == v.dim() == 4
        and k.shape[:3] == v.shape[:3]
        and q.shape[3] == k.shape[3]
        and (q.shape[0] == k.shape[0] or options.page_table is not None)
        and q.shape[1] % max(k.shape[1], 1) == 0
    ):
        raise RuntimeError(
            "fused attention needs one batch size, one width for queries and keys, one length for "
            "keys and values, and key heads that divide the query heads. As (batch, heads, length, "
            f"width), it got query {list(q.shape)}, key {list(k.shape)} and value {list(v.shape)}"
        )
    if not q.dtype == k.dtype == v.dtype:
        raise RuntimeError(
            f"query, key and value must have the same dtype, not {q.dtype}, {k.dtype} and {v.dtype}"
        )
    if not 0 <= options.dropout_p <= 1:
        raise RuntimeError(f"dropout probability has to be between 0 and 1: {options.dropout_p}")


class _Sequence(NamedTuple):
    """One of the packed sequences."""

    number: int
    rows: slice
    columns: slice
    options: Options

    def queries(self, x: Tensor) -> Tensor:
        return x[:, :, self.rows]

    def keys(self, x: Tensor) -> Tensor:
        if (table := self.options.page_table) is not None:
            pages = table[self.number, : -(-self.columns.stop // x.shape[2])]
            x = x[pages].transpose(0, 1).flatten(1, 2)[None]
        return x[:, :, self.columns]

    def lse(self, x: Tensor) -> Tensor:
        return self.queries(x) if len(x) == 1 else x[self.number, None]


def _spans(starts: Tensor | None, total: int, name: str) -> list[slice]:
    if starts is None or starts.dtype != torch.int32 or starts.dim() != 1:
        raise RuntimeError(f"{name} must be a vector of dtype int32")
    edges = starts.tolist()
    if [0, *edges, total] != sorted([0, *edges, total]):
        raise RuntimeError(f"{name} must rise from 0 to at most {total}, but is {edges}")
    return list(map(slice, edges, edges[1:]))


def _sequences(q: Tensor, k: Tensor, options: Options) -> Iterator[_Sequence]:
    queries = _spans(options.query_starts, q.shape[2], "cu_seqlens_q")
    counts = None if options.key_counts is None else options.key_counts.tolist()
    if options.page_table is None:
        keys = _spans(options.key_starts, k.shape[2], "cu_seqlens_k")
    else:
        room = options.page_table.shape[1] * k.shape[2]
        keys = [slice(0, room)] * len(options.page_table)
        if counts is None:
            spans = _spans(options.key_starts, room * len(keys), "cu_seqlens_k")
            counts = [span.stop - span.start for span in spans]
    if len(keys) != len(queries):
        raise RuntimeError(f"there are {len(queries)} sequences of queries but {len(keys)} of keys")
    for number, (rows, columns) in enumerate(zip(queries, keys, strict=True)):
        if (length := rows.stop - rows.start) > options.longest:
            raise RuntimeError(
                f"max_seqlen_q is {options.longest}, but sequence {number} has {length} queries"
            )
        if counts is not None:
            columns = slice(columns.start, min(columns.stop, columns.start + counts[number]))
        if 0 <= options.longest_keys < (length := columns.stop - columns.start):
            raise RuntimeError(
                f"max_seqlen_k is {options.longest_keys}, but sequence {number} has {length} keys"
            )
        own = options
        if options.slopes is not None and options.slopes.dim() == 2:
            own = options._replace(slopes=options.slopes[number])
        yield _Sequence(number, rows, columns, own)


def _widened(x: Tensor) -> Tensor:
    """In at least float32, with rows that a matrix product can take."""
    if x.itemsize < 4:
        x = x.float()
    return x if x.stride(3) == 1 and x.stride(2) >= x.shape[3] else x.contiguous()


def _shift(q: Tensor, k: Tensor, options: Options) -> int:
    """The position of the first query among the keys."""
    return int(k.shape[2] - q.shape[2]) if options.aligns_ends else 0


def _cpu_flash_arguments(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Any:
    """The keywords for the CPU's flash kernel, or None if that cannot do the job."""
    shift = _shift(q, k, options)
    hides_earlier = 0 <= options.left < q.shape[2] - 1 + shift
    hides_later = 0 <= options.right < k.shape[2] - 1 - shift
    if (
        options.dropout_p
        or options.softcap > 0
        or options.slopes is not None
        or q.shape[3] != v.shape[3]
        or not (q.numel() and k.numel())
        or hides_earlier
        or (hides_later and shift + options.right != 0)
    ):
        return None
    if (bias := options.bias) is not None:
        # Only what the bias stores is widened, and not its repeats over the batch and heads.
        stored = bias[tuple(slice(None if stride else 1) for stride in bias.stride()[:3])]
        bias = stored.to(q.dtype).contiguous().expand(*q.shape[:3], k.shape[2])
    return {"dropout_p": 0.0, "is_causal": hides_later, "attn_mask": bias, "scale": options.scale}


def by_key_head(x: Tensor, k: Tensor) -> Tensor:
    """Stacks the rows of the query heads that share a key head."""
    return x.unflatten(1, (k.shape[1], -1)).flatten(2, 3)


def grouped_product(x: Tensor, y: Tensor) -> Tensor:
    """`x @ y`, where `y` has only the key heads."""
    return (by_key_head(x, y) @ y).view(*x.shape[:3], y.shape[3])


class _Block(NamedTuple):
    rows: slice
    columns: slice
    scores: Tensor  # -inf where a query does not see a key
    slope: Tensor | float  # the derivative of the scores by the products of queries and keys
    kept: Tensor | None  # dropout's factors


def _blocks(q: Tensor, k: Tensor, options: Options, generator: Any) -> Iterator[_Block]:
    """Forward and backward get the same blocks, and so the same dropout from the same seed."""
    batch, heads, length, width = q.shape
    shift, keys = _shift(q, k, options), k.shape[2]
    scale = width**-0.5 if options.scale is None else options.scale
    step = max(FEWEST_BLOCK_ROWS, BLOCK_SCORES // max(1, batch * heads * keys))
    for start in range(0, length, step):
        stop = min(start + step, length)
        first = 0 if options.left < 0 else max(0, start + shift - options.left)
        last = keys if options.right < 0 else min(keys, stop + shift + options.right)
        if first >= last:
            continue
        rows, columns = slice(start, stop), slice(first, last)
        scores, slope, kept = (
            grouped_product(q[:, :, rows] * scale, k[:, :, columns].mT),
            scale,
            None,
        )
        if options.softcap > 0:
            scores.div_(options.softcap).tanh_()
            slope = (1 - scores.square()) * scale
            scores.mul_(options.softcap)
        if options.bias is not None:
            scores += options.bias.expand(batch, heads, length, keys)[:, :, rows, columns]
        positions = torch.arange(start + shift, stop + shift, device=q.device)
        ahead = torch.arange(first, last, device=q.device) - positions[:, None]
        if options.slopes is not None:
            scores -= options.slopes[..., None, None] * ahead.abs()
        if options.left >= 0:
            scores.masked_fill_(ahead < -options.left, -torch.inf)
        if options.right >= 0:
            scores.masked_fill_(ahead > options.right, -torch.inf)
        if (p := options.dropout_p) > 0:
            kept = torch.empty_like(scores).uniform_(generator=generator).ge_(p)
            kept *= 1 / (1 - p) if p < 1 else 0
        yield _Block(rows, columns, scores, slope, kept)


def _forward_batch(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, options: Options, generator: Any
) -> None:
    q, k, v = map(_widened, (q, k, v))
    lse = lse[:, :, : q.shape[2]]
    if arguments := _cpu_flash_arguments(q, k, v, options):
        wide, sums = aten._scaled_dot_product_flash_attention_for_cpu.default(q, k, v, **arguments)
        out.copy_(wide)
        lse.copy_(sums)
        return
    out.zero_()
    lse.fill_(options.empty_lse)
    for rows, columns, scores, _, kept in _blocks(q, k, options, generator):
        top = scores.amax(3, keepdim=True)
        is_empty = top == -torch.inf
        weights = scores.sub_(top.masked_fill_(is_empty, 0)).exp_()
        total = weights.sum(3, keepdim=True).masked_fill_(is_empty, 1)
        if kept is not None:
            weights *= kept
        out[:, :, rows] = grouped_product(weights, v[:, :, columns]) / total
        lse[:, :, rows] = (top + total.log()).masked_fill_(is_empty, options.empty_lse)[..., 0]


def _backward_batch(
    given: tuple[Tensor, ...],
    lse: Tensor,
    grads: tuple[Tensor, ...],
    grad_bias: Tensor | None,
    options: Options,
    generator: Any,
) -> None:
    grad, q, k, v, out = map(_widened, given)
    lse = lse[:, :, : q.shape[2]]
    if lse.shape != q.shape[:3]:
        raise RuntimeError(
            f"the log-sum-exp {list(lse.shape)} does not fit query {list(q.shape)}. The forward "
            "must have compute_log_sumexp=True"
        )
    if grad_bias is None and (arguments := _cpu_flash_arguments(q, k, v, options)):
        wide = aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
            grad, q, k, v, out, lse, **arguments
        )
    else:
        wide = grad_q, grad_k, grad_v = [x.new_zeros(x.shape) for x in (q, k, v)]
        if grad_bias is not None:
            grad_bias.zero_()
        # The mean of each row of weight gradients, under the softmax's weights.
        means = (grad * out).sum(3, keepdim=True)
        for rows, columns, scores, slope, kept in _blocks(q, k, options, generator):
            weights = scores.sub_(lse[:, :, rows, None]).exp_()
            used, grad_scores = weights, grouped_product(grad[:, :, rows], v[:, :, columns].mT)
            if kept is not None:
                used = weights * kept
                grad_scores *= kept
            grad_v[:, :, columns].add_(by_key_head(used, k).mT @ by_key_head(grad[:, :, rows], k))
            grad_scores.sub_(means[:, :, rows]).mul_(weights)
            if grad_bias is not None:
                grad_bias[:, :, rows, columns] = grad_scores
            grad_scores *= slope
            grad_q[:, :, rows] = grouped_product(grad_scores, k[:, :, columns])
            grad_k[:, :, columns].add_(
                by_key_head(grad_scores, k).mT @ by_key_head(q[:, :, rows], k)
            )
    for result, value in zip(grads, wide, strict=True):
        result.copy_(value)


def _dropout_generator(options: Options) -> Any:
    if not options.dropout_p:
        return None
    if options.seed is None:
        raise RuntimeError("the backward of attention with dropout needs the forward's rng_state")
    return torch.Generator("cpu").manual_seed(options.seed.flatten().tolist()[0])


def _forward(q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, *rest: Any) -> None:
    options = Options(*rest)
    _check_shapes(q, k, v, options)
    generator = _dropout_generator(options)
    if options.query_starts is None:
        return _forward_batch(q, k, v, out, lse, options, generator)
    for one in _sequences(q, k, options):
        inputs = one.queries(q), one.keys(k), one.keys(v)
        _forward_batch(*inputs, one.queries(out), one.lse(lse), one.options, generator)


def _backward(*arguments: Any) -> None:
    grad, q, k, v, out, lse, grad_q, grad_k, grad_v, grad_bias, *rest = arguments
    options = Options(*rest)
    _check_shapes(q, k, v, options)
    if not grad.shape == out.shape == (*q.shape[:3], v.shape[3]):
        raise RuntimeError(
            f"the output {list(out.shape)} and its gradient {list(grad.shape)} do not fit "
            f"query {list(q.shape)} and value {list(v.shape)}"
        )
    generator = _dropout_generator(options)
    if options.query_starts is None:
        given, grads = (grad, q, k, v, out), (grad_q, grad_k, grad_v)
        return _backward_batch(given, lse, grads, grad_bias, options, generator)
    for one in _sequences(q, k, options):
        given = one.queries(grad), one.queries(q), one.keys(k), one.keys(v), one.queries(out)
        grads = one.queries(grad_q), one.keys(grad_k), one.keys(grad_v)
        _backward_batch(given, one.lse(lse), grads, None, one.options, generator)


def _check_arguments(first: int, *arguments: Any) -> None:
    """For a dry run. The queries are the argument `first`, and the options are the last ones."""
    q, k, v = arguments[first : first + 3]
    _check_shapes(q, k, v, Options(*arguments[-len(Options._fields) :]))


def _define(name: str, tensors: str, body: Any, first: int) -> None:
    kinds = {float: "float", float | None: "float?", int: "SymInt", bool: "bool"}
    options = [
        f"{kinds.get(kind, 'Tensor?')} {field}" for field, kind in Options.__annotations__.items()
    ]
    torch.library.define(f"manyrank::{name}", f"({tensors}, {', '.join(options)}) -> ()")
    torch.library.impl(f"manyrank::{name}", "cpu", body)
    torch.library.impl(f"manyrank::{name}", "meta", functools.partial(_check_arguments, first))


_define("attention", "Tensor q, Tensor k, Tensor v, Tensor(a!) out, Tensor(b!) lse", _forward, 0)
_define(
    "attention_backward",
    "Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor(a!) grad_q, "
    "Tensor(b!) grad_k, Tensor(c!) grad_v, Tensor(d!)? grad_bias",
    _backward,
    1,
)
