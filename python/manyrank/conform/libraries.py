"""NCCL and the CUDA runtime, through ctypes: a recording needs neither torch nor a compiler."""

import contextlib
import ctypes
import sys
from pathlib import Path
from typing import Any

from manyrank import card
from manyrank.launch.native_programs import LIBRARIES

HOST_TO_DEVICE, DEVICE_TO_HOST = 1, 2


class LibraryError(Exception):
    """The text names the library or the call."""


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


def _load(*names: str) -> ctypes.CDLL:
    """The loader's own comes first, and then the one that pip has put beside torch."""
    places = [str(LIBRARIES / names[0])] if card.is_played() else list(names)
    for name in names:
        places += [str(file) for top in sys.path for file in Path(top).glob(f"nvidia/*/lib/{name}")]
    for place in places:
        with contextlib.suppress(OSError):
            return ctypes.CDLL(place)
    raise LibraryError(f"there is no {names[0]}: add its folder to LD_LIBRARY_PATH")


class Cuda:
    def __init__(self) -> None:
        self._library = _load("libcudart.so.13", "libcudart.so.12")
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
    def __init__(self) -> None:
        self._library = _load("libnccl.so.2")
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
            raise LibraryError(
                f"{name}: {b'. '.join(filter(None, texts)).decode(errors='replace')}"
            )
