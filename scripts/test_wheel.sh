#!/usr/bin/env bash
# Installs a wheel in a clean venv outside the checkout, beside PyPI's torch, and tests it there.
# Run through `./dev test-wheel [REQUIREMENT]`, for example with torch==2.11.0.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export PIP_ROOT_USER_ACTION=ignore PIP_DISABLE_PIP_VERSION_CHECK=1

# build_wheel FOLDER OPTION...: beside the main build, where the compiler cache has most results.
build_wheel() {
  local folder=${MANYRANK_BUILD:-$root/build}-wheel
  rm -rf "$folder"
  python -m pip wheel --quiet --no-deps --config-settings "build-dir=$folder" --wheel-dir "$@" "$root"
  rm -rf "$folder"
}

echo "== A wheel that is built beside torch needs no compiler" >&2
build_wheel "$scratch/beside" --no-build-isolation
python -m venv "$scratch/ready"
"$scratch/ready/bin/pip" install --quiet --no-deps "$scratch"/beside/manyrank-*.whl
# This lends it torch. A folder that is named so comes last, and its own .pth files are not read.
site_packages='import sysconfig; print(sysconfig.get_path("platlib"))'
python -c "$site_packages" >"$("$scratch/ready/bin/python" -c "$site_packages")/lent.pth"
CXX=false MANYRANK_CACHE=$scratch/unused "$scratch/ready/bin/manyrank" run -n 2 "$root/examples/ddp.py"
[[ ! -e $scratch/unused ]]

echo "== A wheel that is built in isolation compiles for the torch that it meets" >&2
build_wheel "$scratch"
[[ $(python -m zipfile --list "$scratch"/manyrank-*.whl) != *prebuilt* ]]
python -m venv "$scratch/venv"
"$scratch/venv/bin/pip" install --quiet "$scratch"/manyrank-*.whl "${1:-torch}" \
  numpy pytest pytest-xdist expecttest hypothesis safetensors \
  'cuda-toolkit[crt,cccl]' # the rest of the real headers
cp -r "$root"/{corpus,examples,tests,pyproject.toml} "$scratch"
cd "$scratch"
export PATH=$scratch/venv/bin:$PATH MANYRANK_CACHE=$scratch/cache

manyrank run -n 8 examples/parallel3d.py --dtype float64
manyrank exec --devices 2 -- python -m pytest -q tests/device tests/cuda_build tests/triton_kernels
manyrank run -n 4 --silence foreign-device@test_collectives.py \
  -m pytest -q -x -p no:cacheprovider tests/distributed
python -m pytest -q tests/marked/test_timeouts.py
# Many of these provoke what only the classic backend allows, such as a first call on a wrong GPU.
TORCH_DIST_USE_NCCL2=0 python -m pytest -q -n 2 tests/marked

# The C++ example with its real NCCL path. Without a GPU, only the other two communicators can run.
cmake -S "$root/examples/cpp/transformer" -B cpp -G Ninja -DCMAKE_UNITY_BUILD=ON --log-level=WARNING \
  -DLIBTORCH_ROOT="$(echo "$scratch"/venv/lib/python*/site-packages/torch)"
cmake --build cpp -- --quiet
[[ $(nm -DC --undefined-only cpp/manyrank/parallel/libmanyrank_parallel.so) == *ProcessGroupNCCL* ]]
cpp/transformer --ranks 8 --pp 2 --tp 2 --zero 3 --check simulated
GLOO_SOCKET_IFNAME=lo torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 3 --no-python \
  cpp/transformer --comm gloo --zero 3 --check gloo
