manyrank_component(parity
  src/bits.cpp
  src/check.cpp
  src/comparable.cpp
  src/comparison.cpp
  src/difference.cpp
  src/hints.cpp
  src/perturb.cpp
  src/recorder.cpp
  src/recording.cpp
  src/replicas.cpp
  src/verdict.cpp
  src/whole.cpp)
target_link_libraries(manyrank_parity
  PUBLIC manyrank_sim manyrank_kernels
  PRIVATE fmt::fmt-header-only nlohmann_json::nlohmann_json)
