# Exports MiniLM once for every length, and links it into a C program.
#
#   python examples/fetch_models.py --only minilm
#   cmake -S examples/minilm_c -B build -DMODEL=$PWD/models/minilm.onnx && cmake --build build
#   echo 101 7592 2088 102 | build/embed
cmake_minimum_required(VERSION 3.16)
project(embed C)

set(MODEL "" CACHE FILEPATH "minilm.onnx")
set(TVMOPS tvmops CACHE STRING "The tvmops command, as a list")
if(NOT EXISTS "${MODEL}")
  message(FATAL_ERROR "Give the model's path with -DMODEL=")
endif()
find_package(Threads REQUIRED)

add_custom_command(
  OUTPUT libminilm.a minilm.h
  COMMAND ${TVMOPS} export "${MODEL}" --dim batch_size=1,sequence_length=1..512 -o libminilm.a
  DEPENDS "${MODEL}"
  VERBATIM)

add_executable(embed embed.c minilm.h)
target_include_directories(embed PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
target_link_libraries(embed "${CMAKE_CURRENT_BINARY_DIR}/libminilm.a" Threads::Threads m)
