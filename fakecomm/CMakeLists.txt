manyrank_component(fakecomm
  src/call.cpp
  src/combine.cpp
  src/communicator.cpp
  src/layouts.cpp
  src/mismatch.cpp
  src/move_data.cpp
  src/network.cpp
  src/observe.cpp
  src/plan.cpp
  src/profile.cpp
  src/reduce_on_card.cpp
  src/reduce_on_host.cpp
  src/rendezvous.cpp
  src/ring_log.cpp
  src/staging.cpp
  src/traffic.cpp)
target_link_libraries(manyrank_fakecomm
  PUBLIC manyrank_sim manyrank_kernels
  PRIVATE fmt::fmt-header-only)
