#include "framework.h"

#include "../internal.h"

namespace model {

uint64_t tiling_key;
bool key_was_found;

constexpr aclnnStatus PARAM_INVALID = 161002, TILING_ERROR = 561002;
constexpr uint64_t RESERVED_WORKSPACE = 16 << 20;

static bool HasColumn(const std::deque<ops::OpParamDef>& defined, const std::vector<gert::Tensor>& given, size_t column)
{
    REQUIRE(defined.size() == given.size());
    for (size_t i = 0; i < defined.size(); ++i) {
        REQUIRE(defined[i].types.size() == defined[i].formats.size());
        if (defined[i].types.at(column) != given[i].type) {
            return false;
        }
    }
    return true;
}

aclnnStatus Prepare(gert::Node node, uint64_t* workspace_bytes, aclOpExecutor** executor)
{
    const ops::OpDef& op = ops::Registered();
    bool is_defined = false;
    for (size_t column = 0; column < op.inputs[0].types.size(); ++column) {
        is_defined |= HasColumn(op.inputs, node.inputs, column) && HasColumn(op.outputs, node.outputs, column);
    }
    node.type = op.type;
    aclOpExecutor prepared{{node}};
    if (!is_defined || op.tile(&prepared) != ge::GRAPH_SUCCESS) {
        return is_defined ? TILING_ERROR : PARAM_INVALID;
    }
    *workspace_bytes = prepared.workspace_bytes;
    *executor = new aclOpExecutor(prepared);
    return ACL_SUCCESS;
}

aclnnStatus Execute(void* workspace, uint64_t workspace_bytes, aclOpExecutor* executor, aclrtStream stream)
{
    const ops::OpDef& op = ops::Registered();
    REQUIRE(workspace_bytes >= executor->workspace_bytes && executor->workspace_bytes >= RESERVED_WORKSPACE);
    std::vector<uint8_t*> arguments;
    for (const auto* tensors : {&executor->inputs, &executor->outputs}) {
        for (const gert::Tensor& tensor : *tensors) {
            arguments.push_back(static_cast<uint8_t*>(tensor.address));
        }
    }
    for (size_t i = 0; i < op.outputs.size(); ++i) {
        if (op.outputs[i].is_cleared) {
            REQUIRE(executor->outputs[i].type == ge::DT_INT32);
            *static_cast<int32_t*>(executor->outputs[i].address) = 0;
        }
    }
    arguments.insert(arguments.end(), {static_cast<uint8_t*>(workspace) + RESERVED_WORKSPACE, executor->data.data()});
    model_last_stream = stream;
    tiling_key = executor->key;
    key_was_found = false;
    const auto qualifiers = std::string(executor->schedule_mode ? "__schedmode__(1) " : "") + QualifiersOf(tiling_key);
    RunBlocks(op.architecture, qualifiers.c_str(), executor->blocks, WorkOf([&] { CallKernel(arguments.data()); }));
    REQUIRE(key_was_found);
    delete executor;
    return ACL_SUCCESS;
}

}  // namespace model

aclTensor* aclCreateTensor(const int64_t* shape, uint64_t rank, aclDataType type, const int64_t* strides,
                           int64_t offset, aclFormat format, const int64_t*, uint64_t, void* address)
{
    REQUIRE(offset == 0 && format == ACL_FORMAT_ND);
    for (uint64_t axis = 0; axis < rank; ++axis) {
        REQUIRE(strides[axis] == (axis + 1 < rank ? strides[axis + 1] * shape[axis + 1] : 1));
    }
    return new aclTensor{{ge::DataType(type), {{{shape, shape + rank}}}, address}};
}

aclIntArray* aclCreateIntArray(const int64_t* values, uint64_t count)
{
    return new aclIntArray{{'l', {values, values + count}}};
}

aclnnStatus aclDestroyTensor(const aclTensor* tensor) { return delete tensor, ACL_SUCCESS; }
aclnnStatus aclDestroyIntArray(const aclIntArray* array) { return delete array, ACL_SUCCESS; }
