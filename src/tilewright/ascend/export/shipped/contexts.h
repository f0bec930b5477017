// From CANN's contexts to a tilewright::Call, and back. It is the same in every package.
#ifndef TILEWRIGHT_CONTEXTS_H
#define TILEWRIGHT_CONTEXTS_H

#include <stdio.h>

#include <type_traits>

#include "call.h"
#include "register/op_def_registry.h"

namespace tilewright {

inline Shape Read(const gert::Shape& shape)
{
    Shape extents;
    for (size_t axis = 0; axis < shape.GetDimNum(); ++axis) {
        extents.push_back(shape.GetDim(axis));
    }
    return extents;
}

inline Shape Read(const gert::StorageShape& shape) { return Read(shape.GetOriginShape()); }

// The attributes are in the order of the definition: shape, the floats, cube_math_type.
template <typename Tiling, typename Context>
Call ReadCall(const Operator<Tiling>& op, Context* context)
{
    Call call;
    for (size_t i = 0; i < op.InputCount(); ++i) {
        call.types.push_back(static_cast<Type>(context->GetInputDesc(i)->GetDataType()));
        call.shapes.push_back(Read(*context->GetInputShape(i)));
    }
    size_t next = 0;
    if (op.takes_shape) {
        const auto* shape = context->GetAttrs()->GetListInt(next++);
        call.shapes.emplace_back(shape->GetData(), shape->GetData() + shape->GetSize());
    }
    while (call.attributes.size() < op.attribute_count) {
        call.attributes.push_back(*context->GetAttrs()->GetFloat(next++));
    }
    if (op.takes_math_type) {
        call.cube_math_type = *context->GetAttrs()->GetInt(next);
    }
    return call;
}

template <typename Context>
ge::graphStatus Refuse(Context* context, Refusal refusal)
{
    fprintf(stderr, "%s: %s\n", context->GetNodeType(), refusal);
    return ge::GRAPH_FAILED;
}

template <typename Tiling>
ge::graphStatus Tile(const Operator<Tiling>& op, gert::TilingContext* context)
{
    Outputs outputs;
    Tiling tiling;
    if (const Refusal refusal = op.Resolve(ReadCall(op, context), outputs, tiling)) {
        return Refuse(context, refusal);
    }
    for (size_t i = 0; i < op.OutputCount(); ++i) {
        const auto type = static_cast<Type>(context->GetOutputDesc(i)->GetDataType());
        if (type != outputs.types[i] || Count(Read(*context->GetOutputShape(i))) != Count(outputs.shapes[i])) {
            return Refuse(context, "an output has the wrong dtype, or the wrong number of elements");
        }
    }
    auto* launch = context->GetTilingData<typename std::remove_extent<decltype(tiling.launches)>::type>();
    size_t* workspace_bytes = context->GetWorkspaceSizes(1);
    if (launch == nullptr || workspace_bytes == nullptr) {
        return Refuse(context, "there is no room for the tiling");
    }
    *launch = tiling.launches[0];
    *workspace_bytes = tiling.workspace_bytes;
    if (std::count(op.joining.begin(), op.joining.end(), launch->kernel) != 0) {
        context->SetScheduleMode(1);  // all blocks start together
    }
    context->SetBlockDim(static_cast<uint32_t>(launch->block_num));
    return context->SetTilingKey(static_cast<uint64_t>(launch->tiling_key));
}

template <typename Tiling>
ge::graphStatus InferShape(const Operator<Tiling>& op, gert::InferShapeContext* context)
{
    const Call call = ReadCall(op, context);
    const auto is_known = [](const Shape& shape) { return Count(shape) >= 0; };
    Outputs outputs;
    Tiling tiling;
    if (!std::all_of(call.shapes.begin(), call.shapes.begin() + op.InputCount(), is_known)) {
        outputs.shapes.resize(op.OutputCount(), Shape{-2});  // a graph asks again when it has the sizes
    } else if (const Refusal refusal = op.Resolve(call, outputs, tiling)) {
        return Refuse(context, refusal);
    }
    for (size_t i = 0; i < op.OutputCount(); ++i) {
        gert::Shape* shape = context->GetOutputShape(i);
        shape->SetDimNum(0);
        for (const int64_t extent : outputs.shapes[i]) {
            shape->AppendDim(extent);
        }
    }
    return ge::GRAPH_SUCCESS;
}

template <typename Tiling>
ge::graphStatus InferDataType(const Operator<Tiling>& op, gert::InferDataTypeContext* context)
{
    std::vector<Type> inputs;
    for (size_t i = 0; i < op.InputCount(); ++i) {
        inputs.push_back(static_cast<Type>(context->GetInputDataType(i)));
    }
    const auto* signature = op.Find(inputs);
    for (size_t i = 0; signature != nullptr && i < op.OutputCount(); ++i) {
        context->SetOutputDataType(i, static_cast<ge::DataType>(signature->outputs[i]));
    }
    return signature != nullptr ? ge::GRAPH_SUCCESS : Refuse(context, "no plan takes these dtypes");
}

}  // namespace tilewright

#endif  // TILEWRIGHT_CONTEXTS_H
