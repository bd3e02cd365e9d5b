# Apart from libmanyrank, so that only C++ tests need Boost. It links no CUDA runtime.
add_library(manyrank_ranks SHARED src/processes.cpp src/rank.cpp src/run.cpp)
set_target_properties(manyrank_ranks PROPERTIES OUTPUT_NAME manyrank_testing EXPORT_NAME ranks
  INSTALL_RPATH "$ORIGIN;$ORIGIN/manyrank" INSTALL_RPATH_USE_LINK_PATH ON)
target_include_directories(manyrank_ranks PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
target_link_libraries(manyrank_ranks PUBLIC manyrank PRIVATE manyrank_nccl)
if(MANYRANK_FIBERS)
  find_package(Boost CONFIG REQUIRED COMPONENTS fiber context)
  target_sources(manyrank_ranks PRIVATE src/fibers.cpp)
  target_link_libraries(manyrank_ranks PRIVATE Boost::fiber Boost::context)
else()
  target_sources(manyrank_ranks PRIVATE src/no_fibers.cpp)
endif()

add_library(manyrank_testing INTERFACE)
target_link_libraries(manyrank_testing INTERFACE manyrank_ranks manyrank_nccl manyrank_cudart)

# For a program that links the real runtime. Our headers come last, so they only supply nccl.h.
add_library(manyrank_testing_on_gpu INTERFACE)
target_link_libraries(manyrank_testing_on_gpu INTERFACE
  manyrank_ranks $<LINK_ONLY:manyrank_nccl> $<LINK_ONLY:manyrank_one_card>)
target_compile_options(manyrank_testing_on_gpu INTERFACE
  $<BUILD_INTERFACE:-idirafter${PROJECT_SOURCE_DIR}/dropin/headers>
  $<INSTALL_INTERFACE:-idirafter$<INSTALL_PREFIX>/include/manyrank/headers>)

foreach(name testing testing_on_gpu)
  add_library(manyrank::${name} ALIAS manyrank_${name})
  set_target_properties(manyrank_${name} PROPERTIES EXPORT_NAME ${name})
endforeach()
