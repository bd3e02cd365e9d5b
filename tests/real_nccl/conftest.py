import os
import subprocess
import sys
from pathlib import Path

import pytest

from manyrank.launch.native_programs import HEADERS

# scripts/setup.sh installs these.
LIBRARIES = Path(sys.prefix) / "real-nccl"
VERSIONS = ["2.28.9", pytest.param("2.32.3", marks=pytest.mark.slow)]


@pytest.fixture(scope="session")
def no_gpu(tmp_path_factory):
    library = tmp_path_factory.mktemp("no_gpu") / "no_gpu.so"
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{HEADERS}", "-Wl,-soname,libnvidia-ml.so.1"]
    source = Path(__file__).with_name("no_gpu.cpp")
    subprocess.run(["c++", *flags, source, "-o", library], check=True)
    return str(library)


@pytest.fixture(scope="session", params=VERSIONS)
def version(request):
    return request.param


@pytest.fixture(scope="session")
def paths(version, no_gpu):
    library = LIBRARIES / version / "nvidia/nccl/lib/libnccl.so.2"
    if not library.exists():
        pytest.fail(f"there is no {library}: `./dev test` and `./dev test-all` install it")
    return str(library), no_gpu


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    for name in list(os.environ):
        if name.startswith("NCCL_") or name in ("MANYRANK_LIKE", "MANYRANK_ORDER", "MANYRANK_RING"):
            monkeypatch.delenv(name)
