"""The stand-ins against the real libraries and headers that come with PyPI's torch."""

import re
import subprocess
from pathlib import Path

import pytest
import torch

from manyrank.launch.native_programs import HEADERS, LIBRARIES

NVIDIA = Path(torch.__file__).parents[1] / "nvidia"
REAL_INCLUDES = [f"-I{NVIDIA}/nccl/include", f"-I{NVIDIA}/cu13/include"]
REAL = {"libnccl.so.2": NVIDIA / "nccl/lib", "libcudart.so.13": NVIDIA / "cu13/lib"}
# Counts of things, and versions, grow with each release.
GROWING = {"ncclNumResults", "CUDART_VERSION", "NCCL_MINOR", "NCCL_PATCH", "NCCL_VERSION_CODE"}
NO_NUMBERS = {"CUDART_CB", "NCCL_CONFIG_INITIALIZER"}


def exported(library):
    listing = subprocess.check_output(["nm", "-D", "--defined-only", library], text=True)
    return set(re.findall(r" T ((?:p?nccl|_*cuda)\w+)", listing))


@pytest.mark.parametrize("name", REAL)
def test_every_real_symbol_is_exported(name):
    assert exported(REAL[name] / name) - exported(LIBRARIES / name) == set()


def test_torch_keeps_its_own_libraries():
    loaded = set(re.findall(r"/\S*/lib(?:nccl|cudart)\.so\S*", Path("/proc/self/maps").read_text()))
    assert loaded == {str((folder / name).resolve()) for name, folder in REAL.items()}


def expressions():
    """Every constant that our headers define, and the place and size of every named member."""
    text = re.sub(
        r"/\*.*?\*/", "", "".join(path.read_text() for path in HEADERS.iterdir()), flags=re.S
    )
    names = re.findall(r"#define ((?:NCCL|CUDA|cuda)\w+) ", text)
    for body in re.findall(r"enum[^{;()]*\{(.*?)\}", text, re.S):
        names += [item.split("=")[0].strip() for item in body.split(",")]
    yield from sorted(set(names) - GROWING - NO_NUMBERS)
    for struct, body in re.findall(r"struct (cuda\w+|ncclConfig)\w* \{(.*?)\}", text, re.S):
        struct = struct.replace("ncclConfig", "ncclConfig_t").removesuffix("_st")
        for member in re.findall(r"(\w+)(?:\[\d+\])?[,;]", body):
            if not member.startswith("unnamed"):
                yield f"offsetof({struct}, {member})"
                yield f"sizeof((({struct}*)0)->{member})"
    for kind in ("cudaDeviceProp", "cudaPointerAttributes", "ncclUniqueId", "ncclRedOp_t"):
        yield f"sizeof({kind})"


def test_our_headers_have_the_real_layouts_and_constants(tmp_path):
    wanted = list(expressions())
    assert len(wanted) > 150
    lines = "".join(f'  printf("{item} %ld\\n", (long)({item}));\n' for item in wanted)
    source = tmp_path / "layout.cpp"
    source.write_text(f"#include <nccl.h>\n#include <stdio.h>\nint main() {{\n{lines}}}\n")
    outputs = []
    for includes in ([f"-I{HEADERS}"], REAL_INCLUDES):
        subprocess.run(["c++", *includes, source, "-o", tmp_path / "layout"], check=True)
        outputs.append(subprocess.check_output([tmp_path / "layout"], text=True).splitlines())
    assert outputs[0] == outputs[1]


def test_a_program_linked_to_the_real_libraries_runs_simulated(tmp_path):
    source = Path(__file__).parents[2] / "examples/cpp/average.cpp"
    libraries = [folder / name for name, folder in REAL.items()]
    search = [f"-Wl,--disable-new-dtags,-rpath,{folder}" for folder in REAL.values()]
    program = tmp_path / "average"
    subprocess.run(["c++", *REAL_INCLUDES, source, *libraries, *search, "-o", program], check=True)
    output = subprocess.check_output(
        ["manyrank", "exec", "--devices", "8", "--", program], text=True
    )
    assert output.splitlines() == [f"device {device}: 3.5" for device in range(8)]


def test_torchrun_under_exec():
    script = Path(__file__).parents[2] / "examples/ddp.py"
    torchrun = "torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    command = f"manyrank exec --devices 2 -- {torchrun} --local-addr 127.0.0.1".split()
    assert "matches one device" in subprocess.check_output([*command, script], text=True)
