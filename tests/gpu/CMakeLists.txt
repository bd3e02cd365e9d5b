# These need no GoogleTest, which a GPU machine may lack.
add_executable(manyrank_played_gpu_test EXCLUDE_FROM_ALL back_end_test.cpp)
target_link_libraries(manyrank_played_gpu_test PRIVATE manyrank_one_card manyrank::testing ${CMAKE_DL_LIBS})
# An RPATH comes before LD_LIBRARY_PATH, which on a GPU machine often leads to the real NCCL.
target_link_options(manyrank_played_gpu_test PRIVATE LINKER:--disable-new-dtags)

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
  target_link_libraries(manyrank_gpu_test PRIVATE manyrank::testing_on_gpu manyrank_one_card
                        ${MANYRANK_REAL_CUDART} ${CMAKE_DL_LIBS})
  # Our folder and the toolkit's may each have both libraries, so no order of the two gives our NCCL
  # with the real runtime. A folder that has only our NCCL comes first, and the toolkit's second.
  set(only_nccl ${CMAKE_CURRENT_BINARY_DIR}/nccl)
  get_filename_component(real_libraries ${MANYRANK_REAL_CUDART} DIRECTORY)
  file(MAKE_DIRECTORY ${only_nccl})
  add_custom_command(TARGET manyrank_gpu_test POST_BUILD VERBATIM COMMAND ${CMAKE_COMMAND} -E create_symlink
                     $<TARGET_FILE:manyrank_nccl> ${only_nccl}/$<TARGET_SONAME_FILE_NAME:manyrank_nccl>)
  set_target_properties(manyrank_gpu_test PROPERTIES BUILD_RPATH "${only_nccl};${real_libraries}")
  target_link_options(manyrank_gpu_test PRIVATE LINKER:--disable-new-dtags)
  add_dependencies(manyrank_gpu_test manyrank_cuda)
endif()
