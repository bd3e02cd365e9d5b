find_package(GTest REQUIRED)
include(GoogleTest)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(manyrank_tests EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/corpus/nccl_bugs.cpp ${sources})
target_link_libraries(manyrank_tests PRIVATE manyrank::testing hwy::hwy GTest::gtest_main)
target_compile_options(manyrank_tests PRIVATE -O1 -g1 -ffp-contract=off)
target_compile_definitions(manyrank_tests PRIVATE CORPUS_SOURCE="${PROJECT_SOURCE_DIR}/corpus/nccl_bugs.cpp")
# Optimisation would merge the calls whose lines the corpus checks.
set_source_files_properties(${PROJECT_SOURCE_DIR}/corpus/nccl_bugs.cpp PROPERTIES COMPILE_OPTIONS -O0)
gtest_discover_tests(manyrank_tests DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 300)

# Programs that other tests build, as targets for clang-tidy and editors.
foreach(source examples/cpp/average.cpp examples/cpp/reduction_error.cpp
               examples/cpp/ring_test.cpp tests/commands/programs/careless.cpp
               tests/commands/programs/sum.cpp tests/commands/programs/two_families.cpp)
  get_filename_component(name ${source} NAME_WE)
  add_executable(manyrank_${name} EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/${source})
  target_link_libraries(manyrank_${name} PRIVATE manyrank::testing GTest::gtest_main)
endforeach()

add_library(manyrank_no_gpu OBJECT EXCLUDE_FROM_ALL ../real_nccl/no_gpu.cpp)
target_include_directories(manyrank_no_gpu PRIVATE ${PROJECT_SOURCE_DIR}/dropin/headers)

find_path(MANYRANK_CURAND_INCLUDE curand_kernel.h HINTS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES include)
if(MANYRANK_CURAND_INCLUDE) # a target only for clang-tidy and editors: its test compiles it
  add_library(manyrank_curand_reference OBJECT EXCLUDE_FROM_ALL ../device/curand_reference.cpp)
  target_include_directories(manyrank_curand_reference SYSTEM PRIVATE
    ${MANYRANK_CURAND_INCLUDE} ${MANYRANK_CURAND_INCLUDE}/cccl)
endif()
