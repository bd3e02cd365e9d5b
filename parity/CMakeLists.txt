manyrank_component(parity)
manyrank_optimize(manyrank_parity -O2)
target_link_libraries(manyrank_parity
  PUBLIC manyrank_sim manyrank_kernels
  PRIVATE fmt::fmt-header-only nlohmann_json::nlohmann_json)
