# Sourced by ./dev: makes the environment, enters it, and keeps the build in it up to date.
# MANYRANK_ENV and MANYRANK_BUILD move the two folders out of the checkout.

environment=${MANYRANK_ENV:-$root/.env}
build=${MANYRANK_BUILD:-$root/build}
system_packages=(g++ ccache libhwy-dev libfmt-dev nlohmann-json3-dev libgtest-dev libgmock-dev
  libboost-fiber-dev libboost-context-dev libopenmpi-dev libbenchmark-dev)

# Runs a command, and shows its output only if it fails.
quietly() {
  local output
  output=$("$@" 2>&1) || { printf '%s\n' "$output"; return 1; }
}

# Runs a command unless it has already succeeded with these files: once STAMP FILE... -- COMMAND...
once() {
  local stamp=$1 files=() state
  shift
  while [[ $1 != -- ]]; do files+=("$1"); shift; done
  shift
  state="$root $build $(cat "${files[@]}" | cksum)"
  [[ -f $stamp && $(<"$stamp") == "$state" ]] && return
  "$@"
  printf '%s' "$state" >"$stamp"
}

install_system_packages() {
  local missing=() package wanted=("${system_packages[@]}")
  python3 -c 'import ensurepip' 2>/dev/null || wanted+=(python3-venv)
  python3 -c 'import os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")' \
    2>/dev/null || wanted+=(python3-dev)
  # Elsewhere than on Debian and its kin, CMake names whatever is missing.
  command -v dpkg-query >/dev/null || return 0
  for package in "${wanted[@]}"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  [[ ${#missing[@]} -gt 0 ]] || return 0
  if [[ $(id -u) != 0 ]]; then
    echo "dev: some system packages are missing. Run this, then try again:"
    echo "  sudo apt-get install ${missing[*]}"
    exit 1
  fi
  echo "dev: installing ${missing[*]}"
  quietly apt-get update
  DEBIAN_FRONTEND=noninteractive quietly apt-get install --yes "${missing[@]}"
}

# install_program COMMAND PACKAGE...: for tests that say so if it is missing, since this needs root.
install_program() {
  if command -v "$1" >/dev/null || [[ $(id -u) != 0 ]] || ! command -v apt-get >/dev/null; then
    return
  fi
  shift
  echo "dev: installing $*"
  quietly apt-get update
  DEBIAN_FRONTEND=noninteractive quietly apt-get install --yes --no-install-recommends "$@"
}

# Real Horovod is built for an old torch, so it gets an environment of its own.
install_frameworks() {
  install_program slurmctld slurmctld slurmd slurm-client
  quietly python -m pip install --group "$root/pyproject.toml:frameworks"
  [[ ! -x $environment/horovod/bin/horovodrun ]] || return 0
  echo "dev: installing Horovod"
  quietly "$(conda_tool)" create --yes --prefix "$environment/horovod" --override-channels \
    --channel conda-forge 'horovod=0.28.1=*cpu*' 'pytorch=2.1.*=cpu*' 'numpy<2'
}

# install_real_nccl VERSION...: for tests/real_nccl. They stay apart from the one that torch may use.
install_real_nccl() {
  local version folder
  for version in "$@"; do
    folder=$environment/real-nccl/$version
    [[ ! -d $folder ]] || continue
    echo "dev: installing NCCL $version"
    quietly python -m pip install --no-deps --upgrade --target "$folder.new" "nvidia-nccl-cu13==$version"
    mv "$folder.new" "$folder"
  done
}

conda_tool() { command -v micromamba || command -v mamba || command -v conda || echo micromamba; }

make_environment() {
  local tool verb=create packages
  tool=$(conda_tool)
  if [[ -x $tool && ! -f $environment/pyvenv.cfg ]]; then
    echo "dev: setting up $environment from conda-forge (a few minutes, once)"
    [[ ! -d $environment/conda-meta ]] || verb=install
    mapfile -t packages < <(sed -n '/^dependencies:/,$s/^  - \([^ ]*\).*/\1/p' "$root/environment.yml")
    quietly "$tool" "$verb" --yes --prefix "$environment" --override-channels \
      --channel conda-forge "${packages[@]}"
    quietly "$environment/bin/python" -m pip install accelerate expecttest # not from conda-forge
  else
    install_system_packages
    echo "dev: setting up $environment from PyPI (a few minutes, once)"
    python3 -m venv "$environment"
    quietly "$environment/bin/python" -m pip install 'pip>=25.1'
    quietly "$environment/bin/python" -m pip install --group "$root/pyproject.toml:dev" \
      torch click cloudpickle psutil pyyaml
  fi
}

site_packages() { python -c 'import sysconfig; print(sysconfig.get_path("platlib"))'; }

install_project() {
  echo "dev: building manyrank"
  rm -rf "$(site_packages)/manyrank/native/prebuilt" # pip does not know it, and it may be stale
  quietly python -m pip install --no-build-isolation --no-deps --editable "$root" \
    --config-settings "build-dir=$build" --config-settings cmake.define.MANYRANK_TESTS=ON \
    --config-settings cmake.define.MANYRANK_TORCH=ON
  # pytest takes the editable install's finder for a part of the plugin, and would warn of it.
  find "$(site_packages)" -maxdepth 1 \
    -name '_*manyrank*.py' -exec sed -i '$a __doc__ = "PYTEST_DONT_REWRITE"' {} +
}

update_build() {
  quietly cmake --build "$build"
  # What was installed from older sources: a renamed file would still be compiled into the module.
  rm -rf "$(site_packages)"/manyrank/native/{src,include,prebuilt}
  quietly cmake --install "$build" --prefix "$(site_packages)"
}

# Builds CMake targets, and with them the torch module, from the objects of manyrank::torch.
# Without this call, the module is compiled on first use, as it is for a user.
build_with_torch_module() {
  quietly flock "$build/lock" cmake --build "$build" --target manyrank_torch_module "$@"
  quietly cmake --install "$build" --component torch_module --prefix "$(site_packages)"
}

set_up() {
  local sources
  mkdir -p "$build"
  exec 9>"$build/lock"
  flock 9
  once "$environment/dev-packages" "$root/environment.yml" "$root/pyproject.toml" -- make_environment
  export PATH=$environment/bin:$PATH
  if [[ -d $environment/conda-meta ]]; then
    export CONDA_PREFIX=$environment CMAKE_PREFIX_PATH=$environment
  fi
  # Lets the clones of one machine share compiled objects.
  export CCACHE_BASEDIR=$root CCACHE_NOHASHDIR=1

  [[ -f $build/CMakeCache.txt ]] || rm -f "$environment/dev-install"
  # An editable install lists the package's modules, so a new one needs a new install.
  once "$environment/dev-install" "$root/pyproject.toml" \
    <(find "$root/python/manyrank" -name '*.py' | sort) -- install_project
  mapfile -t sources < <(find "$root"/{CMakeLists.txt,cmake,kernels,sim,fakecomm,dropin,testing,parity,pytorch} \
    "$root"/python/{CMakeLists.txt,src} -type f | sort)
  once "$build/dev-sources" "${sources[@]}" -- update_build
  exec 9>&-
}
