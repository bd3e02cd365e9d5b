"""Which torch is installed, and where it keeps its headers and libraries. This imports no torch.

CMake runs this file as a script, before the package exists, so it imports nothing of manyrank.
"""

import contextlib
import hashlib
import importlib.util
import re
import sys
import sysconfig
from pathlib import Path

OLDEST_TORCH = (2, 11)


class UnfitTorchError(Exception):
    """The installed torch is too old."""


def torch_root() -> Path:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("PyTorch is not installed: pip install torch", name="torch")
    return Path(spec.origin).parent


def version() -> str:
    text = (torch_root() / "version.py").read_text()
    found = re.search(r"__version__\s*=\s*['\"]((\d+)\.(\d+)[^'\"]*)", text)
    if not found or (int(found[2]), int(found[3])) < OLDEST_TORCH:
        raise UnfitTorchError(
            f"manyrank needs torch 2.11 or newer, not {found[1] if found else text}"
        )
    return found[1]


def python_library() -> Path:
    return torch_root() / "lib/libtorch_python.so"


def build_id() -> str:
    """Equal wherever one compiled module fits. It covers torch and Python, but no path."""
    name = f"torch-{version()}"
    digest = hashlib.sha256((torch_root() / "version.py").read_bytes())
    digest.update(f"{sysconfig.get_config_var('SOABI')} {python_library().stat().st_size}".encode())
    return f"{name}-{digest.hexdigest()[:16]}"


def include_folders() -> list[Path]:
    """Wheels keep everything under torch/; conda keeps pybind11 and more in the prefix."""
    roots = [torch_root() / "include"]
    if not (roots[0] / "pybind11").exists():
        roots += [Path(sys.base_prefix) / "include", torch_root().parent / "pybind11/include"]
    api = [root / "torch/csrc/api/include" for root in roots]
    python = Path(sysconfig.get_path("include"))
    return [folder for folder in (*roots, *api, python) if folder.is_dir()]


def library_folders() -> list[Path]:
    own = torch_root() / "lib"
    return [own] if (own / "libc10.so").exists() else [own, Path(sys.base_prefix) / "lib"]


if __name__ == "__main__":
    with contextlib.suppress(ModuleNotFoundError, UnfitTorchError):
        print(build_id(), python_library(), *include_folders(), sep=";")
