"""MPI's constants, operations and datatypes, as mpi4py has them."""

import functools
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from manyrank.stand_ins.mpi.errors import Partial

# Open MPI's numbers.
ANY_SOURCE, ANY_TAG, PROC_NULL, UNDEFINED = -1, -1, -2, -32766
COMM_TYPE_SHARED = 0
THREAD_SINGLE, THREAD_FUNNELED, THREAD_SERIALIZED, THREAD_MULTIPLE = range(4)
IN_PLACE = object()


@dataclass(frozen=True)
class Op(Partial):
    name: str
    on_objects: Callable[[Any, Any], Any]
    ufunc: str = ""  # NumPy's name for it

    def __call__(self, first: Any, second: Any) -> Any:
        return self.on_objects(first, second)


def fold(op: Callable[[Any, Any], Any], values: Iterable[Any]) -> Any:
    return functools.reduce(op, values)


def name_of(op: object) -> str:
    return op.name if isinstance(op, Op) else "a function"


SUM = Op("SUM", operator.add, "add")
OPS = (
    SUM,
    Op("PROD", operator.mul, "multiply"),
    Op("MAX", max, "maximum"),
    Op("MIN", min, "minimum"),
    Op("LAND", lambda first, second: first and second, "logical_and"),
    Op("LOR", lambda first, second: first or second, "logical_or"),
    Op("LXOR", lambda first, second: bool(first) != bool(second), "logical_xor"),
    Op("BAND", operator.and_, "bitwise_and"),
    Op("BOR", operator.or_, "bitwise_or"),
    Op("BXOR", operator.xor, "bitwise_xor"),
    Op("MAXLOC", lambda *pairs: max(sorted(pairs, key=lambda p: p[1]), key=lambda p: p[0])),
    Op("MINLOC", min),
)


@dataclass(frozen=True)
class Datatype(Partial):
    code: str  # NumPy's
    size: int

    def Get_size(self) -> int:
        return self.size


# Each C type of a 64-bit Linux.
DATATYPES = {
    name: Datatype(code, int(code[1:]))
    for code, names in {
        "b1": "BOOL C_BOOL",
        "i1": "CHAR SIGNED_CHAR INT8_T",
        "u1": "BYTE UNSIGNED_CHAR UINT8_T",
        "i2": "SHORT INT16_T",
        "u2": "UNSIGNED_SHORT UINT16_T",
        "i4": "INT INT32_T INTEGER",
        "u4": "UNSIGNED UNSIGNED_INT UINT32_T",
        "i8": "LONG LONG_LONG INT64_T",
        "u8": "UNSIGNED_LONG UNSIGNED_LONG_LONG UINT64_T",
        "f4": "FLOAT REAL",
        "f8": "DOUBLE DOUBLE_PRECISION",
        "c8": "COMPLEX C_FLOAT_COMPLEX",
        "c16": "DOUBLE_COMPLEX C_DOUBLE_COMPLEX",
    }.items()
    for name in names.split()
}
