# Each harness is linked twice: for scripts/fuzz to libFuzzer, and for scripts/test-sanitized to fixed inputs.
add_library(format_harness OBJECT EXCLUDE_FROM_ALL format_fuzzer.cpp)
add_library(arguments_harness OBJECT EXCLUDE_FROM_ALL arguments_fuzzer.cpp operands.cpp views.cpp)
target_include_directories(arguments_harness PRIVATE ${PROJECT_SOURCE_DIR}/src)

foreach(name format arguments)
  target_link_libraries(${name}_harness PUBLIC octad)
  add_executable(${name}_replay EXCLUDE_FROM_ALL replay.cpp)
  target_link_libraries(${name}_replay PRIVATE ${name}_harness)
  if(OCTAD_SANITIZE)
    add_executable(${name}_fuzzer EXCLUDE_FROM_ALL)
    target_link_libraries(${name}_fuzzer PRIVATE ${name}_harness -fsanitize=fuzzer)
  endif()
endforeach()
