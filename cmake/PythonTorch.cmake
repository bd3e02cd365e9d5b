# Finds the torch that the wheel is built beside. Sets python_torch_id, python_torch_library and
# python_torch_includes, unless there is none, as under pip's build isolation.
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/python/manyrank/build/torch_paths.py
                OUTPUT_VARIABLE python_torch_includes OUTPUT_STRIP_TRAILING_WHITESPACE
                COMMAND_ERROR_IS_FATAL ANY)
if(NOT python_torch_includes)
  message(STATUS "No fit torch is installed, so the torch module will be compiled on first use")
  return()
endif()
list(POP_FRONT python_torch_includes python_torch_id python_torch_library)
# A new torch has a new id. Packages keep their files' times, so nothing else may show the change.
get_filename_component(version_file ${python_torch_library}/../../version.py ABSOLUTE)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${version_file})

include(${CMAKE_CURRENT_LIST_DIR}/LibTorch.cmake)
if(NOT LIBTORCH_INCLUDE IN_LIST python_torch_includes)
  message(STATUS "${LIBTORCH_INCLUDE} is not Python's torch, so the torch module will be compiled on first use")
  unset(python_torch_id)
endif()
