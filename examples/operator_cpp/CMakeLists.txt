# Exports an operator written in TE with its derived gradient, and links both into a C++ program.
#
#   cmake -S examples/operator_cpp -B build && cmake --build build && build/fit
cmake_minimum_required(VERSION 3.16)
project(fit CXX)

set(TVMOPS tvmops CACHE STRING "The tvmops command, as a list")
set(OPERATORS "${CMAKE_CURRENT_SOURCE_DIR}/../custom_operators.py")

add_custom_command(
  OUTPUT libdense.so dense.h
  COMMAND ${TVMOPS} export "${OPERATORS}:dense_swish" --shape 32x8 --shape 8x4 --shape 4
          --with-backward -o libdense.so
  DEPENDS "${OPERATORS}"
  VERBATIM)

add_executable(fit fit.cc dense.h)
target_compile_features(fit PRIVATE cxx_std_17)
target_include_directories(fit PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
target_link_libraries(fit "${CMAKE_CURRENT_BINARY_DIR}/libdense.so")
