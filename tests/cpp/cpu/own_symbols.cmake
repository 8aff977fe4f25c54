# Fails if a file built with an instruction set's flags defines code that other files could share: the linker might
# then give that copy to a processor without those instructions.
execute_process(COMMAND ${NM} --demangle --defined-only --extern-only --print-file-name ${LIBRARY}
  OUTPUT_VARIABLE listing COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL ":([a-z]+_)?kernels\\.cpp\\.o:[^\n]*" symbols "${listing}")
if(NOT symbols)
  message(FATAL_ERROR "${LIBRARY} has no symbols from a kernels.cpp")
endif()
list(FILTER symbols INCLUDE REGEX "^[^ ]* [TW] ")
list(FILTER symbols EXCLUDE REGEX "octad::cpu::(amx|avx2|avx512)::|__clang_call_terminate")
if(symbols)
  list(JOIN symbols "\n" lines)
  message(FATAL_ERROR "Code outside its instruction set's namespace:\n${lines}")
endif()
