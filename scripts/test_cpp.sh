#!/usr/bin/env bash
# Run through ./dev: the C++ tests under the sanitizers, and the CMake package as a user finds it.
# $1 is `sanitizers` or `package`, and $2 the build folder.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
build=$2

configure_and_build() {
  local source=$1 folder=$2 target=$3 output
  shift 3
  output=$({ cmake -S "$source" -B "$folder" -G Ninja -DCMAKE_UNITY_BUILD=ON "$@" && cmake --build "$folder" --target "$target"; } 2>&1) ||
    { printf '%s\n' "$output"; return 1; }
}

sanitize() {
  local folder=$build/${1%%,*}
  echo "== -fsanitize=$1" >&2
  configure_and_build "$root" "$folder" manyrank_tests -DMANYRANK_TESTS=ON -DMANYRANK_CUDA=OFF -DCMAKE_BUILD_TYPE=None \
    -DCMAKE_CXX_FLAGS="-O1 -g1 -fsanitize=$1 -fno-sanitize-recover=all"
  # ThreadSanitizer cannot cope with the address randomisation of newer kernels.
  local fixed=(setarch -R)
  "${fixed[@]}" true 2>/dev/null || fixed=()
  "${fixed[@]}" "$folder/tests/cpp/manyrank_tests" --gtest_brief=1 --gtest_filter="$2"
}

use_package() {
  local folder=$1
  shift
  configure_and_build "$root/examples/cpp" "$folder" all "$@"
  "$folder/ring_test" --gtest_brief=1
  [[ $(MANYRANK_DEVICES=4 "$folder/average_simulated") == *"device 3: 1.5" ]]
}

if [[ $1 == sanitizers ]]; then
  # The longest reductions are left out: they are slow here, and take no path that the others do not.
  sanitize address,undefined '-*SeveralLoops*'
  TSAN_OPTIONS=halt_on_error=1 sanitize thread '-*SeveralLoops*:Kernels*'
else
  echo "== find_package" >&2
  rm -rf "$build/package/prefix"
  configure_and_build "$root" "$build/package/build" install -DMANYRANK_CUDA=ON \
    -DCMAKE_INSTALL_PREFIX="$build/package/prefix"
  use_package "$build/package/found" -DCMAKE_PREFIX_PATH="$build/package/prefix"
  echo "== add_subdirectory" >&2
  use_package "$build/package/added" -DMANYRANK_SOURCE="$root" -DMANYRANK_CUDA=OFF -DCMAKE_BUILD_TYPE=Release
fi
