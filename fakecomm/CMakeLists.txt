manyrank_component(fakecomm)
target_link_libraries(manyrank_fakecomm
  PUBLIC manyrank_sim manyrank_kernels
  PRIVATE fmt::fmt-header-only)
