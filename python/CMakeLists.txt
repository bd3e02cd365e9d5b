find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

# One copy of the simulator for both of a process's modules: _core, and the one that links LibTorch.
add_library(manyrank_runtime SHARED src/hosting.cpp)
target_link_libraries(manyrank_runtime PRIVATE
  "$<LINK_LIBRARY:WHOLE_ARCHIVE,manyrank_fakecomm,manyrank_sim,manyrank_kernels>")
set_target_properties(manyrank_runtime PROPERTIES
  OUTPUT_NAME manyrank
  INSTALL_RPATH "$ORIGIN"
  LINK_LIBRARY_OVERRIDE "WHOLE_ARCHIVE,manyrank_sim,manyrank_kernels")

pybind11_add_module(_core NO_EXTRAS src/core.cpp)
target_link_libraries(_core PRIVATE manyrank_runtime)
target_include_directories(_core PRIVATE
  $<TARGET_PROPERTY:manyrank_fakecomm,INTERFACE_INCLUDE_DIRECTORIES>)
set_target_properties(_core PROPERTIES INSTALL_RPATH "$ORIGIN/native")

install(TARGETS _core DESTINATION manyrank)
install(TARGETS manyrank_runtime DESTINATION manyrank/native)
foreach(folder kernels sim fakecomm)
  install(DIRECTORY ${PROJECT_SOURCE_DIR}/${folder}/include/ DESTINATION manyrank/native/include)
endforeach()

# A wheel carries Highway's small run-time library, under the name that libmanyrank asks for.
get_target_property(hwy_type hwy::hwy TYPE)
if(hwy_type STREQUAL SHARED_LIBRARY)
  install(FILES $<TARGET_FILE:hwy::hwy> DESTINATION manyrank/native
          RENAME $<TARGET_SONAME_FILE_NAME:hwy::hwy>)
endif()
