find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

pybind11_add_module(_core NO_EXTRAS src/core.cpp src/parity.cpp src/plans.cpp src/replay.cpp
                    src/settings.cpp)
manyrank_optimize(_core -O1)
target_link_libraries(_core PRIVATE manyrank)
set_target_properties(_core PROPERTIES INSTALL_RPATH "$ORIGIN/native")

install(TARGETS _core DESTINATION manyrank)
install(TARGETS manyrank manyrank_nodes DESTINATION manyrank/native)
if(MANYRANK_CUDA)
  install(PROGRAMS ${MANYRANK_CUDA_LIBRARY} DESTINATION manyrank/native)
endif()
install(TARGETS manyrank_nccl manyrank_cudart manyrank_one_card
        LIBRARY DESTINATION manyrank/native/lib NAMELINK_SKIP)
# `manyrank exec` puts this folder first on the search path, so it holds nothing else.
install(TARGETS manyrank_nccl manyrank_cudart manyrank_one_card
        LIBRARY DESTINATION manyrank/native/stand_ins NAMELINK_SKIP)
# A wheel holds no symbolic links, so the names that -lnccl and -lcudart look for are linker scripts.
foreach(file libnccl.so.2 libcudart.so.13)
  string(REGEX REPLACE "\\.[0-9]+$" "" name ${file})
  file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/${name} "INPUT(${file})\n")
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/${name} DESTINATION manyrank/native/lib)
endforeach()
install(DIRECTORY ${PROJECT_SOURCE_DIR}/dropin/headers DESTINATION manyrank/native)
foreach(folder kernels sim fakecomm parity pytorch)
  install(DIRECTORY ${PROJECT_SOURCE_DIR}/${folder}/include/ DESTINATION manyrank/native/include)
endforeach()

# A wheel carries Highway's small run-time library, under the name that libmanyrank asks for.
get_target_property(hwy_type hwy::hwy TYPE)
if(hwy_type STREQUAL SHARED_LIBRARY)
  install(FILES $<TARGET_FILE:hwy::hwy> DESTINATION manyrank/native
          RENAME $<TARGET_SONAME_FILE_NAME:hwy::hwy>)
endif()

# The stand-ins are loaded into programs built with the system's compiler. If ours is another, such
# as conda's, they need its C++ library wherever the system's is older.
execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=libstdc++.so.6
                OUTPUT_VARIABLE cxx_library OUTPUT_STRIP_TRAILING_WHITESPACE)
if(IS_ABSOLUTE "${cxx_library}")
  file(REAL_PATH ${cxx_library} cxx_library)
  if(NOT cxx_library MATCHES "^(/usr)?/lib")
    install(FILES ${cxx_library} DESTINATION manyrank/native/lib RENAME libstdc++.so.6)
  endif()
endif()
