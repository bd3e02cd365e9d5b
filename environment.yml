# What ./dev sets up when micromamba, mamba or conda is on PATH.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13
  - pytorch-cpu=2.14
  - click
  - cloudpickle
  - psutil
  - pyyaml
  # Building
  - ccache
  - cmake
  - cxx-compiler
  - fmt
  - libboost-devel
  - libhwy
  - ninja
  - nlohmann_json
  - pip
  - pybind11
  - scikit-build-core
  # Tests and linters
  - benchmark
  - clang-22=22.1.0 # for the headers that clang-tidy needs
  - clang-format=22.1.0
  - clang-tools=22.1.0
  - gtest
  - hypothesis
  - ipython
  - matplotlib-base
  - mpi4py
  - mypy
  - numpy
  - openmpi
  - pytest
  - pytest-xdist
  - ruff
