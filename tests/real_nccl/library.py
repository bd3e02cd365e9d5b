"""Loads a real libnccl over no_gpu.cpp, and reads what it hands to its kernels."""

import ctypes
import platform
import re
import struct
import subprocess
from dataclasses import dataclass

# A connection changes no plan, and the proxy would wait for kernels.
PROXY = "ncclProxySaveOp"
CONNECTIONS = "ncclTransportP2pSetup ncclNvlsBufferSetup ncclNvlsTreeConnect".split()
NETWORK = {
    "ncclNetSocketDevices": "count_network_cards",
    "ncclNetSocketGetProperties": "describe_network_card",
}


class UnreadableLibrary(Exception):
    """The library is not one whose insides this module knows."""


@dataclass(frozen=True)
class Layout:
    """Offsets and sizes in NCCL's include/device.h. Its debug information has them too."""

    channels: int  # in ncclKernelComm
    channel_size: int  # of ncclDevChannel
    ring_ranks: int  # in that
    tree_children: int  # likewise


LAYOUTS = {(2, 28): Layout(56, 368, 16, 40), (2, 32): Layout(56, 368, 16, 48)}
WORK_SIZE = 96  # of ncclDevWorkColl


class UniqueId(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_ubyte * 128)]


def functions_in(path):
    """The offset of each function, also of those that the library does not export."""
    listing = subprocess.run(["nm", path], capture_output=True, text=True)
    found = re.findall(r"^(\w+) [tTwW] (cuda[A-Z]\w+|\w*nccl\w+)$", listing.stdout, re.MULTILINE)
    # A C++ name has its length before it, and its parameters after it.
    functions = {re.sub(r"^_Z(\d+)(\w+)", _plain_name, name): int(at, 16) for at, name in found}
    needed = {"ncclGetVersion", "cudaSetDevice", PROXY, *CONNECTIONS, *NETWORK}
    if missing := sorted(needed - functions.keys()):
        raise UnreadableLibrary(f"{path} has no symbol {missing[0]}. {listing.stderr}")
    return functions


def _plain_name(match):
    return match[2][: int(match[1])]


def _read(form, address):
    return struct.unpack(form, ctypes.string_at(address, struct.calcsize(form)))


class Library:
    """Once in a process. `nccl` has NCCL's functions."""

    def __init__(self, path, no_gpu, *, connects=False, nvls=False, network_cards=0):
        if platform.machine() != "x86_64":
            raise UnreadableLibrary("no_gpu.cpp can redirect functions only on x86-64")
        functions = functions_in(path)
        self._gpus = ctypes.CDLL(no_gpu, ctypes.RTLD_GLOBAL)
        self._gpus.take_launch.restype = ctypes.c_bool
        self._gpus.configure(nvls, network_cards)
        self.set_device = self._gpus.runtime_cudaSetDevice
        self.allocate = self._gpus.runtime_cudaMalloc
        self.nccl = ctypes.CDLL(path)

        targets = {name: f"runtime_{name}" for name in functions if name.startswith("cuda")}
        targets |= dict.fromkeys([PROXY] if connects else [PROXY, *CONNECTIONS], "succeed")
        targets |= NETWORK if network_cards else {}
        known = ctypes.cast(self.nccl.ncclGetVersion, ctypes.c_void_p).value
        for name, target in targets.items():
            address = ctypes.c_void_p(known - functions["ncclGetVersion"] + functions[name])
            self._redirect(address, getattr(self._gpus, target, self._gpus.succeed))
        for name in ("recv", "accept"):
            self._redirect(getattr(ctypes.CDLL(None), name), getattr(self._gpus, f"patient_{name}"))

        version = ctypes.c_int()
        self.nccl.ncclGetVersion(ctypes.byref(version))
        release = divmod(version.value // 100, 100)
        if release not in LAYOUTS:
            raise UnreadableLibrary(f"{path} is NCCL {release}: add its structs to LAYOUTS")
        self._layout = LAYOUTS[release]

    def _redirect(self, function, target):
        if self._gpus.redirect(function, target) != 0:
            raise UnreadableLibrary("this system does not let a process overwrite its own code")

    def launches(self, device):
        """The arguments of the device's kernels since the last call."""
        taken = []
        while self._gpus.take_launch(device, arguments := ctypes.create_string_buffer(4096)):
            taken.append(arguments)
        return taken

    def channels_of(self, launch):
        """The ring from this rank on, and this rank's children, for each channel."""
        (comm,) = struct.unpack_from("Q", launch)
        _, ranks = _read("2i", comm)
        (first,) = _read("Q", comm + self._layout.channels)
        channels = []
        for channel in range(64):
            at = first + channel * self._layout.channel_size
            (ring,) = _read("Q", at + self._layout.ring_ranks)
            if not ring or not any(_read(f"{ranks}i", ring)):  # one for sends only has zeros
                break
            children = [rank for rank in _read("3i", at + self._layout.tree_children) if rank >= 0]
            channels.append({"ring": _read(f"{ranks}i", ring), "children": children})
        return channels


def works_of(launch):
    """What a kernel is told of each collective, by the address of the collective's input."""
    _, channels, storage, mask, fifo = struct.unpack_from("QQBIQ", launch)
    base, mask = (ctypes.addressof(launch), 2**32 - 1) if storage == 0 else (fifo, mask)
    works = {}
    for offset, (kind, function) in _offsets_in_batches(launch, channels.bit_count()).items():
        if kind != 1:  # a send, a receive, or one of several broadcasts
            continue
        # The FIFO may wrap around between any two packs of 16 bytes.
        packs = [base + ((offset + pack) & mask) for pack in range(0, WORK_SIZE, 16)]
        work = b"".join(ctypes.string_at(pack, 16) for pack in packs)
        first, last, source, *counts, grains, scalar = struct.unpack("BB14xQ32x5Q", work)
        parts = [counts[0], *[counts[1]] * (last - first - 1), counts[2]][: last - first + 1]
        works[source] = {
            "function": function,
            "first_channel": first,
            "parts": parts,
            "grains": grains % 2**21,
            "scalar": scalar,
        }
    return works


def _offsets_in_batches(launch, channels):
    offsets = {}
    for batch in range(channels):
        jump = None
        while jump != 0:
            flags, base, bits = struct.unpack_from("IIQ", launch, 32 + 16 * batch)
            while bits:
                offset = base + WORK_SIZE * ((bits & -bits).bit_length() - 1)
                offsets[offset] = flags >> 15 & 3, flags >> 17
                bits &= bits - 1
            jump = flags % 2**14
            batch += jump
    return offsets
