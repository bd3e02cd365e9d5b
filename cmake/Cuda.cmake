# libmanyrank_cuda: the kernels and the CUDA back end, built where a fit nvcc is found. libmanyrank
# loads it from its own folder. nvcc is called directly, since CMake 3.25 knows no CUDA C++20.
set(MANYRANK_CUDA_ARCHITECTURES 75 90 CACHE STRING "Each gets machine code, and PTX for later GPUs")
find_program(MANYRANK_NVCC nvcc HINTS /usr/local/cuda/bin)
set(nvcc ${MANYRANK_NVCC} -ccbin ${CMAKE_CXX_COMPILER} -std=c++20 -O2 --expt-relaxed-constexpr
         -fmad=false -Xcompiler -fPIC,-fvisibility=hidden)

# A Launch is a kernel argument of over 4 KiB, which came with CUDA 12.1.
if(MANYRANK_NVCC AND NOT MANYRANK_NVCC_IS_FIT)
  file(WRITE ${PROJECT_BINARY_DIR}/probe.cu "#include <array>\nstatic_assert(CUDART_VERSION >= 12010);\n")
  execute_process(COMMAND ${nvcc} -c probe.cu WORKING_DIRECTORY ${PROJECT_BINARY_DIR}
                  RESULT_VARIABLE failed ERROR_VARIABLE why)
  if(NOT failed)
    set(MANYRANK_NVCC_IS_FIT ON CACHE INTERNAL "")
  endif()
endif()
if(NOT MANYRANK_NVCC_IS_FIT)
  message(STATUS "No nvcc 12.1 or newer works with this compiler, so C++ ranks cannot use a GPU. ${why}")
  return()
endif()

foreach(architecture ${MANYRANK_CUDA_ARCHITECTURES})
  list(APPEND nvcc -gencode=arch=compute_${architecture},code=[sm_${architecture},compute_${architecture}])
endforeach()
if(MANYRANK_TESTS)
  list(APPEND nvcc -Xptxas --warn-on-spills,--warning-as-error)
endif()

set(MANYRANK_CUDA_LIBRARY ${PROJECT_BINARY_DIR}/libmanyrank_cuda.so)
file(GLOB headers kernels/src/*.h kernels/include/manyrank/kernels/*.h sim/cuda/*.h)
set(sources ${PROJECT_SOURCE_DIR}/kernels/src/reduce.cu ${PROJECT_SOURCE_DIR}/sim/cuda/real_card.cu)
add_custom_command(OUTPUT ${MANYRANK_CUDA_LIBRARY} VERBATIM
  COMMAND ${nvcc} -I${PROJECT_SOURCE_DIR}/kernels/include -I${PROJECT_SOURCE_DIR}/sim/include
          -shared -cudart static -Xlinker --no-undefined,--exclude-libs=ALL ${sources} -o ${MANYRANK_CUDA_LIBRARY}
  DEPENDS ${sources} ${headers} sim/include/manyrank/sim/card.h)
if(MANYRANK_CUDA)
  add_custom_target(manyrank_cuda ALL DEPENDS ${MANYRANK_CUDA_LIBRARY})
else() # the test that needs it asks for it
  add_custom_target(manyrank_cuda DEPENDS ${MANYRANK_CUDA_LIBRARY})
endif()
