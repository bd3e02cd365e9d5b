find_package(GTest REQUIRED)
add_subdirectory(${PROJECT_SOURCE_DIR}/examples/cpp/transformer transformer EXCLUDE_FROM_ALL)
target_compile_options(transformer PRIVATE -O1 -g1)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(manyrank_torch_tests EXCLUDE_FROM_ALL ${sources})
target_link_libraries(manyrank_torch_tests PRIVATE manyrank::parallel manyrank::torch GTest::gmock GTest::gtest_main)
target_compile_options(manyrank_torch_tests PRIVATE -O0 -g1)
set_target_properties(manyrank_torch_tests PROPERTIES UNITY_BUILD ON)
