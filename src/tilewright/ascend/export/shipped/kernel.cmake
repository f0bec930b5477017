# The kernel has every barrier that it needs.
npu_op_kernel_options(kernels ${op_type} OPTIONS --cce-auto-sync=off)
npu_op_kernel_sources(kernels OP_TYPE ${op_type} KERNEL_FILE ${name}.cpp)
npu_op_kernel_library(kernels SRC_BASE ${CMAKE_CURRENT_SOURCE_DIR} TILING_LIBRARY cust_optiling)
npu_op_package_add(${name} LIBRARY kernels)
