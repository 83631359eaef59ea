# Exports a Piper voice, whose data decides how long its output is, and links it into a C program.
#
#   python examples/fetch_models.py --only piper
#   cmake -S examples/piper_c -B build -DMODEL=$PWD/models/piper.onnx && cmake --build build
#   build/speak 1 0 20 0 59 0 24 0 120 0 27 0 100 0 2 | aplay -f FLOAT_LE -r 22050
cmake_minimum_required(VERSION 3.16)
project(speak C)

set(MODEL "" CACHE FILEPATH "piper.onnx")
set(SCALES "0.667,1,0.8" CACHE STRING "The noise, the length of a phoneme, and the noise of that")
set(TVMOPS tvmops CACHE STRING "The tvmops command, as a list")
if(NOT EXISTS "${MODEL}")
  message(FATAL_ERROR "Give the model's path with -DMODEL=")
endif()
find_package(Threads REQUIRED)

add_custom_command(
  OUTPUT libpiper.a piper.h
  COMMAND ${TVMOPS} export "${MODEL}" --dim batch_size=1 --constant scales=${SCALES} -o libpiper.a
  DEPENDS "${MODEL}"
  VERBATIM)

add_executable(speak speak.c piper.h)
target_include_directories(speak PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
target_link_libraries(speak "${CMAKE_CURRENT_BINARY_DIR}/libpiper.a" Threads::Threads m)
