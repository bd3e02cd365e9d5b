# LibTorch has no stable ABI, so this folder ships as source: manyrank/extension.py compiles it for
# the user's own torch on first use.
install(DIRECTORY src/ DESTINATION manyrank/native/src)

# The same sources as a target, for clang-tidy and editors. It is not built by default.
if(MANYRANK_TESTS)
  execute_process(
    COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/python/manyrank/torch_paths.py
    OUTPUT_VARIABLE torch_includes OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
  add_library(manyrank_pytorch OBJECT EXCLUDE_FROM_ALL ${sources})
  target_include_directories(manyrank_pytorch PRIVATE src)
  target_include_directories(manyrank_pytorch SYSTEM PRIVATE ${torch_includes})
  target_link_libraries(manyrank_pytorch PRIVATE manyrank)
endif()
