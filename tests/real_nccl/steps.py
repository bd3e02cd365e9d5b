"""Runs NCCL's kernels one step at a time, in NumPy. It shares nothing with manyrank's plans.

Values are float64, rounded after each operation to the precision of their type.
"""

import numpy as np

from tests.real_nccl.calls import AVG, BFLOAT16, FLOAT32, WIDTHS

PRECISION = {FLOAT32: 24, BFLOAT16: 8}


def rounded(values, type):
    fractions, exponents = np.frexp(values)
    return np.ldexp(np.rint(np.ldexp(fractions, PRECISION[type])), exponents - PRECISION[type])


def to_bytes(values, type):
    bits = values.astype(np.float32).view(np.uint32)
    return (bits if type == FLOAT32 else (bits >> 16).astype(np.uint16)).tobytes()


def _even_registers():
    """For each 8 bytes that a warp takes under LL128: whether they lie in an even register."""
    words = []
    for load in range(4):
        for thread in range(32):
            if thread % 8 != 7:
                words += [True, False]
            elif load % 2 == 0:  # its odd registers will hold flags, so it moves one word on
                words += [True, True]
    return np.array(words)


EVEN_REGISTERS = _even_registers()


class Kernel:
    """One channel of one call. `inputs` has each rank's, and `chunk` counts elements."""

    def __init__(self, call, protocol, inputs, chunk):
        self._call, self._protocol, self._inputs, self._chunk = call, protocol, inputs, chunk
        self._ranks = len(inputs)
        self._scale = rounded(rounded(1 / self._ranks, FLOAT32), call.type)

    def ring_all_reduce(self, ring, begin, end):
        results, size = [], self._chunk
        for loop in range(begin, end, self._ranks * self._chunk):
            if end - loop < self._ranks * size:
                pack = 16 // WIDTHS[self._call.type]
                size = -((loop - end) // (self._ranks * pack)) * pack
            starts = [min(end, loop + chunk * size) for chunk in range(self._ranks)]
            results += self._pass_around(ring, [slice(at, min(end, at + size)) for at in starts])
        return np.concatenate(results)

    def ring_reduce_scatter(self, ring, begin, end):
        """By rank."""
        blocks = [rank * self._call.count for rank in ring]
        results = self._pass_around(ring, [slice(at + begin, at + end) for at in blocks])
        return [results[ring.index(rank)] for rank in range(self._ranks)]

    def ring_reduce(self, ring, begin, end):
        value, position = None, ring.index(self._call.root)
        for rank in ring[position + 1 :] + ring[: position + 1]:
            value = self._step(rank, slice(begin, end), value)
        return value

    def tree_all_reduce(self, children, begin, end):
        def sent_up_by(rank):
            first, *others = [sent_up_by(child) for child in children[rank]] or [None]
            value = self._step(rank, slice(begin, end), first)
            for other in others:
                value = rounded(value + other, self._call.type)
            return value

        (root,) = set(range(self._ranks)).difference(*children)
        return sent_up_by(root)

    def pat_reduce_scatter(self, begin, end):
        """By rank, for four. The farthest pair adds first, and the nearest rank's value is last."""
        assert self._ranks == 4
        results = []
        for rank in range(4):
            part = slice(rank * self._call.count + begin, rank * self._call.count + end)
            value = None
            for distance in (3, 2, 0, 1):
                value = self._step((rank - distance) % 4, part, value)
            results.append(value)
        return results

    def _pass_around(self, ring, chunks):
        """All positions send at once, each its own chunk last. Returns what each is left with."""
        sent = [None] * self._ranks
        for step in range(1, self._ranks + 1):
            sent = [
                self._step(rank, chunks[(position - step) % self._ranks], sent[position - 1])
                for position, rank in enumerate(ring)
            ]
        return sent

    def _step(self, rank, part, received):
        own, type = self._inputs[rank][part], self._call.type
        if self._call.reduction == AVG:
            own = own * self._scale
            if received is None:
                return rounded(own, type)
            own = np.where(self._is_fused(len(own)), own, rounded(own, type))
        return own if received is None else rounded(own + received, type)

    def _is_fused(self, count):
        if self._protocol != "LL128":
            return True
        return self._call.type == FLOAT32 and np.resize(EVEN_REGISTERS.repeat(2), count)
