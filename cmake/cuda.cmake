target_sources(octad PRIVATE src/cuda/no_cuda.cpp)
