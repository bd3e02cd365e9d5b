cmake_minimum_required(VERSION 3.25)
project(transformer LANGUAGES CXX)

# On its own, this builds against the clone that it lies in.
if(PROJECT_IS_TOP_LEVEL)
  set(MANYRANK_TORCH ON CACHE BOOL "")
  set(MANYRANK_TESTING OFF CACHE BOOL "")
  add_subdirectory(../../.. manyrank EXCLUDE_FROM_ALL)
endif()

add_executable(transformer main.cpp model.cpp settings.cpp train.cpp)
target_link_libraries(transformer PRIVATE manyrank::parallel manyrank::torch)
# LibTorch's headers take most of the time, so they are read once.
set_target_properties(transformer PROPERTIES UNITY_BUILD ON)
