# Defines manyrank::libtorch, from LIBTORCH_ROOT, CMAKE_PREFIX_PATH or the torch of the active Python.
# Torch's own package is not used, since a CUDA build of it asks for the whole toolkit and a GPU.
if(TARGET manyrank::libtorch)
  return()
endif()

set(LIBTORCH_ROOT "" CACHE PATH "The folder that holds LibTorch's include/ and lib/")
set(hints ${LIBTORCH_ROOT})
if(NOT hints)
  find_package(Python QUIET COMPONENTS Interpreter)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u, sys; print(u.find_spec('torch').submodule_search_locations[0], sys.prefix, sep=';')"
    OUTPUT_VARIABLE hints OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
# Hints come before CMAKE_PREFIX_PATH, which may hold another torch.
foreach(scope NO_DEFAULT_PATH "")
  find_path(LIBTORCH_INCLUDE torch/csrc/distributed/c10d/Backend.hpp
            HINTS ${hints} PATH_SUFFIXES include ${scope})
endforeach()
if(NOT LIBTORCH_INCLUDE)
  message(FATAL_ERROR "LibTorch was not found. Install torch with pip, or set LIBTORCH_ROOT.")
endif()

get_filename_component(folder ${LIBTORCH_INCLUDE}/../lib ABSOLUTE)
add_library(manyrank::libtorch INTERFACE IMPORTED GLOBAL)
target_compile_features(manyrank::libtorch INTERFACE cxx_std_20)
target_include_directories(manyrank::libtorch INTERFACE
  ${LIBTORCH_INCLUDE} ${LIBTORCH_INCLUDE}/torch/csrc/api/include)
target_link_libraries(manyrank::libtorch INTERFACE ${folder}/libtorch_cpu.so ${folder}/libc10.so)

# With CUDA's and NCCL's headers too, manyrank::libtorch_cuda gives real NCCL. pip keeps them beside torch.
file(GLOB cuda_roots ${folder}/../../nvidia/cu1? ${folder}/../../nvidia/cuda_runtime ${folder}/../../nvidia/nccl)
find_path(LIBTORCH_CUDA_INCLUDE crt/host_defines.h HINTS ${cuda_roots} ${CUDA_ROOT} /usr/local/cuda PATH_SUFFIXES include)
find_path(LIBTORCH_NCCL_INCLUDE nccl.h HINTS ${cuda_roots} ${CUDA_ROOT} PATH_SUFFIXES include)
if(EXISTS ${folder}/libtorch_cuda.so AND LIBTORCH_CUDA_INCLUDE AND LIBTORCH_NCCL_INCLUDE)
  add_library(manyrank::libtorch_cuda INTERFACE IMPORTED GLOBAL)
  target_include_directories(manyrank::libtorch_cuda INTERFACE ${LIBTORCH_NCCL_INCLUDE} ${LIBTORCH_CUDA_INCLUDE})
  target_link_libraries(manyrank::libtorch_cuda INTERFACE
    manyrank::libtorch ${folder}/libtorch_cuda.so ${folder}/libc10_cuda.so)
endif()
