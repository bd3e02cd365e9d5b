manyrank_component(kernels)
target_link_libraries(manyrank_kernels PRIVATE hwy::hwy)
# Every rounding is part of the result, so the compiler may not fuse a multiply with an add.
target_compile_options(manyrank_kernels PRIVATE -ffp-contract=off)
# Each instruction set takes seconds to compile. SSSE3 and AVX-512's later extensions are left out.
target_compile_definitions(manyrank_kernels PRIVATE "HWY_DISABLED_TARGETS=((HWY_AVX3-1)|HWY_SSSE3)")
# Highway includes this file once for each instruction set, so it must stand alone.
set_source_files_properties(src/reduce_simd.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
