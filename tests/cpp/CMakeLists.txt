find_package(GTest REQUIRED)

# Tests that run on every instruction set, with what they need.
add_library(octad_kernel_tests OBJECT
  cpu/matmul_shapes_test.cpp
  cpu/quantize_test.cpp
  support/buffer.cpp
  support/product.cpp)
target_include_directories(octad_kernel_tests PUBLIC ${PROJECT_SOURCE_DIR}/src ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(octad_kernel_tests PUBLIC octad GTest::gtest_main $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)

add_executable(octad_tests)
target_link_libraries(octad_tests PRIVATE octad_kernel_tests)

include(GoogleTest)
gtest_discover_tests(octad_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES)

include(cuda/tests.cmake OPTIONAL)
