"""The one physical GPU of `--on gpu`. Run as a program, this file asks the driver for it."""

import ctypes
import functools
import json
import os
import subprocess
import sys
from dataclasses import dataclass

# This file also runs as a program with no package around it, so it imports nothing of manyrank.
CARD_VARIABLE = "MANYRANK_CARD"
VISIBLE_VARIABLE = "CUDA_VISIBLE_DEVICES"
PROBE_SECONDS = 60
CAPABILITY_ATTRIBUTES = (75, 76)  # major and minor, in the driver and in the runtime


@dataclass(frozen=True)
class Gpu:
    name: str
    architecture: int  # as in sm_90


def is_emulated() -> bool:
    """Whether an emulated GPU takes the place of the real one, as in manyrank's own tests."""
    return os.environ.get(CARD_VARIABLE) == "virtual"


is_played = is_emulated  # its earlier name


def find() -> Gpu:
    """Raises ValueError, with the reason, if there is none."""
    return Gpu("a virtual device", 90) if is_emulated() else _probe()


def hide_others() -> None:
    """Leaves only the first visible GPU to this process and its children."""
    if not is_emulated():
        os.environ[VISIBLE_VARIABLE] = os.environ.get(VISIBLE_VARIABLE, "0").partition(",")[0]


def nearest_known(architecture: int) -> int:
    """The newest architecture, up to this one, whose arithmetic the fake can follow."""
    return max(known for known in (80, 90, 100, 120) if known <= max(architecture, 80))


@functools.cache
def _probe() -> Gpu:
    """Asks in another process, since one that has used the driver cannot fork ranks."""
    command = [sys.executable, "-I", "-S", __file__]
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        raise ValueError(f"there is no GPU: its driver is silent for {PROBE_SECONDS} s") from None
    if result.returncode != 0:
        raise ValueError(f"there is no GPU: {result.stderr.strip()}")
    return Gpu(*json.loads(result.stdout))


def _ask_driver() -> None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        sys.exit("NVIDIA's driver, libcuda.so.1, is not installed")
    device, name = ctypes.c_int(), ctypes.create_string_buffer(256)
    if error := driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), 0):
        sys.exit(f"the driver finds no device (CUDA error {error})")
    driver.cuDeviceGetName(name, len(name), device)
    major, minor = ctypes.c_int(), ctypes.c_int()
    for value, attribute in zip((major, minor), CAPABILITY_ATTRIBUTES, strict=True):
        driver.cuDeviceGetAttribute(ctypes.byref(value), attribute, device)
    print(json.dumps([name.value.decode(), 10 * major.value + minor.value]))


if __name__ == "__main__":
    _ask_driver()
