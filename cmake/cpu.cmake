target_sources(octad PRIVATE src/cpu/isa.cpp src/cpu/pack.cpp)
