# LibTorch has no stable ABI, so a wheel has this folder as source, which manyrank/build/extension.py
# compiles for the user's torch on first use. A wheel that is built beside a torch also has the
# module compiled for that one.
if(MANYRANK_PYTHON)
  install(DIRECTORY src/ DESTINATION manyrank/native/src)
endif()
if(NOT TARGET manyrank::libtorch)
  return()
endif()

file(GLOB_RECURSE other_sources CONFIGURE_DEPENDS src/*.cpp)
foreach(folder device python threads)
  file(GLOB_RECURSE ${folder}_sources src/${folder}/*.cpp)
  list(REMOVE_ITEM other_sources ${${folder}_sources})
endforeach()

# What manyrank::torch and the Python module share. Only the devices are on the path of every op.
foreach(part device other)
  add_library(manyrank_torch_${part} OBJECT EXCLUDE_FROM_ALL ${${part}_sources})
  manyrank_torch_unit(manyrank_torch_${part})
  target_link_libraries(manyrank_torch_${part} PRIVATE manyrank)
endforeach()
manyrank_optimize(manyrank_torch_device -O2)
manyrank_optimize(manyrank_torch_other -O1)
set(shared_objects $<TARGET_OBJECTS:manyrank_torch_device> $<TARGET_OBJECTS:manyrank_torch_other>)

if(MANYRANK_TORCH)
  manyrank_torch_library(torch ${threads_sources} ${shared_objects})
  manyrank_optimize(manyrank_torch -O1)
  target_link_libraries(manyrank_torch PUBLIC manyrank)
endif()

if(NOT python_torch_id)
  return()
endif()
add_library(manyrank_torch_module MODULE ${python_sources} ${shared_objects})
manyrank_torch_unit(manyrank_torch_module)
manyrank_optimize(manyrank_torch_module -O0)
target_include_directories(manyrank_torch_module SYSTEM PRIVATE ${python_torch_includes})
target_link_libraries(manyrank_torch_module PRIVATE manyrank ${python_torch_library})
target_link_options(manyrank_torch_module PRIVATE $<$<CONFIG:Release>:-s>)
# No run path: torch and _core have loaded these libraries by the time this one is.
set_target_properties(manyrank_torch_module PROPERTIES
  OUTPUT_NAME manyrank_torch PREFIX "" SKIP_BUILD_RPATH ON EXCLUDE_FROM_ALL ${MANYRANK_TESTS})
set(destination manyrank/native/prebuilt/${python_torch_id})
if(MANYRANK_TESTS) # ./dev asks for it when it is needed
  install(TARGETS manyrank_torch_module DESTINATION ${destination} COMPONENT torch_module EXCLUDE_FROM_ALL)
else()
  install(TARGETS manyrank_torch_module DESTINATION ${destination})
endif()
