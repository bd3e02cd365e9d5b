# Apart from libmanyrank, so that only C++ tests need Boost.
find_package(Boost CONFIG REQUIRED COMPONENTS fiber context)

add_library(manyrank_testing SHARED src/fibers.cpp src/processes.cpp src/rank.cpp src/run.cpp)
add_library(manyrank::testing ALIAS manyrank_testing)
set_target_properties(manyrank_testing PROPERTIES
  EXPORT_NAME testing INSTALL_RPATH "$ORIGIN;$ORIGIN/manyrank" INSTALL_RPATH_USE_LINK_PATH ON)
target_include_directories(manyrank_testing PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
target_link_libraries(manyrank_testing
  PUBLIC manyrank manyrank_nccl manyrank_cudart
  PRIVATE Boost::fiber Boost::context)
