# With CANN's set_env.sh sourced:
#   cmake -B build && cmake --build build --target all binary package && build/custom_opp_*.run
cmake_minimum_required(VERSION 3.16)
project(${name})
find_package(ASC REQUIRED)

set(ASCEND_COMPUTE_UNIT ${unit})
npu_op_package(${name} TYPE RUN CONFIG INSTALL_PATH ${CMAKE_BINARY_DIR})
add_subdirectory(op_host)
add_subdirectory(op_kernel)

# The PyTorch binding asks this for the shapes of its results.
add_library(${name}_shapes SHARED op_host/${name}_tiling.cpp)
target_compile_features(${name}_shapes PRIVATE cxx_std_11)
