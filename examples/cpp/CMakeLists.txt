cmake_minimum_required(VERSION 3.25)
project(linear LANGUAGES CXX)

find_package(octad REQUIRED)
add_executable(linear linear.cpp)
target_link_libraries(linear PRIVATE octad::octad)
