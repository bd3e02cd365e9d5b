"""flex_attention in blocks, where PyTorch's own fallback keeps all scores.

Like the compiled kernel, it skips the blocks that the BlockMask does not list, and ignores mask_mod
in those that it lists as full. A score_mod may make device tensors of its own, so all this runs as
ordinary device ops. Their temporaries do not count as device memory, since that kernel has none.
"""

import contextlib
import functools
import math
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from manyrank.torch_compat import dry_run
from manyrank.torch_compat.attention.entry_points import empty_in_layout
from manyrank.torch_compat.attention.kernel import by_key_head, grouped_product
from manyrank.torch_compat.registry import Patches
from manyrank.torch_compat.state import native

PATCHES = Patches("flex_attention's kernels need Inductor", after_import="torch._higher_order_ops")

# A tile is some queries with all keys that they can see. It has this many scores, or a quarter as
# many as the queries have elements if that is more.
TILE_SCORES = 1 << 18
# The op gives and takes logarithms to base 2.
LN_2 = math.log(2)

# Unlike Tensor.tolist(), this is no host sync, which would hide races that a GPU has.
torch.library.define("manyrank::read_flags", "(Tensor flags) -> bool[]")
torch.library.impl("manyrank::read_flags", "cpu", lambda flags: flags.flatten().tolist())


class _Tile(NamedTuple):
    rows: slice
    indices: tuple[Tensor, ...]  # of the batch, the heads, the queries and the keys
    k: Tensor
    v: Tensor
    products: Tensor  # the scores before score_mod
    scores: Tensor  # -inf where hidden
    visible: Tensor


def _widened(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


@contextlib.contextmanager
def _uncounted() -> Iterator[None]:
    before = native().set_allocations_counted(False)
    try:
        yield
    finally:
        native().set_allocations_counted(before)


def _on_device(*values: object) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor) and value.is_cuda]


def _run_or_capture(work: Callable[..., None], *arguments: Any) -> None:
    """A CUDA graph records it as one kernel, so each replay skips blocks by the mask it finds."""
    if not torch.cuda.is_current_stream_capturing():
        with _uncounted():
            return work(*arguments)
    recorded = tree_map_only(Tensor, lambda x: native().unowned(x) if x.is_cuda else x, arguments)
    again = functools.partial(_replay, work, recorded)
    replay = functools.partial(native().call_at, *native().caller_site(), again)
    native().capture_kernel("flex_attention", _on_device(arguments), replay)


def _replay(work: Callable[..., None], arguments: tuple[Any, ...]) -> None:
    with torch.inference_mode(), torch.autocast("cuda", enabled=False), _uncounted():
        work(*arguments)


def _map_over_tile(function: Callable[..., Any], *arguments: Any, dims: Any, out: Any = 0) -> Any:
    """Calls a function of single scores and indices. In `dims`, None stands for the four indices,
    0 for a tensor with the tile's shape, and "shared" for a buffer."""
    for axis in reversed(range(4)):
        own = [0 if other == axis else None for other in range(4)]
        in_dims = [d for dim in dims for d in (own if dim is None else [None if dim else 0])]
        function = torch.vmap(function, tuple(in_dims), out)
    with torch._dynamo._trace_wrapped_higher_order_op.TransformGetItemToIndex():
        return function(*arguments)


def _listed(counts: Tensor, indices: Tensor, blocks: int) -> Tensor:
    """Turns a BlockMask's lists of key blocks into a table of flags."""
    is_used = torch.arange(indices.shape[-1], device=counts.device) < counts[..., None]
    places = torch.where(is_used, indices, blocks).long().clamp_(0, blocks)
    table = counts.new_zeros((*counts.shape, blocks + 1), dtype=torch.bool)
    return table.scatter_(-1, places, True)[..., :blocks]


def _tiles(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    score_mod: Callable[..., Any],
    block_mask: tuple[Any, ...],
    scale: float,
    score_buffers: tuple[Any, ...],
    mask_buffers: tuple[Any, ...],
) -> Iterator[_Tile]:
    _, _, counts, indices, full_counts, full_indices, *_, height, width, mask_mod = block_mask
    batch, heads, queries, keys = (
        torch.arange(size, device=q.device) for size in (*q.shape[:3], k.shape[2])
    )
    blocks = -(-len(keys) // width)
    partial = _listed(counts, indices, blocks)
    full = torch.zeros_like(partial)
    if full_counts is not None:
        full = _listed(full_counts, full_indices, blocks)
    # The kernel repeats a mask that has fewer batches or heads than the queries.
    partial, full = (x.view((1,) * (4 - x.dim()) + x.shape) for x in (partial, full))
    needed = (partial | full).flatten(0, 1).any(0)
    owners = batch[:, None] % partial.shape[0], heads % partial.shape[1]
    flags = torch.ops.manyrank.read_flags(needed)
    for row, top in enumerate(range(0, len(queries), height)):
        own = flags[row * blocks : (row + 1) * blocks]
        spans = [keys[at * width : (at + 1) * width] for at, flag in enumerate(own) if flag]
        if not spans:
            continue
        columns = torch.cat(spans)
        tile_k, tile_v = (_widened(x.index_select(2, columns)) for x in (k, v))
        is_partial, is_full = (
            x[:, :, row][owners][:, :, None, columns // width] for x in (partial, full)
        )
        step = max(1, max(TILE_SCORES, q.numel() // 4) // max(1, is_full.numel()))
        bottom = min(top + height, len(queries))
        for start in range(top, bottom, step):
            rows = slice(start, min(start + step, bottom))
            at = batch, heads, queries[rows], columns
            products = grouped_product(_widened(q[:, :, rows]), tile_k.mT).mul_(scale)
            shared = ["shared"] * len(mask_buffers)
            passes = _map_over_tile(mask_mod, *at, *mask_buffers, dims=[None, *shared])
            visible = is_full | (is_partial & passes)
            shared = ["shared"] * len(score_buffers)
            scores = _map_over_tile(
                score_mod, products, *at, *score_buffers, dims=[0, None, *shared]
            )
            scores = torch.where(visible, scores.to(products.dtype), -torch.inf)
            yield _Tile(rows, at, tile_k, tile_v, products, scores, visible)


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    score_mod: Callable[..., Any],
    block_mask: tuple[Any, ...],
    scale: float,
    kernel_options: dict[str, Any],
    score_buffers: tuple[Any, ...] = (),
    mask_buffers: tuple[Any, ...] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    if len(k) not in (1, len(q)):
        raise RuntimeError(f"Bq and Bkv must broadcast. Got Bq={len(q)} and Bkv={len(k)}")
    out = empty_in_layout(q, v.shape[3]).zero_()
    lse = _widened(q.new_empty(0)).new_full(q.shape[:3], -torch.inf)
    tops = lse.clone()
    given = q, k, v, score_mod, block_mask, scale, score_buffers, mask_buffers
    if dry_run.is_on():
        native().notice("dry run: flex_attention was skipped, so it applied no score_mod")
        dry_run.skip_kernel(_on_device(given), [out, lse, tops])
        if _is_uncompiled():
            _hold_all_scores(lse, k.shape[2])
        return out, lse, tops
    _run_or_capture(_attend, given, out, lse, tops)
    return out, lse.div_(LN_2), tops.div_(LN_2)


def _is_uncompiled() -> bool:
    """Dynamo replaces the code of what it compiles, so only an eager call has the original."""
    code = torch.nn.attention.flex_attention.flex_attention.__code__
    return any(frame.f_code is code for frame, _ in traceback.walk_stack(None))


def _hold_all_scores(lse: Tensor, keys: int) -> None:
    """As PyTorch's fallback does: before score_mod, after it, and after the softmax."""
    native().notice("dry run: flex_attention is not compiled, so a GPU holds all of its scores")
    held = [lse.new_empty((*lse.shape, keys)) for _ in range(3)]
    del held


def _attend(given: tuple[Any, ...], out: Tensor, lse: Tensor, tops: Tensor) -> None:
    for tile in _tiles(*given):
        top = tile.scores.amax(3, keepdim=True)
        is_empty = top == -torch.inf
        weights = tile.scores.sub_(top.masked_fill(is_empty, 0)).exp_()
        total = weights.sum(3, keepdim=True).masked_fill_(is_empty, 1)
        out[:, :, tile.rows] = grouped_product(weights, tile.v) / total
        lse[:, :, tile.rows] = (top + total.log())[..., 0]
        tops[:, :, tile.rows] = top[..., 0]


def _backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    grad: Tensor | None,
    grad_lse: Tensor | None,
    score_mod: Callable[..., Any],
    joint: torch.fx.GraphModule,
    block_mask: tuple[Any, ...],
    scale: float,
    kernel_options: dict[str, Any],
    score_buffers: tuple[Any, ...] = (),
    mask_buffers: tuple[Any, ...] = (),
) -> tuple[Any, ...]:
    """`joint` maps a score, its indices and its gradient to the gradients of score_mod's inputs."""
    grad = torch.zeros_like(out) if grad is None else grad
    grads = [empty_in_layout(x, x.shape[3]).zero_() for x in (q, k, v)]
    # Its results are for the score, its four indices and then the buffers. None means no gradient.
    parts = joint.graph.output_node().args[0][5:]
    buffer_grads = tuple(
        None if part is None else buffer.new_zeros(buffer.shape)
        for buffer, part in zip(score_buffers, parts, strict=True)
    )
    given = q, k, v, score_mod, block_mask, scale, score_buffers, mask_buffers
    if dry_run.is_on():
        inputs = _on_device(given, out, lse, grad, grad_lse)
        dry_run.skip_kernel(inputs, _on_device(grads, buffer_grads))
    else:
        _run_or_capture(_add_gradients, given, out, lse, grad, grad_lse, joint, grads, buffer_grads)
    return *grads, buffer_grads


def _add_gradients(
    given: tuple[Any, ...],
    out: Tensor,
    lse: Tensor,
    grad: Tensor,
    grad_lse: Tensor | None,
    joint: Callable[..., Any],
    grads: list[Tensor],
    buffer_grads: tuple[Any, ...],
) -> None:
    q, *_, scale, score_buffers, _ = given
    grad_q, grad_k, grad_v = grads[0], _widened(grads[1]), _widened(grads[2])
    sums: list[Any] = [None] * len(score_buffers)
    lse = (lse * LN_2).masked_fill_(lse == -torch.inf, 0)
    for tile in _tiles(*given):
        rows, columns = tile.rows, tile.indices[3]
        tile_grad = _widened(grad[:, :, rows])
        weights = tile.scores.sub_(lse[:, :, rows, None]).exp_()
        means = (tile_grad * out[:, :, rows]).sum(3, keepdim=True)
        if grad_lse is not None:
            means -= grad_lse[:, :, rows, None] / LN_2
        grad_scores = grouped_product(tile_grad, tile.v.mT).sub_(means).mul_(weights)
        grad_scores, _, _, _, _, *parts = _map_over_tile(
            joint,
            *(tile.products, *tile.indices, grad_scores, *score_buffers),
            dims=[0, None, 0, *["shared"] * len(sums)],
            out=[0, *[None] * (4 + len(sums))],
        )
        for at, part in enumerate(parts):
            if isinstance(part, Tensor):
                sums[at] = _widened(part) if sums[at] is None else sums[at] + part
        grad_scores = torch.where(tile.visible, grad_scores.to(weights.dtype), 0).mul_(scale)
        grad_q[:, :, rows] = grouped_product(grad_scores, tile.k)
        for total, left, right in (
            (grad_k, grad_scores, _widened(q[:, :, rows])),
            (grad_v, weights, tile_grad),
        ):
            part = by_key_head(left, total).mT @ by_key_head(right, total)
            total.index_add_(2, columns, part.sum_to_size(len(total), *part.shape[1:]))
    grads[1].copy_(grad_k)
    grads[2].copy_(grad_v)
    for total, buffer_grad in zip(sums, buffer_grads, strict=True):
        if total is not None:
            buffer_grad.copy_(total)


@PATCHES.edit("torch._higher_order_ops.flex_attention")
def _register_forward(op: Any) -> None:
    op.py_impl(torch._C.DispatchKey.CUDA)(_forward)


@PATCHES.edit("torch._higher_order_ops.flex_attention_backward")
def _register_backward(op: Any) -> None:
    op.py_impl(torch._C.DispatchKey.CUDA)(_backward)
