"""Each collective on seeded random shapes, strides, memory formats and types, against the CPU.

The result must equal the CPU's, or the call must be refused or reported. Which of the three is
worked out here by following each element through raw memory, as ProcessGroupNCCL moves it.
"""

import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from torch._prims_common import suggest_memory_format

import manyrank

RANKS, CASES = 3, 100
TYPES = "bool int8 uint8 int32 int64 float16 bfloat16 float32 float64".split()
LAYOUTS = (*["contiguous", "channels_last", "permuted"] * 3, "channels_last", "gaps", "expanded")
FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


class Side(NamedTuple):
    blocks: str  # "one"; or a block for each rank, in a "list" or in one "flat" tensor
    check: str = ""  # PyTorch raises unless its tensors are "contiguous", or "dense"
    at_root: bool = False


@dataclass(frozen=True)
class Form:
    call: Callable[..., object]  # takes the outputs, the inputs and the root
    source: Side
    target: Side
    in_place: bool = False
    copies: str = ""  # what PyTorch moves with copy_: "all", "inputs" or the root's "own" block
    extra_rows: Callable[[int, int], int] = lambda sender, receiver: 0
    is_ring: bool = False  # each rank sends to the next one only


def send_round(out, x, root):
    rank = dist.get_rank()
    calls = [(dist.send, x[0], (rank + 1) % RANKS), (dist.recv, out[0], (rank - 1) % RANKS)]
    for call, tensor, peer in calls[:: 1 if rank == root else -1]:
        call(tensor, peer)


def batch_round(out, x, root):
    rank = dist.get_rank()
    send = dist.P2POp(dist.isend, x[0], (rank + 1) % RANKS)
    for work in dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, out[0], (rank - 1) % RANKS)]):
        work.wait()


def uneven_all_to_all(out, x, root):
    rank, rows = dist.get_rank(), FORMS["all_to_all_single, uneven"].extra_rows
    sent = [rows(rank, peer) for peer in range(RANKS)]
    least = (len(x[0]) - sum(sent)) // RANKS
    received = [least + rows(peer, rank) for peer in range(RANKS)]
    dist.all_to_all_single(out[0], x[0], received, [least + extra for extra in sent])


def coalesced(name):
    def call(out, x, root):
        with dist._coalescing_manager():
            getattr(dist, name)(*([out[0]] if name == "all_reduce" else [out[0], x[0]]))

    return call


ONE, LIST, FLAT = (Side(blocks, "contiguous") for blocks in ("one", "list", "flat"))
ANY_ONE, ANY_LIST, ANY_FLAT, DENSE = Side("one"), Side("list"), Side("flat"), Side("one", "dense")
ROOT_ONE, ROOT_LIST = Side("one", "contiguous", at_root=True), Side("list", at_root=True)
FORMS = {
    "all_reduce": Form(lambda out, x, root: dist.all_reduce(x[0]), ONE, ONE, in_place=True),
    "all_reduce, coalesced": Form(coalesced("all_reduce"), DENSE, DENSE, in_place=True),
    "broadcast": Form(lambda out, x, root: dist.broadcast(out[0], root), ROOT_ONE, ONE, True),
    "reduce": Form(lambda out, x, root: dist.reduce(x[0], root), ONE, ROOT_ONE, in_place=True),
    "all_gather": Form(lambda out, x, root: dist.all_gather(out, *x), ONE, ANY_LIST, copies="all"),
    "all_gather, uneven": Form(
        lambda out, x, root: dist.all_gather(out, *x),
        ONE,
        ANY_LIST,
        extra_rows=lambda sender, receiver: sender,
    ),
    "all_gather_into_tensor": Form(
        lambda out, x, root: dist.all_gather_into_tensor(*out, *x), ONE, FLAT
    ),
    "all_gather, coalesced": Form(coalesced("all_gather_into_tensor"), ANY_ONE, ANY_FLAT),
    "reduce_scatter": Form(
        lambda out, x, root: dist.reduce_scatter(*out, x), ANY_LIST, ONE, copies="inputs"
    ),
    "reduce_scatter, uneven": Form(
        lambda out, x, root: dist.reduce_scatter(*out, x),
        ANY_LIST,
        ONE,
        extra_rows=lambda sender, receiver: receiver,
    ),
    "reduce_scatter_tensor": Form(
        lambda out, x, root: dist.reduce_scatter_tensor(*out, *x), ANY_FLAT, ANY_ONE
    ),
    "reduce_scatter, coalesced": Form(coalesced("reduce_scatter_tensor"), ANY_FLAT, ANY_ONE),
    "all_to_all_single": Form(lambda out, x, root: dist.all_to_all_single(*out, *x), FLAT, FLAT),
    "all_to_all_single, uneven": Form(
        uneven_all_to_all, FLAT, FLAT, extra_rows=lambda sender, receiver: sender + 2 * receiver
    ),
    "all_to_all": Form(
        lambda out, x, root: dist.all_to_all(out, x),
        LIST,
        LIST,
        extra_rows=lambda sender, receiver: sender * receiver,
    ),
    "gather": Form(
        lambda out, x, root: dist.gather(*x, out or None, root), ONE, ROOT_LIST, copies="own"
    ),
    "scatter": Form(
        lambda out, x, root: dist.scatter(*out, x or None, root), ROOT_LIST, ANY_ONE, copies="own"
    ),
    "send and recv": Form(send_round, DENSE, DENSE, is_ring=True),
    "batch_isend_irecv": Form(batch_round, DENSE, DENSE, is_ring=True),
}


def strides_for(shape, layout, order):
    """`order` is a permutation of the dimensions."""
    if layout == "channels_last" and len(shape) in FORMATS:
        return torch.empty(shape, memory_format=FORMATS[len(shape)]).stride()
    if layout == "permuted":
        return torch.empty_permuted(shape, order).stride()
    factor = {"gaps": 2, "expanded": 0}.get(layout, 1)
    strides = torch.empty(shape).stride()
    return [s * (factor if dim <= order[0] else 1) for dim, s in enumerate(strides)]


def memory_of(tensor):
    return tensor.new_empty(0).set_(tensor.untyped_storage())


def copy_with_layout(tensor, device):
    memory = memory_of(tensor).to(device, copy=True)
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def offsets_of(tensor):
    """Of its elements, in row-major order, from the first one."""
    places = torch.arange(len(memory_of(tensor)))
    return places.as_strided(tensor.shape, tensor.stride()).flatten()


def is_dense(tensor):
    return sorted(offsets_of(tensor).tolist()) == list(range(tensor.numel()))


def passes(tensor, check):
    if check == "contiguous":
        return tensor.is_contiguous(memory_format=suggest_memory_format(tensor))
    return check != "dense" or is_dense(tensor)


class Case:
    """All ranks' tensors for one call, on the CPU."""

    def __init__(self, name, seed):
        self.form, self.seed = FORMS[name], seed
        self._random = draw = random.Random(f"{name} {seed}")
        self.root, self._dtype = draw.randrange(RANKS), getattr(torch, draw.choice(TYPES))
        dims = draw.choice([1, 2, 3, 4, 4, 4, 5])
        self._shape = [draw.choice([1, 2, 2, 3, 4]) for _ in range(dims)]
        if draw.random() < 0.1:
            self._shape[0] = 0
        self.is_ordinary = seed % 10 == 0
        usual = ("contiguous", [0]) if self.is_ordinary else self._draw_layout()
        # One layout for all tensors, one for each side, or a few odd ones among them.
        self._usual = [usual, self._draw_layout() if seed % 4 == 1 else usual]
        self._odd_share = 0.3 if seed % 4 == 3 or (seed % 4 == 1 and self.form.in_place) else 0
        self.inputs = [self._draw_side(rank, is_output=False) for rank in range(RANKS)]
        self.outputs = [self._draw_side(rank, is_output=True) for rank in range(RANKS)]
        if self.form.in_place:
            self.inputs = self.outputs = [
                a or b for a, b in zip(self.inputs, self.outputs, strict=True)
            ]

    def _draw_layout(self):
        dims = len(self._shape)
        return self._random.choice(LAYOUTS), self._random.sample(range(dims), dims)

    def _rows(self, sender, receiver):
        return self._shape[0] + self.form.extra_rows(sender, receiver)

    def _block_rows(self, rank, is_output):
        peers = range(RANKS)
        return [self._rows(peer, rank) if is_output else self._rows(rank, peer) for peer in peers]

    def _draw_side(self, rank, is_output):
        side = self.form.target if is_output else self.form.source
        if side.at_root and rank != self.root:
            return []
        rows = self._block_rows(rank, is_output)
        rows = {"one": rows[:1], "list": rows, "flat": [sum(rows)]}[side.blocks]
        return [self._draw_tensor([count, *self._shape[1:]], is_output) for count in rows]

    def _draw_tensor(self, shape, is_output):
        is_odd = self._random.random() < self._odd_share
        layout, order = self._draw_layout() if is_odd else self._usual[is_output]
        if layout == "expanded" and is_output and self.form.copies:
            layout = "gaps"  # copy_ refuses it, but only once the other ranks are in the call
        values = self._random.choices(range(9), k=2 * torch.Size(shape).numel() + 3)
        memory = torch.tensor(values).remainder(2 if self._dtype == torch.bool else 9)
        offset = self._random.randrange(3)
        return memory.to(self._dtype).as_strided(shape, strides_for(shape, layout, order), offset)

    def _moves(self):
        """Each block's sender and receiver."""
        for sender, receiver in itertools.product(range(RANKS), repeat=2):
            if self.form.source.at_root and sender != self.root:
                continue
            if self.form.target.at_root and receiver != self.root:
                continue
            if not self.form.is_ring or receiver == (sender + 1) % RANKS:
                yield sender, receiver

    def _block(self, tensors, rank, peer, is_output):
        """The view of a rank's tensors that goes to the peer or comes from it, and the offsets of
        its elements from where NCCL takes the block to begin."""
        blocks = (self.form.target if is_output else self.form.source).blocks
        whole = tensors[peer if blocks == "list" else 0]
        if blocks != "flat":
            return whole, offsets_of(whole)
        parts = whole.split(self._block_rows(rank, is_output))
        begin = sum(part.numel() for part in parts[:peer])
        return parts[peer], offsets_of(whole)[begin : begin + parts[peer].numel()] - begin

    def refusing_ranks(self):
        sides = (self.inputs, self.form.source.check), (self.outputs, self.form.target.check)
        return [
            rank
            for rank in range(RANKS)
            if not all(passes(x, check) for tensors, check in sides for x in tensors[rank])
        ]

    def findings(self):
        """The kinds that the call deserves, each with the ranks at fault."""
        invalid, scrambled = set(), set()
        for sender, receiver in self._moves():
            if self.form.copies == "all" or (self.form.copies == "own" and sender == receiver):
                continue
            _, read = self._block(self.inputs[sender], sender, receiver, is_output=False)
            output, written = self._block(self.outputs[receiver], receiver, sender, is_output=True)
            in_order = torch.arange(len(read))
            if self.form.copies == "inputs":  # and PyTorch fills output.contiguous()
                invalid |= set() if output.is_contiguous() else {receiver}
                continue
            for rank, offsets in (sender, read), (receiver, written):
                if not torch.equal(offsets.sort().values, in_order):
                    invalid.add(rank)
            if not torch.equal(read, written):
                scrambled |= {sender, receiver}
        mismatch = "p2p-mismatch" if self.form.is_ring else "collective-mismatch"
        found = {"invalid-buffer": invalid} if invalid else {mismatch: scrambled}
        return found if invalid or scrambled else {}

    def expected_memory(self, rank):
        """All of each output's storage, so that the gaps between its elements are compared too."""
        outputs = [copy_with_layout(x, "cpu") for x in self.outputs[rank]]
        senders = [sender for sender, receiver in self._moves() if receiver == rank]
        for sender in senders:
            self._block(outputs, rank, sender, is_output=True)[0].zero_()
        for sender in senders:
            block, _ = self._block(self.inputs[sender], sender, rank, is_output=False)
            self._block(outputs, rank, sender, is_output=True)[0].add_(block)
        return [memory_of(x) for x in outputs]

    def run(self, rank):
        inputs = [copy_with_layout(x, "cuda") for x in self.inputs[rank]]
        outputs = [copy_with_layout(x, "cuda") for x in self.outputs[rank]]
        self.form.call(inputs if self.form.in_place else outputs, inputs, self.root)
        return [memory_of(x).cpu() for x in (inputs if self.form.in_place else outputs)]


def cases_of(name):
    return [Case(name, seed) for seed in range(CASES)]


@pytest.mark.parametrize("name", FORMS)
def test_a_result_equals_the_cpus_or_pytorch_refuses_the_call(name):
    def body(rank):
        compared = []
        for case in cases_of(name):
            if refusing := case.refusing_ranks():
                # A rank of a ring could refuse its second tensor after sending its first.
                if rank in refusing and not case.form.is_ring:
                    with pytest.raises(ValueError, match=r"contiguous|dense"):
                        case.run(rank)
            elif not case.findings():
                message = f"seed {case.seed}"
                got, expected = case.run(rank), case.expected_memory(rank)
                torch.testing.assert_close(got, expected, rtol=0, atol=0, msg=message)
                compared.append(case.seed)
        return compared

    compared = manyrank.run(body, ranks=RANKS, fatal="warnings")[0]
    cases = cases_of(name)
    assert {case.seed for case in cases if case.is_ordinary} <= set(compared)
    inputs = [x for seed in compared for side in cases[seed].inputs for x in side]
    assert not all(x.is_contiguous() for x in inputs)


@pytest.mark.parametrize("name", [name for name, form in FORMS.items() if form.copies != "all"])
@pytest.mark.parametrize("most", [2, pytest.param(CASES, marks=pytest.mark.slow)])
def test_a_call_that_would_go_wrong_is_reported(name, most):
    cases = [case for case in cases_of(name) if not case.refusing_ranks() and case.findings()]
    assert cases
    form = FORMS[name]
    lines = {line for _, _, line in form.call.__code__.co_lines()}
    for case in cases[:most]:
        with pytest.raises(manyrank.FindingError) as caught:
            manyrank.run(lambda rank, seed=case.seed: Case(name, seed).run(rank), ranks=RANKS)
        ((kind, ranks),) = case.findings().items()
        error = caught.value
        assert error.kind == kind, f"seed {case.seed}: {error}"
        # A finding is about one problem, or one of the calls that a form is made of.
        assert error.ranks and set(error.ranks) <= ranks, f"seed {case.seed}: {error}"
        assert {site["line"] for site in error.sites} <= lines
        assert {site["rank"] for site in error.sites} == set(error.ranks)
