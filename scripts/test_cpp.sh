#!/usr/bin/env bash
# Run through ./dev: the C++ tests under the sanitizers, and the CMake package as a user finds it.
# $1 is `sanitizers` or `package`, and $2 the build folder.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
build=$2

# configure_and_build SOURCE FOLDER 'TARGET...' OPTION...
configure_and_build() {
  local source=$1 folder=$2 targets output
  read -ra targets <<<"$3"
  shift 3
  output=$({ cmake -S "$source" -B "$folder" -G Ninja "$@" &&
    cmake --build "$folder" --parallel "$(nproc)" --target "${targets[@]}"; } 2>&1) ||
    { printf '%s\n' "$output"; return 1; }
}

# build_sanitized SANITIZERS 'TARGET...' OPTION...
build_sanitized() {
  echo "== -fsanitize=$1" >&2
  configure_and_build "$root" "$build/${1%%,*}" "$2" -DMANYRANK_TESTS=ON -DMANYRANK_CUDA=OFF \
    -DCMAKE_BUILD_TYPE=Sanitize -DCMAKE_CXX_FLAGS="-O1 -g1 -fsanitize=$1 -fno-sanitize-recover=all" "${@:3}"
}

run_sanitized() {
  # ThreadSanitizer cannot cope with the address randomisation of newer kernels.
  local fixed=(setarch -R)
  "${fixed[@]}" true 2>/dev/null || fixed=()
  "${fixed[@]}" "$@" --gtest_brief=1
}

# use_package EXAMPLES FOLDER OPTION...
use_package() {
  configure_and_build "$1" "$2" all "${@:3}"
  "$2/ring_test" --gtest_brief=1
  [[ $(MANYRANK_DEVICES=4 "$2/average_simulated") == *"device 3: 1.5" ]]
}

if [[ $1 == sanitizers ]]; then
  # The longest tests are left out: they are slow here, and take no path that the others do not.
  build_sanitized address,undefined 'manyrank_tests manyrank_torch_tests' -DMANYRANK_TORCH=ON
  run_sanitized "$build/address/tests/cpp/manyrank_tests" --gtest_filter='-*SeveralLoops*'
  run_sanitized "$build/address/tests/torch/manyrank_torch_tests" \
    --gtest_filter='-*TwentySeeds*:*CatchesATenth*'
  build_sanitized thread manyrank_tests
  TSAN_OPTIONS=halt_on_error=1 run_sanitized "$build/thread/tests/cpp/manyrank_tests" \
    --gtest_filter='-*SeveralLoops*:Kernels*'
else
  # Beside the main build, its commands are the same, and so the compiler cache has their results.
  package=$build-package
  compiler=$(sed -n 's/^CMAKE_CXX_COMPILER:[A-Z]*=//p' "$build/CMakeCache.txt")
  installed=-DCMAKE_PREFIX_PATH=$package/prefix
  echo "== find_package" >&2
  rm -rf "$package/prefix"
  configure_and_build "$root" "$package" install -DMANYRANK_CUDA=ON -DMANYRANK_TORCH=ON \
    -DCMAKE_CXX_COMPILER="$compiler" -DCMAKE_INSTALL_PREFIX="$package/prefix"
  use_package "$root/examples/cpp" "$package/found" "$installed"
  echo "== The release's examples and headers" >&2
  use_package "$root/tests/released/examples/cpp" "$package/released" "$installed"
  configure_and_build "$root/tests/released" "$package/headers" all "$installed"
  echo "== add_subdirectory" >&2
  use_package "$root/examples/cpp" "$package/added" -DMANYRANK_SOURCE="$root" -DMANYRANK_CUDA=OFF
fi
