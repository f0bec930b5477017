// The part of CANN's operator framework that a package's host code uses. operators/framework.cpp drives it.
#pragma once
#include <stddef.h>
#include <stdint.h>

#include <deque>
#include <string>
#include <vector>

namespace ge {

using graphStatus = uint32_t;
constexpr graphStatus GRAPH_SUCCESS = 0, GRAPH_FAILED = 0xFFFFFFFF;
enum DataType {
    DT_FLOAT, DT_FLOAT16, DT_INT8, DT_INT32, DT_UINT8, DT_INT16 = 6, DT_UINT16, DT_UINT32, DT_INT64, DT_UINT64,
    DT_DOUBLE, DT_BOOL, DT_COMPLEX64 = 16, DT_COMPLEX128, DT_BF16 = 27,
};
enum Format { FORMAT_ND = 2 };

}  // namespace ge

namespace gert {

struct Shape {
    size_t GetDimNum() const { return extents.size(); }
    int64_t GetDim(size_t axis) const { return extents.at(axis); }
    void SetDimNum(size_t rank) { extents.resize(rank); }
    void AppendDim(int64_t extent) { extents.push_back(extent); }
    std::vector<int64_t> extents;
};

struct StorageShape {
    const Shape& GetOriginShape() const { return origin; }
    Shape origin;
};

struct Tensor {
    ge::DataType GetDataType() const { return type; }
    ge::DataType type;
    StorageShape shape;
    void* address;
};

struct Attribute {
    const int64_t* GetData() const { return integers.data(); }
    size_t GetSize() const { return integers.size(); }
    char kind;  // 'l'ist, 'f'loat or 'i'nteger
    std::vector<int64_t> integers;
    float number;
};

struct RuntimeAttrs {
    const Attribute* GetListInt(size_t i) const { return all.at(i).kind == 'l' ? &all[i] : nullptr; }
    const float* GetFloat(size_t i) const { return all.at(i).kind == 'f' ? &all[i].number : nullptr; }
    const int64_t* GetInt(size_t i) const { return all.at(i).kind == 'i' ? all[i].GetData() : nullptr; }
    std::vector<Attribute> all;
};

struct Node {
    const char* GetNodeType() const { return type; }
    const Tensor* GetInputDesc(size_t i) const { return &inputs.at(i); }
    const Tensor* GetOutputDesc(size_t i) const { return &outputs.at(i); }
    const RuntimeAttrs* GetAttrs() const { return &attributes; }
    const char* type;
    std::vector<Tensor> inputs, outputs;
    RuntimeAttrs attributes;
};

struct InferDataTypeContext : Node {
    ge::DataType GetInputDataType(size_t i) const { return inputs.at(i).type; }
    void SetOutputDataType(size_t i, ge::DataType type) { outputs.at(i).type = type; }
};

struct InferShapeContext : Node {
    const Shape* GetInputShape(size_t i) const { return &inputs.at(i).shape.origin; }
    Shape* GetOutputShape(size_t i) { return &outputs.at(i).shape.origin; }
};

struct TilingContext : Node {
    const StorageShape* GetInputShape(size_t i) const { return &inputs.at(i).shape; }
    const StorageShape* GetOutputShape(size_t i) const { return &outputs.at(i).shape; }
    size_t* GetWorkspaceSizes(size_t) { return &workspace_bytes; }
    ge::graphStatus SetBlockDim(uint32_t count) { return blocks = count, ge::GRAPH_SUCCESS; }
    ge::graphStatus SetScheduleMode(uint32_t mode) { return schedule_mode = mode, ge::GRAPH_SUCCESS; }
    ge::graphStatus SetTilingKey(uint64_t value) { return key = value, ge::GRAPH_SUCCESS; }
    template <typename T>
    T* GetTilingData()
    {
        data.assign(sizeof(T), 0xFF);
        return reinterpret_cast<T*>(data.data());
    }
    std::vector<uint8_t> data;
    size_t workspace_bytes = SIZE_MAX;
    uint64_t key = UINT64_MAX;
    uint32_t blocks = 0, schedule_mode = 0;
};

}  // namespace gert

namespace ops {

enum Option { OPTIONAL = 1, REQUIRED };

struct OpParamDef {
    OpParamDef& ParamType(Option) { return *this; }
    OpParamDef& AutoContiguous() { return *this; }
    OpParamDef& DataType(std::vector<ge::DataType> all) { return types = all, *this; }
    OpParamDef& Format(std::vector<ge::Format> all) { return formats = all, *this; }
    OpParamDef& InitValue(uint64_t value) { return is_cleared = value == 0, *this; }
    std::string name;
    std::vector<ge::DataType> types;
    std::vector<ge::Format> formats;
    bool is_cleared = false;
};

struct OpAttrDef {
    OpAttrDef& AttrType(Option) { return *this; }
    void ListInt() {}
    void Float(float) {}
    void Int(int64_t) {}
};

struct OpDef {
    explicit OpDef(const char* type) : type(type) {}
    OpParamDef& Input(const char* name) { return inputs.emplace_back(OpParamDef{name}); }
    OpParamDef& Output(const char* name) { return outputs.emplace_back(OpParamDef{name}); }
    OpAttrDef Attr(const char*) { return {}; }
    OpDef& SetInferShape(ge::graphStatus (*f)(gert::InferShapeContext*)) { return infer_shape = f, *this; }
    OpDef& SetInferDataType(ge::graphStatus (*f)(gert::InferDataTypeContext*)) { return infer_type = f, *this; }
    OpDef& AICore() { return *this; }
    OpDef& SetTiling(ge::graphStatus (*f)(gert::TilingContext*)) { return tile = f, *this; }
    void AddConfig(const char* soc) { architecture = std::string(soc) == "ascend950" ? 3510 : 2201; }
    const char* type;
    int architecture;
    std::deque<OpParamDef> inputs, outputs;
    ge::graphStatus (*infer_shape)(gert::InferShapeContext*);
    ge::graphStatus (*infer_type)(gert::InferDataTypeContext*);
    ge::graphStatus (*tile)(gert::TilingContext*);
};

const OpDef& Registered();

}  // namespace ops

#define OP_ADD(Type) const OpDef& Registered() { static const Type op(#Type); return op; }
