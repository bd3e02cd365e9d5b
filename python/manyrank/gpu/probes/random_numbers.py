"""Seeded random numbers and dropout masks, and how far each call moves the generator."""

import ctypes
import functools
import hashlib
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from manyrank.gpu.batch import Json

Draw = Callable[[int], Tensor]

SEED = 0x1234_5678_9ABC  # it fills both halves of Philox's key
# An H100's threads draw 1,081,344 numbers in one round. Dropout has another layout for odd sizes.
SIZES = (1000, 1001, 1_200_000, 1_200_001)
SAMPLES = 12
RAW_ELEMENTS = 2500
# A GPU's sine and logarithm are approximate, so what passes through them agrees only to rounding.
TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def _empty(size: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(size, dtype=dtype, device="cuda")


def _ramp(size: int) -> Tensor:
    """Probabilities that every type and device holds exactly."""
    return ((torch.arange(size) % 63 + 1) / 64).cuda()


def _kept(size: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return F.dropout(_empty(size, dtype).fill_(1), 0.3) != 0


def _second_call(size: int) -> Tensor:
    _empty(size).uniform_()
    return _empty(size).uniform_()


def _from_own_generator(size: int) -> Tensor:
    generator = torch.Generator("cuda").manual_seed(7)
    generator.set_offset(400)
    return _empty(size).uniform_(generator=generator)


EXACT: dict[str, Draw] = {
    "rand float32": lambda n: torch.rand(n, device="cuda"),
    "rand float64": lambda n: torch.rand(n, device="cuda", dtype=torch.float64),
    "rand float16": lambda n: torch.rand(n, device="cuda", dtype=torch.float16),
    "rand bfloat16": lambda n: torch.rand(n, device="cuda", dtype=torch.bfloat16),
    "rand, second call": _second_call,
    "rand, own generator with an offset": _from_own_generator,
    "uniform_ from -2 to 3": lambda n: _empty(n).uniform_(-2, 3),
    "uniform_ of every other element": lambda n: _empty(2 * n)[::2].uniform_(),
    "uniform_ of a transpose": lambda n: _empty(2 * n).view(2, n).t().uniform_(),
    "randint below 1000": lambda n: torch.randint(1000, (n,), device="cuda"),
    "randint below 2**40": lambda n: torch.randint(2**40, (n,), device="cuda"),
    "random_ int32": lambda n: _empty(n, torch.int32).random_(),
    "bernoulli_ of a number": lambda n: _empty(n).bernoulli_(0.3),
    "bernoulli of a tensor": lambda n: torch.bernoulli(_ramp(n)),
    "randperm": lambda n: torch.randperm(n, device="cuda"),
    "multinomial with replacement": lambda n: torch.multinomial(_ramp(8), n, replacement=True),
    "multinomial without replacement": lambda n: torch.multinomial(_ramp(n), 16),
    "dropout float32": _kept,
    "dropout float64": lambda n: _kept(n, torch.float64),
    "dropout float16": lambda n: _kept(n, torch.float16),
    "dropout bfloat16": lambda n: _kept(n, torch.bfloat16),
    "dropout in place": lambda n: F.dropout(_empty(n).fill_(1), 0.3, inplace=True) != 0,
    "dropout of every other element": lambda n: F.dropout(_empty(2 * n).fill_(1)[::2], 0.3) != 0,
    "dropout of a transpose": lambda n: F.dropout(_empty(2 * n).fill_(1).view(2, n).t(), 0.3) != 0,
}
ROUNDED: dict[str, Draw] = {
    "randn float32": lambda n: torch.randn(n, device="cuda"),
    "randn float64": lambda n: torch.randn(n, device="cuda", dtype=torch.float64),
    "randn float16": lambda n: torch.randn(n, device="cuda", dtype=torch.float16),
    "randn bfloat16": lambda n: torch.randn(n, device="cuda", dtype=torch.bfloat16),
    "normal_ around 1": lambda n: _empty(n).normal_(1, 0.5),
    "exponential_": lambda n: _empty(n).exponential_(),
}


def _bytes_of(values: Tensor) -> bytes:
    packed = values.contiguous()
    return ctypes.string_at(packed.data_ptr(), packed.nbytes)


def _measure(draw: Draw, size: int, is_exact: bool) -> Json:
    torch.manual_seed(SEED)
    values = draw(size).cpu().flatten()
    last = len(values) - 1
    places = [1, 2, 3, *(last * step // (SAMPLES - 4) for step in range(SAMPLES - 3))]
    stride = (last // RAW_ELEMENTS) | 1  # odd, so that it meets every thread and vector lane
    digest = {"digest": hashlib.sha256(_bytes_of(values)).hexdigest()[:16]}
    return {
        "offset": torch.cuda.default_generators[0].get_offset(),
        "samples": values[sorted(places)].tolist(),
        **(digest if is_exact else {"tolerance": TOLERANCES[values.dtype], "notes": digest}),
        "raw": {
            "dtype": str(values.dtype),
            "stride": stride,
            "bytes": _bytes_of(values[::stride]).hex(),
        },
    }


PROBES = {
    f"{name}, {size}": functools.partial(_measure, draw, size, name in EXACT)
    for name, draw in (EXACT | ROUNDED).items()
    for size in (SIZES if name.startswith("dropout") else SIZES[1:3])
}
