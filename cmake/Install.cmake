# The CMake package, for find_package(manyrank). A wheel installs through python/ instead.
include(CMakePackageConfigHelpers)

set_target_properties(manyrank PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS manyrank EXPORT manyrank LIBRARY DESTINATION lib)
install(TARGETS manyrank_nccl manyrank_cudart manyrank_one_card EXPORT manyrank
        LIBRARY DESTINATION lib/manyrank)
if(MANYRANK_CUDA)
  install(PROGRAMS ${MANYRANK_CUDA_LIBRARY} DESTINATION lib)
endif()
install(DIRECTORY kernels/include/ sim/include/ fakecomm/include/ dropin/include/ parity/include/
        DESTINATION include)
install(DIRECTORY dropin/headers DESTINATION include/manyrank)
if(MANYRANK_TESTING)
  install(TARGETS manyrank_ranks manyrank_testing manyrank_testing_on_gpu EXPORT manyrank
          LIBRARY DESTINATION lib)
  install(DIRECTORY testing/include/ DESTINATION include)
endif()

if(MANYRANK_TORCH)
  install(TARGETS manyrank_parallel manyrank_torch EXPORT manyrank LIBRARY DESTINATION lib)
  install(DIRECTORY parallel/include/ pytorch/include/ DESTINATION include)
  install(FILES cmake/FindLibTorch.cmake DESTINATION lib/cmake/manyrank)
endif()

install(EXPORT manyrank NAMESPACE manyrank:: FILE manyrank-targets.cmake DESTINATION lib/cmake/manyrank)
write_basic_package_version_file(${PROJECT_BINARY_DIR}/manyrank-config-version.cmake
                                 COMPATIBILITY AnyNewerVersion)
install(FILES cmake/manyrank-config.cmake ${PROJECT_BINARY_DIR}/manyrank-config-version.cmake
        DESTINATION lib/cmake/manyrank)
