# Exports ResNet-18 as a static library, and links it into a C program.
#
#   python examples/fetch_models.py --only resnet18
#   cmake -S examples/resnet18_c -B build -DMODEL=$PWD/models/resnet18.onnx && cmake --build build
#   build/classify
cmake_minimum_required(VERSION 3.16)
project(classify C)

set(MODEL "" CACHE FILEPATH "resnet18.onnx")
set(TVMOPS tvmops CACHE STRING "The tvmops command, as a list")
if(NOT EXISTS "${MODEL}")
  message(FATAL_ERROR "Give the model's path with -DMODEL=")
endif()
find_package(Threads REQUIRED)

add_custom_command(
  OUTPUT libresnet18.a resnet18.h
  COMMAND ${TVMOPS} export "${MODEL}" -o libresnet18.a
  DEPENDS "${MODEL}"
  VERBATIM)

add_executable(classify classify.c resnet18.h)
target_include_directories(classify PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
target_link_libraries(classify "${CMAKE_CURRENT_BINARY_DIR}/libresnet18.a" Threads::Threads m)
