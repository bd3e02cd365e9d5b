"""NVIDIA's libdevice, by symbol. Floats are computed in float64, and the caller rounds them."""

import functools
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from manyrank.torch_compat.refusals import refusal

Function = Callable[..., Any]


def call(symbol: str, args: list[Any]) -> Any:
    """`symbol` is a name such as "__nv_tanhf", and `args` are arrays of one shape."""
    name = symbol.removeprefix("__nv_")
    if name in ON_BITS:
        return ON_BITS[name](*args)
    wide = [arg.astype(np.float64) if arg.dtype.kind == "f" else arg for arg in args]
    return _function_named(name)(*wide)


@functools.cache
def _function_named(name: str) -> Function:
    if conversion := re.fullmatch(r"(?:float|double)2u?(?:int|ll)_(r[nzdu])", name):
        return ROUNDINGS[conversion[1]]
    if re.fullmatch(r"\w+2(float|double)_rn", name):
        return np.asarray
    # An f or a d at either end gives the type. Rounding to nearest is what the caller does.
    plain = name.removeprefix("fast_").removesuffix("_rn")
    for stem in (plain, re.sub("[fd]$", "", plain), re.sub("^[fd]", "", plain)):
        if stem in FUNCTIONS:
            return FUNCTIONS[stem]
    return refusal(f"libdevice's {name} in a Triton kernel", "write it with tl's functions")


def _special(name: str) -> Function:
    """A function of torch.special, out of sight of the program's dispatch modes."""

    def compute(values: Any) -> Any:
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            return getattr(torch.special, name)(torch.from_numpy(values)).numpy()

    return compute


def _norm(*parts: Any) -> Any:
    return functools.reduce(np.hypot, parts)


def _round_half_away(x: Any) -> Any:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _gamma(x: Any) -> Any:
    sign = np.where((x < 0) & (np.floor(x) % 2 == 1), -1.0, 1.0)
    size = np.where((x < 0) & (x == np.floor(x)), np.nan, np.exp(_special("gammaln")(x)))
    return np.where(x == 0, 1 / x, sign * size)


def _count(count: Callable[[int, int], int]) -> Function:
    """`count` takes an integer's bits as an unsigned number, and how many they are."""
    return lambda x: np.vectorize(lambda one: count(int(one), 8 * x.itemsize))(
        x.view(f"u{x.itemsize}")
    )


ROUNDINGS: dict[str, Function] = {"rn": np.rint, "rz": np.trunc, "rd": np.floor, "ru": np.ceil}

_AS_IN_NUMPY = """add cbrt ceil copysign cos cosh exp exp2 expm1 fabs floor fmod hypot isinf isnan
    ldexp log log10 log1p log2 rint signbit sin sinh sqrt tan tanh trunc"""
_INVERSES = "acos acosh asin asinh atan atan2 atanh"

FUNCTIONS: dict[str, Function] = {
    **{name: getattr(np, name) for name in _AS_IN_NUMPY.split()},
    **{name: getattr(np, f"arc{name[1:]}") for name in _INVERSES.split()},
    **{name: _special(name) for name in "erf erfc erfcx erfinv".split()},
    **{name: _special(f"bessel_{name}") for name in "j0 j1 y0 y1".split()},
    **dict.fromkeys(("abs", "llabs"), np.abs),
    **dict.fromkeys(("div", "fdivide"), np.divide),
    **dict.fromkeys(("finite", "isfinite"), np.isfinite),
    **dict.fromkeys(("nearbyint", "llrint"), np.rint),
    **dict.fromkeys(("norm3d", "norm4d"), _norm),
    **dict.fromkeys(("pow", "powi"), np.power),
    **dict.fromkeys(("rhypot", "rnorm3d", "rnorm4d"), lambda *parts: 1 / _norm(*parts)),
    **dict.fromkeys(("round", "llround"), _round_half_away),
    "cospi": lambda x: np.cos(np.pi * np.fmod(x, 2)),
    "cyl_bessel_i0": _special("i0"),
    "cyl_bessel_i1": _special("i1"),
    "erfcinv": lambda x: -_special("ndtri")(x / 2) / math.sqrt(2),
    "exp10": lambda x: 10.0**x,
    "fdim": lambda x, y: np.maximum(x - y, 0),
    "fma": lambda x, y, z: x * y + z,
    "lgamma": _special("gammaln"),
    "mul": np.multiply,
    "normcdf": _special("ndtr"),
    "normcdfinv": _special("ndtri"),
    "rcbrt": lambda x: 1 / np.cbrt(x),
    "rcp": lambda x: 1 / x,
    "remainder": lambda x, y: x - y * np.rint(x / y),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "saturate": lambda x: np.fmin(np.fmax(x, 0), 1),
    "scalbn": np.ldexp,
    "sinpi": lambda x: np.sin(np.pi * np.fmod(x, 2)),
    "sub": np.subtract,
    "tgamma": _gamma,
}

# These depend on the width of their arguments' own type.
ON_BITS: dict[str, Function] = {
    **dict.fromkeys(("nextafter", "nextafterf"), np.nextafter),
    **dict.fromkeys(("clz", "clzll"), _count(lambda bits, width: width - bits.bit_length())),
    **dict.fromkeys(("ffs", "ffsll"), _count(lambda bits, width: (bits & -bits).bit_length())),
    **dict.fromkeys(("popc", "popcll"), _count(lambda bits, width: bits.bit_count())),
    **dict.fromkeys(
        ("float_as_int", "float_as_uint", "double_as_longlong"), lambda x: x.view(f"i{x.itemsize}")
    ),
    **dict.fromkeys(
        ("int_as_float", "uint_as_float", "longlong_as_double"), lambda x: x.view(f"f{x.itemsize}")
    ),
}
