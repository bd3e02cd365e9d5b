manyrank_component(dropin)
target_link_libraries(manyrank_dropin PUBLIC manyrank_fakecomm PRIVATE fmt::fmt-header-only)

# A stand-in has a real library's file name, so it stays in a folder of its own, lib/manyrank.
function(manyrank_stand_in name folder version)
  add_library(manyrank_${name} SHARED ${ARGN})
  add_library(manyrank::${name} ALIAS manyrank_${name})
  set_target_properties(manyrank_${name} PROPERTIES
    OUTPUT_NAME ${name} EXPORT_NAME ${name} SOVERSION ${version} INSTALL_RPATH "$ORIGIN/..")
  target_include_directories(manyrank_${name} PUBLIC
    $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/headers> $<INSTALL_INTERFACE:include/manyrank/headers>)
  target_link_libraries(manyrank_${name} PRIVATE manyrank $<BUILD_INTERFACE:fmt::fmt-header-only>)
  target_link_options(manyrank_${name} PRIVATE
    LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/${folder}/exports.map)
endfunction()

manyrank_stand_in(cudart cuda 13
  cuda/captures.cpp cuda/devices.cpp cuda/emulated_gpu.cpp cuda/errors.cpp cuda/graphs.cpp
  cuda/memory.cpp cuda/on_card.cpp cuda/streams.cpp cuda/unsupported.cpp)
target_include_directories(manyrank_cudart PRIVATE ${PROJECT_SOURCE_DIR}/sim/cuda)
# The emulated GPU must reach this library's functions, and not libmanyrank_one_card's.
target_link_options(manyrank_cudart PRIVATE LINKER:-Bsymbolic-functions)
manyrank_stand_in(one_card one_card 1 one_card/one_card.cpp)
set_target_properties(manyrank_one_card PROPERTIES OUTPUT_NAME manyrank_one_card)
target_link_libraries(manyrank_one_card PRIVATE ${CMAKE_DL_LIBS})
manyrank_stand_in(nccl nccl 2
  nccl/collectives.cpp nccl/comm.cpp nccl/create.cpp nccl/family.cpp nccl/general.cpp
  nccl/group.cpp nccl/unsupported.cpp)

# Every process of a submitted job loads this one, so it must not bring a C++ library with it.
add_library(manyrank_nodes MODULE nodes/nodes.cpp)
target_compile_options(manyrank_nodes PRIVATE -fno-exceptions -fno-sanitize=all)
target_link_options(manyrank_nodes PRIVATE -static-libstdc++ -static-libgcc LINKER:--as-needed)
target_link_libraries(manyrank_nodes PRIVATE ${CMAKE_DL_LIBS})

# Each function has a twin for profilers: pncclSend is ncclSend.
file(READ headers/nccl.h declared)
file(READ nccl/unsupported.def undeclared)
string(REGEX MATCHALL " nccl[A-Za-z0-9]+\\(|\\(nccl[A-Za-z0-9]+\\)" functions "${declared}${undeclared}")
foreach(function ${functions})
  string(REGEX MATCH "nccl[A-Za-z0-9]+" function "${function}")
  target_link_options(manyrank_nccl PRIVATE LINKER:--defsym=p${function}=${function})
endforeach()
