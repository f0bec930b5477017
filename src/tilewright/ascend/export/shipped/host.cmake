set(sources ${CMAKE_CURRENT_SOURCE_DIR}/${name}.cpp ${CMAKE_CURRENT_SOURCE_DIR}/${name}_tiling.cpp)

# This runs the definition, and writes the aclnn functions and the graph prototype.
npu_op_code_gen(SRC ${sources} PACKAGE ${name} OUT_DIR ${ASCEND_AUTOGEN_PATH})
set(aclnn_source ${ASCEND_AUTOGEN_PATH}/aclnn_${name}.cpp)
set(prototype_source ${ASCEND_AUTOGEN_PATH}/op_proto.cc)
set_source_files_properties(${aclnn_source} ${prototype_source} PROPERTIES GENERATED TRUE)

npu_op_library(cust_optiling TILING ${sources})
npu_op_library(cust_opapi ACLNN ${aclnn_source})
npu_op_library(cust_op_proto GRAPH ${sources} ${prototype_source})
npu_op_package_add(${name} LIBRARY cust_optiling cust_opapi cust_op_proto)
