"""The collectives of a recording. It holds their names, so a name fixes its inputs for good."""

import hashlib
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

BUFFER_BYTES = 65536
CHUNK_BYTES = BUFFER_BYTES // 2
ROOT = 1
LARGEST_COUNT = 1 << 21
QUIET_NAN = 0x7FF8000000000000

# In NCCL's order, with their bytes.
TYPES = {
    "int8": 1, "uint8": 1, "int32": 4, "uint32": 4, "int64": 8, "uint64": 8, "float16": 2,
    "float32": 4, "float64": 8, "bfloat16": 2, "float8_e4m3": 1, "float8_e5m2": 1,
}  # fmt: skip
OPS = ("sum", "prod", "max", "min", "avg", "premul_sum")
REDUCTIONS = ("all_reduce", "reduce", "reduce_scatter")
COPIES = ("broadcast", "all_gather", "gather", "scatter", "all_to_all")

# For each floating type: the highest bytes of values of mixed size near 1, and its mantissa's bits.
FLOATS = {
    "float16": (range(0x30, 0x48), 10),
    "float32": (range(0x3D, 0x42), 23),
    "float64": (range(0x3F, 0x41), 52),
    "bfloat16": (range(0x3D, 0x42), 7),
    "float8_e4m3": (range(0x28, 0x48), 3),
    "float8_e5m2": (range(0x30, 0x48), 2),
}


@dataclass(frozen=True)
class Case:
    collective: str
    type: str
    op: str  # "copy" if it reduces nothing
    count: int  # of one block
    values: str = "plain"  # or "edges": zeros, subnormals, the largest, infinities and NaN

    @classmethod
    def named(cls, name: str) -> "Case":
        words = name.split(" ")
        if len(words) == 5 and words[3].isascii() and words[3].isdigit():
            case = cls(words[0], words[1], words[2], int(words[3]), words[4])
            if (
                case.collective in (COPIES if case.op == "copy" else REDUCTIONS)
                and case.type in TYPES
                and case.op in (*OPS, "copy")
                and 0 < case.count <= LARGEST_COUNT
                and (case.values == "plain" or (case.values == "edges" and case.type in FLOATS))
            ):
                return case
        raise ValueError(f"there is no case {name!r}")

    def __str__(self) -> str:
        return f"{self.collective} {self.type} {self.op} {self.count} {self.values}"

    @property
    def type_number(self) -> int:
        return list(TYPES).index(self.type)

    @property
    def op_number(self) -> int:
        return 0 if self.op == "copy" else OPS.index(self.op)

    def input(self, rank: int, ranks: int) -> bytes:
        blocks = ranks if self.collective in ("reduce_scatter", "scatter", "all_to_all") else 1
        make = _edges if self.values == "edges" else _plain
        return make(self.type, blocks * self.count, f"{self} {rank}/{ranks}")

    def scale(self) -> bytes:
        """The factor of premul_sum, on every rank."""
        return _plain(self.type, 1, f"{self} scale")

    def output_size(self, rank: int, ranks: int) -> int:
        if self.collective in ("reduce", "gather") and rank != ROOT:
            return 0
        blocks = ranks if self.collective in ("all_gather", "gather", "all_to_all") else 1
        return blocks * self.count * TYPES[self.type]

    def comparable(self, output: bytes) -> bytes:
        """Gives all NaNs of a float64 reduction the same bits, since a GPU may keep payloads."""
        if self.type != "float64" or self.op == "copy":
            return output
        layout, infinity, magnitude = f"<{len(output) // 8}Q", 0x7FF << 52, (1 << 63) - 1
        words = struct.unpack(layout, output)
        return struct.pack(layout, *(QUIET_NAN if w & magnitude > infinity else w for w in words))


def cases_for(ranks: int) -> Iterator[Case]:
    for type, width in TYPES.items():
        loop = ranks * CHUNK_BYTES // width  # an all-reduce goes round the ring once for so many
        for op in OPS:
            yield Case("all_reduce", type, op, loop + 1001)
            yield Case("reduce", type, op, 333)
            yield Case("reduce_scatter", type, op, 77)
            if type in FLOATS:
                yield Case("all_reduce", type, op, 509, "edges")
        for collective in COPIES:
            yield Case(collective, type, "copy", 45)
        if type in ("float32", "bfloat16"):
            chunk, pack = CHUNK_BYTES // width, 16 // width
            for count in (1, ranks * pack + 1, chunk + 1, loop - 1, loop, loop + 1, 2 * loop + 7):
                yield Case("all_reduce", type, "sum", count)
            for collective in REDUCTIONS[1:]:
                yield Case(collective, type, "sum", chunk + 3)


def digest_of(data: bytes) -> bytes:
    """Of one rank's output."""
    return hashlib.sha256(data).digest()[:8]


def combined(digests: Iterable[bytes]) -> str:
    """A case's digest, from those of its ranks in order."""
    return digest_of(b"".join(digests)).hex()


def _noise(seed: str, size: int) -> bytes:
    return hashlib.shake_128(seed.encode()).digest(size)


def _plain(type: str, count: int, seed: str) -> bytes:
    width = TYPES[type]
    data = bytearray(_noise(seed, count * width))
    if type in FLOATS:
        highest = FLOATS[type][0]
        table = bytes(byte & 0x80 | highest[(byte & 0x7F) % len(highest)] for byte in range(256))
        data[width - 1 :: width] = data[width - 1 :: width].translate(table)
    return bytes(data)


def _edges(type: str, count: int, seed: str) -> bytes:
    """One element in four is an edge, so that most sums meet one or two."""
    width, mantissa = TYPES[type], FLOATS[type][1]
    sign, normal = 1 << (8 * width - 1), 1 << mantissa
    infinity = sign - normal
    edges = (0, 0, 1, normal - 1, normal, infinity - 1, infinity, sign - 1)
    data = bytearray(_plain(type, count, seed))
    for index, byte in enumerate(_noise(f"{seed} edges", count)):
        if byte < 64:
            bits = edges[byte % 8] | (sign if byte & 8 else 0)
            data[index * width : (index + 1) * width] = bits.to_bytes(width, "little")
    return bytes(data)
