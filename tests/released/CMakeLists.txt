# Compiles the headers of headers.txt from an installed manyrank.
cmake_minimum_required(VERSION 3.25)
project(released_headers LANGUAGES CXX)
find_package(manyrank REQUIRED)
find_package(GTest REQUIRED)
get_filename_component(installed ${manyrank_DIR}/../../../include ABSOLUTE)

file(STRINGS headers.txt headers)
foreach(header ${headers})
  if(NOT EXISTS ${installed}/${header})
    message(SEND_ERROR "${header} was released, but is no longer installed")
  endif()
  # Each must stand alone. Those that read LibTorch's headers are slow, so they share a file.
  if(header MATCHES "parallel/|torch|tensor_recorder")
    string(APPEND with_torch "#include <${header}>\n")
  else()
    file(CONFIGURE OUTPUT ${header}.cpp CONTENT "#include <${header}>\n")
    list(APPEND sources ${PROJECT_BINARY_DIR}/${header}.cpp)
  endif()
endforeach()
file(CONFIGURE OUTPUT with_torch.cpp CONTENT "${with_torch}")

add_library(headers OBJECT ${sources} ${PROJECT_BINARY_DIR}/with_torch.cpp)
target_link_libraries(headers PRIVATE manyrank::testing manyrank::torch manyrank::parallel GTest::gtest)
