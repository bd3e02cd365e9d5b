"""Where the installed torch keeps its headers and libraries.

Run as a script, this prints the include folders as a CMake list. It does not import torch.
"""

import importlib.util
import sys
import sysconfig
from pathlib import Path


def torch_root() -> Path:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("PyTorch is not installed: pip install torch", name="torch")
    return Path(spec.origin).parent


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
    print(";".join(map(str, include_folders())))
