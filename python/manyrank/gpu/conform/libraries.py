"""NCCL and the CUDA runtime, through ctypes: a recording needs neither torch nor a compiler."""

import ctypes
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from manyrank.gpu import card
from manyrank.variable_names import JOB_VARIABLE

HOST_TO_DEVICE, DEVICE_TO_HOST = 1, 2
CUDA_NAMES = ("libcudart.so.13", "libcudart.so.12")
NCCL_NAMES = ("libnccl.so.2",)


class LibraryError(Exception):
    """The text names the library or the call."""


class InvalidArgument(LibraryError):
    """NCCL has refused a call before starting it, so the communicator is still good."""

    CODE = 4


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


def places_of(names: Sequence[str]) -> list[str]:
    """Where to look, in order. torch loads the copy that pip has put beside it, and so do we."""
    beside_torch = [
        str(file.absolute())
        for name in names
        for top in sys.path
        for file in sorted(Path(top).glob(f"nvidia/*/lib/{name}"))
    ]
    # In a job of manyrank's, the loader's path leads to the stand-ins.
    return [*names, *beside_torch] if os.getenv(JOB_VARIABLE) else [*beside_torch, *names]


def _default_places(names: Sequence[str]) -> list[str]:
    if not card.is_emulated():
        return places_of(names)
    from manyrank.build.extension import NATIVE  # which a bare checkout cannot import

    return [str(NATIVE / "lib" / names[0])]


def _load(places: Sequence[str]) -> ctypes.CDLL:
    reasons = []
    for place in places:
        try:
            return ctypes.CDLL(place)
        except OSError as error:
            reasons.append(str(error))
    raise LibraryError(
        f"there is no {Path(places[0]).name}: add its folder to LD_LIBRARY_PATH ({reasons[0]})"
    )


class Cuda:
    def __init__(self, places: Sequence[str] = ()) -> None:
        self._library = _load(places or _default_places(CUDA_NAMES))
        self._library.cudaGetErrorString.restype = ctypes.c_char_p

    def call(self, name: str, *args: Any) -> None:
        if error := getattr(self._library, name)(*args):
            raise LibraryError(f"{name}: {self._library.cudaGetErrorString(error).decode()}")

    def select(self, local_rank: int) -> card.Gpu:
        """A launcher may show each rank all devices, or only its own."""
        device = local_rank % self._number("cudaGetDeviceCount")
        self.call("cudaSetDevice", device)
        properties = ctypes.create_string_buffer(4096)  # the name comes first
        self.call("cudaGetDeviceProperties", properties, device)
        major, minor = (
            self._number("cudaDeviceGetAttribute", attribute, device)
            for attribute in card.CAPABILITY_ATTRIBUTES
        )
        return card.Gpu(properties.value.decode(errors="replace"), 10 * major + minor)

    def allocate(self, size: int) -> ctypes.c_void_p:
        block = ctypes.c_void_p()
        self.call("cudaMalloc", ctypes.byref(block), ctypes.c_size_t(max(size, 1)))
        return block

    def upload(self, data: bytes) -> ctypes.c_void_p:
        block = self.allocate(len(data))
        self.call("cudaMemcpy", block, data, ctypes.c_size_t(len(data)), HOST_TO_DEVICE)
        return block

    def download(self, block: ctypes.c_void_p, size: int) -> bytes:
        data = ctypes.create_string_buffer(size)
        self.call("cudaMemcpy", data, block, ctypes.c_size_t(size), DEVICE_TO_HOST)
        return data.raw

    def _number(self, name: str, *args: Any) -> int:
        value = ctypes.c_int()
        self.call(name, ctypes.byref(value), *args)
        return value.value


class Nccl:
    def __init__(self, places: Sequence[str] = ()) -> None:
        self._library = _load(places or _default_places(NCCL_NAMES))
        self._library.ncclGetErrorString.restype = ctypes.c_char_p
        self._library.ncclGetLastError.restype = ctypes.c_char_p
        self.is_real = not self.has("manyrank_stands_in")
        version = ctypes.c_int()
        self.call("ncclGetVersion", ctypes.byref(version))
        self.version = version.value

    def has(self, name: str) -> bool:
        return hasattr(self._library, name)

    def call(self, name: str, *args: Any) -> None:
        if error := getattr(self._library, name)(*args):
            texts = self._library.ncclGetErrorString(error), self._library.ncclGetLastError(None)
            kind = InvalidArgument if error == InvalidArgument.CODE else LibraryError
            raise kind(f"{name}: {b'. '.join(filter(None, texts)).decode(errors='replace')}")
