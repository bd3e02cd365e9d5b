"""The worker that runs one section's probes."""

import importlib
import os
import platform
import re
import sys
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path

import torch

from manyrank.gpu.batch import Json, Reporter
from manyrank.gpu.probes.common import first_line, is_virtual


def main() -> None:
    reporter = Reporter()
    warnings.simplefilter("ignore")
    section = reporter.request["section"]
    probes = importlib.import_module(f"{__package__}.{section}").PROBES if section else {}
    about = {"source": "manyrank" if is_virtual() else "gpu", "machine": _machine()}
    for name in reporter.begin(list(probes), about):
        if name not in probes:
            reporter.failure(name, "this manyrank has no such probe")
        elif not _run(reporter, name, probes[name]):
            break
    sys.stderr.flush()
    os._exit(0)  # an orderly exit could wait for a broken device


def _run(reporter: Reporter, name: str, probe: Callable[[], Json]) -> bool:
    """Returns whether the device can still be used."""
    torch.manual_seed(0)
    try:
        result = probe()
    except Exception as error:
        traceback.print_exc()
        is_usable = _is_usable()
        reporter.failure(name, first_line(error), is_last=not is_usable)
    else:
        is_usable, raw = _is_usable(), result.pop("raw", None)
        reporter.result(name, result, raw, is_last=not is_usable)
    return is_usable


def _is_usable() -> bool:
    """After a device-side assert, every CUDA call of the process fails."""
    try:
        return bool(torch.ones(2, device="cuda").sum().item() == 2)
    except RuntimeError:
        return False


def _machine() -> Json:
    device = torch.cuda.get_device_properties(0)
    nccl = re.search(r"/.*/libnccl\.so[.\d]*$", Path("/proc/self/maps").read_text(), re.MULTILINE)
    return {
        "gpu": device.name,
        "architecture": 10 * device.major + device.minor,
        # These two decide which thread draws which random number.
        "multiprocessors": device.multi_processor_count,
        "threads_per_multiprocessor": device.max_threads_per_multi_processor,
        "memory": device.total_memory,
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "python": platform.python_version(),
        # The one that torch has loaded, unless manyrank's is to answer in its place.
        "nccl_library": nccl[0] if nccl and not is_virtual() else None,
        "settings": {
            name: value
            for name, value in os.environ.items()
            if re.fullmatch(r"PYTORCH_\w*(CONF|CACHING)|CUBLAS\w+|CUDA_LAUNCH_BLOCKING", name)
        },
    }


main()
