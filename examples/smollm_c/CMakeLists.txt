# Exports SmolLM2 once for prompts and for single tokens, and links it into a C program.
#
#   python examples/generate_text.py Hello    # writes the model
#   cmake -S examples/smollm_c -B build -DMODEL=$PWD/models/smol-int4/model.onnx && cmake --build build
#   python examples/generate_text.py --program build/generate "Why is the sky blue?"
cmake_minimum_required(VERSION 3.16)
project(generate C)

set(MODEL "" CACHE FILEPATH "SmolLM2's model.onnx")
set(TVMOPS tvmops CACHE STRING "The tvmops command, as a list")
if(NOT EXISTS "${MODEL}")
  message(FATAL_ERROR "Give the model's path with -DMODEL=")
endif()
find_package(Threads REQUIRED)

add_custom_command(
  OUTPUT libsmol.a smol.h
  COMMAND ${TVMOPS} export "${MODEL}" --dim batch_size=1 --state auto -o libsmol.a
  DEPENDS "${MODEL}"
  VERBATIM)

add_executable(generate generate.c smol.h)
target_include_directories(generate PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
target_link_libraries(generate "${CMAKE_CURRENT_BINARY_DIR}/libsmol.a" Threads::Threads m)
