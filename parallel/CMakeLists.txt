manyrank_torch_library(parallel
  src/clip.cpp
  src/cluster.cpp
  src/ddp.cpp
  src/group.cpp
  src/mesh.cpp
  src/pipeline.cpp
  src/schedule.cpp
  src/tensor_parallel.cpp
  src/zero.cpp)
manyrank_optimize(manyrank_parallel -O1) # its time is spent in LibTorch

# LibTorch ships ProcessGroupGloo.hpp without the headers of Gloo that it includes.
foreach(header algorithm common/error context rendezvous/store transport/device)
  file(CONFIGURE OUTPUT gloo_headers/gloo/${header}.h CONTENT "#include \"gloo_names.h\"\n")
endforeach()
target_include_directories(manyrank_parallel SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/gloo_headers)
target_compile_definitions(manyrank_parallel PRIVATE USE_C10D_GLOO)

if(TARGET manyrank::libtorch_cuda)
  target_sources(manyrank_parallel PRIVATE src/nccl.cpp)
  target_compile_definitions(manyrank_parallel PRIVATE USE_C10D_NCCL)
  # Not __has_include, which may find the header of another torch on the compiler's own path.
  if(EXISTS ${LIBTORCH_INCLUDE}/torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp)
    target_compile_definitions(manyrank_parallel PRIVATE MANYRANK_CLASSIC_NCCL)
  endif()
  target_link_libraries(manyrank_parallel PRIVATE manyrank::libtorch_cuda
                                          INTERFACE $<LINK_ONLY:manyrank::libtorch_cuda>)
else()
  target_sources(manyrank_parallel PRIVATE src/no_nccl.cpp)
endif()
