find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import importlib.metadata as m; print(m.distribution('torch').locate_file('torch'))"
  OUTPUT_VARIABLE torch_root OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

add_library(octad_torch MODULE c_api.cpp expert_operators.cpp operators.cpp stream.cpp tensors.cpp
  weight_operators.cpp)
target_compile_definitions(octad_torch PRIVATE TORCH_TARGET_VERSION=0x0209000000000000
  OCTAD_VERSION="${PROJECT_VERSION}")
target_include_directories(octad_torch PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_include_directories(octad_torch SYSTEM PRIVATE ${torch_root}/include)

# The installed module has no search path. torch is imported first, so libtorch_cpu.so and libgomp.so.1 resolve by name
# to the copies that it loaded, and the process keeps one OpenMP runtime.
target_link_libraries(octad_torch PRIVATE octad ${torch_root}/lib/libtorch_cpu.so ${CMAKE_DL_LIBS})
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_options(octad_torch PRIVATE LINKER:--version-script=${exports} LINKER:--no-undefined)
set_target_properties(octad_torch PROPERTIES LINK_DEPENDS ${exports})

install(TARGETS octad_torch LIBRARY DESTINATION octad COMPONENT python EXCLUDE_FROM_ALL)
