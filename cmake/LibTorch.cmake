include(${CMAKE_CURRENT_LIST_DIR}/FindLibTorch.cmake)

# LibTorch's headers take most of the time, so a target that reads them is one translation unit.
function(manyrank_torch_unit target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_include_directories(${target} PRIVATE src PUBLIC
    $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
  target_link_libraries(${target} PUBLIC manyrank::libtorch)
  # Without this, at::RecordFunction has another layout here than in a released LibTorch.
  target_compile_definitions(${target} PRIVATE NDEBUG)
  # No source reads this. It makes objects for another torch out of date.
  target_compile_definitions(${target} PRIVATE MANYRANK_TORCH_ID="${python_torch_id}")
  # For scripts/test_cpp.sh. Checking dynamic types needs symbols that LibTorch hides.
  target_compile_options(${target} PRIVATE "$<$<CONFIG:Sanitize>:-O0;-fno-sanitize=vptr>")
endfunction()

# A folder that links LibTorch. It is shared, so that findings can tell its frames from the user's.
# A wheel does not hold it.
function(manyrank_torch_library name)
  add_library(manyrank_${name} SHARED ${ARGN})
  add_library(manyrank::${name} ALIAS manyrank_${name})
  manyrank_torch_unit(manyrank_${name})
  set_target_properties(manyrank_${name} PROPERTIES
    EXPORT_NAME ${name} EXCLUDE_FROM_ALL ${MANYRANK_PYTHON}
    INSTALL_RPATH "$ORIGIN" INSTALL_RPATH_USE_LINK_PATH ON)
endfunction()
