cmake_minimum_required(VERSION 3.16)
project(example C CXX)
enable_testing()

# The command uses the shell's own syntax, which a launcher must leave to the shell.
add_custom_command(OUTPUT answer.h COMMAND ANSWER=42 sh "${CMAKE_SOURCE_DIR}/src/answer.sh" > answer.h VERBATIM)
add_library(parts src/plain.c src/warns.cc answer.h)
target_include_directories(parts PRIVATE "${CMAKE_BINARY_DIR}")
target_compile_options(parts PRIVATE -Wall)

# This file has its own path in its object.
add_executable(example src/main.cc)
target_link_libraries(example parts)
add_test(NAME example COMMAND example)
