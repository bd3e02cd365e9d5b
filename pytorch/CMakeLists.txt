# LibTorch has no stable ABI, so a wheel has this folder as source: manyrank/extension.py compiles it
# for the user's own torch on first use.
if(MANYRANK_PYTHON)
  install(DIRECTORY src/ DESTINATION manyrank/native/src)
endif()
if(NOT MANYRANK_TORCH)
  return()
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
file(GLOB_RECURSE python_sources CONFIGURE_DEPENDS src/python/*.cpp)
list(REMOVE_ITEM sources ${python_sources})
manyrank_torch_library(torch ${sources})
target_link_libraries(manyrank_torch PUBLIC manyrank)
# Without this, at::RecordFunction has another layout here than in a released LibTorch.
target_compile_definitions(manyrank_torch PRIVATE NDEBUG)

# The Python module's own sources as a target, for clang-tidy and editors. It is never built.
if(MANYRANK_TESTS AND MANYRANK_PYTHON)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  add_library(manyrank_torch_module OBJECT EXCLUDE_FROM_ALL ${python_sources})
  target_include_directories(manyrank_torch_module PRIVATE src)
  target_include_directories(manyrank_torch_module SYSTEM PRIVATE ${Python_INCLUDE_DIRS})
  target_link_libraries(manyrank_torch_module PRIVATE manyrank_torch)
endif()
