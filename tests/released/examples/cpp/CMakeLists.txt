cmake_minimum_required(VERSION 3.25)
project(manyrank_examples LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 20)

# Either an installed manyrank, or -DMANYRANK_SOURCE=/path/to/a/clone.
if(MANYRANK_SOURCE)
  add_subdirectory(${MANYRANK_SOURCE} manyrank EXCLUDE_FROM_ALL)
else()
  find_package(manyrank REQUIRED)
endif()

# One program, linked twice.
add_executable(average_simulated average.cpp)
target_link_libraries(average_simulated PRIVATE manyrank::nccl manyrank::cudart)

find_path(NCCL_INCLUDE nccl.h HINTS ${CUDA_ROOT}/include)
find_library(NCCL_LIBRARY NAMES nccl libnccl.so.2 HINTS ${CUDA_ROOT}/lib ${CUDA_ROOT}/lib64)
find_library(CUDART_LIBRARY NAMES cudart libcudart.so.13 HINTS ${CUDA_ROOT}/lib ${CUDA_ROOT}/lib64)
if(CUDA_ROOT)
  add_executable(average_real average.cpp)
  target_include_directories(average_real SYSTEM PRIVATE ${NCCL_INCLUDE} ${CUDA_ROOT}/include)
  target_link_libraries(average_real PRIVATE ${NCCL_LIBRARY} ${CUDART_LIBRARY})
endif()

find_package(GTest REQUIRED)
add_executable(ring_test ring_test.cpp)
target_link_libraries(ring_test PRIVATE manyrank::testing GTest::gtest_main)

add_executable(reduction_error reduction_error.cpp)
target_link_libraries(reduction_error PRIVATE manyrank::testing)
