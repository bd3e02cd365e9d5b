manyrank_component(fakecomm)
# For the containers of sim/src/common, which are not installed.
target_include_directories(manyrank_fakecomm PRIVATE ../sim/src)
target_link_libraries(manyrank_fakecomm
  PUBLIC manyrank_sim manyrank_kernels
  PRIVATE fmt::fmt-header-only nlohmann_json::nlohmann_json)
