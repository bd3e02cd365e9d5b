include(CMakeFindDependencyMacro)
find_dependency(Threads)
include(${CMAKE_CURRENT_LIST_DIR}/FindLibTorch.cmake OPTIONAL)
include(${CMAKE_CURRENT_LIST_DIR}/manyrank-targets.cmake)
