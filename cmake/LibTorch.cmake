include(${CMAKE_CURRENT_LIST_DIR}/FindLibTorch.cmake)

# A folder that links LibTorch. Its headers take most of the time, so it is one translation unit.
# It is shared, so that findings can tell its frames from the user's. A wheel does not hold it.
function(manyrank_torch_library name)
  add_library(manyrank_${name} SHARED ${ARGN})
  add_library(manyrank::${name} ALIAS manyrank_${name})
  set_target_properties(manyrank_${name} PROPERTIES
    EXPORT_NAME ${name} UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0 EXCLUDE_FROM_ALL ${MANYRANK_PYTHON}
    INSTALL_RPATH "$ORIGIN" INSTALL_RPATH_USE_LINK_PATH ON)
  target_include_directories(manyrank_${name} PRIVATE src PUBLIC
    $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
  target_link_libraries(manyrank_${name} PUBLIC manyrank::libtorch)
endfunction()
