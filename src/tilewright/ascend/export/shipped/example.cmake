# Once the package is installed:  cmake -B build && cmake --build build && build/check data
cmake_minimum_required(VERSION 3.16)
project(${name}_example CXX)

set(OP_API $ENV{ASCEND_OPP_PATH}/vendors/${name}/op_api CACHE PATH "Where the package put its aclnn functions")

add_executable(check main.cpp harness.cpp)
target_compile_features(check PRIVATE cxx_std_17)
target_include_directories(check PRIVATE $ENV{ASCEND_HOME_PATH}/include ${OP_API}/include)
target_link_directories(check PRIVATE $ENV{ASCEND_HOME_PATH}/lib64 ${OP_API}/lib)
target_link_libraries(check PRIVATE cust_opapi nnopbase ascendcl)
