manyrank_component(fakecomm
  src/call.cpp
  src/communicator.cpp
  src/mismatch.cpp
  src/move_data.cpp
  src/network.cpp
  src/plan.cpp
  src/rendezvous.cpp)
target_link_libraries(manyrank_fakecomm
  PUBLIC manyrank::sim manyrank::kernels
  PRIVATE fmt::fmt-header-only)
