# These need no GoogleTest, which a GPU machine may lack.
add_executable(manyrank_played_gpu_test EXCLUDE_FROM_ALL back_end_test.cpp)
target_link_libraries(manyrank_played_gpu_test PRIVATE manyrank_one_card manyrank::testing)

if(MANYRANK_CUDA_LIBRARY)
  file(REAL_PATH ${MANYRANK_NVCC} nvcc)
  get_filename_component(toolkit ${nvcc}/../.. ABSOLUTE)
  find_library(MANYRANK_REAL_CUDART cudart HINTS ${toolkit} PATH_SUFFIXES lib64 lib targets/x86_64-linux/lib)
  find_path(MANYRANK_REAL_HEADERS crt/host_defines.h HINTS ${toolkit}
            PATH_SUFFIXES include targets/x86_64-linux/include)
endif()
if(MANYRANK_REAL_CUDART AND MANYRANK_REAL_HEADERS)
  add_executable(manyrank_gpu_test EXCLUDE_FROM_ALL back_end_test.cpp)
  target_include_directories(manyrank_gpu_test SYSTEM PRIVATE ${MANYRANK_REAL_HEADERS})
  # By its path, since our own folder has a library of the same name.
  target_link_libraries(manyrank_gpu_test PRIVATE manyrank::testing_on_gpu manyrank_one_card ${MANYRANK_REAL_CUDART})
  add_dependencies(manyrank_gpu_test manyrank_cuda)
endif()
