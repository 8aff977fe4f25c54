include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/octad)
install(TARGETS octad EXPORT octad-targets)
install(DIRECTORY include/octad DESTINATION include)
install(EXPORT octad-targets NAMESPACE octad:: DESTINATION ${package_dir})

configure_file(cmake/octad-config.cmake.in octad-config.cmake @ONLY)
write_basic_package_version_file(octad-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/octad-config.cmake ${PROJECT_BINARY_DIR}/octad-config-version.cmake
  DESTINATION ${package_dir})

if(OCTAD_TESTS AND NOT CMAKE_CROSSCOMPILING)
  # Installs the library, then builds and runs the example as a project of its own.
  set(prefix ${PROJECT_BINARY_DIR}/installed)
  add_test(NAME Package.Installs COMMAND ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --prefix ${prefix})
  add_test(NAME Package.ServesTheExample COMMAND ${CMAKE_CTEST_COMMAND}
    --build-and-test ${PROJECT_SOURCE_DIR}/examples/cpp ${PROJECT_BINARY_DIR}/example
    --build-generator ${CMAKE_GENERATOR} --build-makeprogram ${CMAKE_MAKE_PROGRAM}
    --build-options -DCMAKE_PREFIX_PATH=${prefix} -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}
      "-DCMAKE_CXX_FLAGS=${CMAKE_CXX_FLAGS}"
    --test-command linear)
  set_tests_properties(Package.Installs PROPERTIES FIXTURES_SETUP installed)
  set_tests_properties(Package.ServesTheExample PROPERTIES
    FIXTURES_REQUIRED installed PASS_REGULAR_EXPRESSION "y\\[0\\] = 128\n")
endif()
