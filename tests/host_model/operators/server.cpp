// Makes the calls that arrive on its standard input, as a graph would: it infers, tiles and launches.
// Every number is an int64, and a sequence starts with its length. packages.py is the other end.
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "framework.h"

namespace {

using Bytes = std::vector<uint8_t>;

int64_t ReadNumber()
{
    int64_t number;
    if (std::fread(&number, sizeof number, 1, stdin) != 1) {
        std::exit(0);
    }
    return number;
}

template <typename T>
std::vector<T> Read()
{
    std::vector<T> items(ReadNumber());
    if (!items.empty() && std::fread(items.data(), sizeof(T), items.size(), stdin) != items.size()) {
        std::exit(2);
    }
    return items;
}

void WriteNumber(int64_t number) { std::fwrite(&number, sizeof number, 1, stdout); }

template <typename T>
void Write(const std::vector<T>& items)
{
    WriteNumber(items.size());
    if (!items.empty()) {
        std::fwrite(items.data(), sizeof(T), items.size(), stdout);
    }
}

size_t SizeBytes(const gert::Tensor& tensor)
{
    static const size_t widths[28] = {4, 2, 1, 4, 1, 0, 2, 2, 4, 8, 8, 8, 1, 0, 0, 0, 8, 16};
    size_t size = tensor.type == ge::DT_BF16 ? 2 : widths[tensor.type];
    for (const int64_t extent : tensor.shape.origin.extents) {
        size *= extent;
    }
    return size;
}

void Serve(const ops::OpDef& op)
{
    gert::InferDataTypeContext types{{op.type}};
    std::deque<Bytes> memory;  // each array has exactly its own bytes, so that the sanitizer guards both ends
    const bool has_data = ReadNumber();
    for (size_t i = 0; i < op.inputs.size(); ++i) {
        types.inputs.push_back({ge::DataType(ReadNumber()), {{Read<int64_t>()}}});
        types.inputs[i].address = memory.emplace_back(Read<uint8_t>()).data();
    }
    for (int64_t count = ReadNumber(); count > 0; --count) {
        types.attributes.all.push_back({char(ReadNumber()), Read<int64_t>(), Read<float>().at(0)});
    }
    types.outputs.resize(op.outputs.size());
    const bool has_types = op.infer_type(&types) == ge::GRAPH_SUCCESS;
    gert::InferShapeContext node{types};
    if (!has_types || op.infer_shape(&node) != ge::GRAPH_SUCCESS) {
        return WriteNumber(0);
    }
    std::vector<Bytes*> results;
    for (size_t i = 0; i < op.outputs.size(); ++i) {
        size_t input = 0;
        while (input < op.inputs.size() && op.inputs[input].name != op.outputs[i].name) {
            ++input;
        }
        const bool is_new = input == op.inputs.size();
        results.push_back(is_new ? &memory.emplace_back(has_data * SizeBytes(node.outputs[i]), 0xFF) : &memory[input]);
        node.outputs[i].address = results[i]->data();
    }
    uint64_t workspace_bytes;
    aclOpExecutor* executor;
    if (model::Prepare(node, &workspace_bytes, &executor) != ACL_SUCCESS) {
        std::exit(3);  // what was inferred must be served
    }
    WriteNumber(1);
    Write<int64_t>({int64_t(executor->key), executor->blocks, int64_t(workspace_bytes)});
    Write(executor->data);
    if (has_data) {
        void* workspace = std::malloc(workspace_bytes);
        model::Execute(workspace, workspace_bytes, executor, nullptr);
        std::free(workspace);
    }
    for (size_t i = 0; i < op.outputs.size(); ++i) {
        WriteNumber(node.outputs[i].type);
        Write(node.outputs[i].shape.origin.extents);
        Write(*results[i]);
    }
}

}  // namespace

int main()
{
    for (;; std::fflush(stdout)) {
        Serve(ops::Registered());
    }
}
