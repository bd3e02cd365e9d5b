find_package(GTest REQUIRED)
add_subdirectory(${PROJECT_SOURCE_DIR}/examples/cpp/transformer transformer EXCLUDE_FROM_ALL)
target_compile_options(transformer PRIVATE -O1 -g1)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(manyrank_torch_tests EXCLUDE_FROM_ALL ${sources})
target_link_libraries(manyrank_torch_tests PRIVATE manyrank::parallel manyrank::torch GTest::gmock GTest::gtest_main)
target_include_directories(manyrank_torch_tests PRIVATE ${PROJECT_SOURCE_DIR}/pytorch/src)
target_compile_options(manyrank_torch_tests PRIVATE -O0 -g1 $<$<CONFIG:Sanitize>:-fno-sanitize=vptr>)
set_target_properties(manyrank_torch_tests PROPERTIES UNITY_BUILD ON)

file(GLOB sources ${PROJECT_SOURCE_DIR}/tests/released/examples/cpp/transformer/*.cpp)
add_executable(manyrank_released_transformer EXCLUDE_FROM_ALL ${sources})
target_link_libraries(manyrank_released_transformer PRIVATE manyrank::parallel manyrank::torch)
target_compile_options(manyrank_released_transformer PRIVATE -O0 -g1)
# Without its commands, clang-tidy does not see it.
set_target_properties(manyrank_released_transformer PROPERTIES UNITY_BUILD ON EXPORT_COMPILE_COMMANDS OFF)
