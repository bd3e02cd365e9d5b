manyrank_component(kernels
  src/minifloat.cpp
  src/reduce_exact.cpp
  src/reduce_scalar.cpp
  src/reduce_simd.cpp
  src/types.cpp)
target_link_libraries(manyrank_kernels PRIVATE hwy::hwy)
# Every rounding is part of the result, so the compiler may not fuse a multiply with an add.
target_compile_options(manyrank_kernels PRIVATE -ffp-contract=off)
