// From a call of an operator to one of its plans. It is the same in every package, and needs nothing of CANN's.
#ifndef TILEWRIGHT_CALL_H
#define TILEWRIGHT_CALL_H

#include <stddef.h>
#include <stdint.h>

#include <algorithm>
#include <vector>

namespace tilewright {

// The values are those of ge::DataType and of aclDataType.
enum class Type : int32_t {
    float32 = 0, float16 = 1, int8 = 2, int32 = 3, uint8 = 4, int16 = 6, uint16 = 7, uint32 = 8, int64 = 9,
    uint64 = 10, float64 = 11, bool8 = 12, complex64 = 16, complex128 = 17, bfloat16 = 27,
};

using Shape = std::vector<int64_t>;
using Refusal = const char*;  // why a call is not served, or null if it is

// A product of extents, or -1 if one is negative or the product is past 2^62.
inline int64_t Times(int64_t a, int64_t b)
{
    return a < 0 || b < 0 || (b > 0 && a > (int64_t(1) << 62) / b) ? -1 : a * b;
}

inline int64_t Count(const Shape& shape)
{
    int64_t count = 1;
    for (const int64_t extent : shape) {
        count = Times(count, extent);
    }
    return count;
}

// As in broadcasting, axes count from the last, and one that is missing has an extent of 1.
inline int64_t Extent(const Shape& shape, size_t back)
{
    return back < shape.size() ? shape[shape.size() - 1 - back] : 1;
}

struct Call {
    std::vector<Type> types;    // of the inputs
    std::vector<Shape> shapes;  // of the inputs, and then the attribute `shape` if the operator has it
    std::vector<float> attributes;
    int64_t cube_math_type = 0;
    bool is_merged = false;
    Shape batch;  // if it is merged, what the batch axes broadcast to

    bool AllowsHf32() const { return cube_math_type == 1 || cube_math_type == 3; }

    bool Has(const std::vector<Shape>& planned) const
    {
        for (size_t i = 0; is_merged && i < shapes.size(); ++i) {
            for (size_t back = 0; back < std::max(shapes[i].size(), planned[i].size()); ++back) {
                if (Extent(shapes[i], back) != Extent(planned[i], back)) {
                    return false;
                }
            }
        }
        return is_merged || shapes == planned;
    }

    // The caller's shape for a plan's result, which starts with so many batch axes.
    Shape Result(Shape planned, size_t batch_axes) const
    {
        if (is_merged) {
            planned.erase(planned.begin(), planned.begin() + batch_axes);
            planned.insert(planned.begin(), batch.begin(), batch.end());
        }
        return planned;
    }

    // Drops the batch axes of extent 1, and joins neighbours that the same inputs span, so that few plans serve
    // many shapes. An empty batch loses all its axes. False if the batches do not broadcast.
    bool Merge(const std::vector<size_t>& inner_axes)
    {
        size_t rank = 0;
        for (size_t i = 0; i < shapes.size(); ++i) {
            if (shapes[i].size() < inner_axes[i]) {
                return false;
            }
            rank = std::max(rank, shapes[i].size() - inner_axes[i]);
        }
        std::vector<Shape> merged(shapes.size());
        std::vector<bool> spans(shapes.size()), spanned;
        for (size_t back = rank; back-- > 0;) {
            int64_t whole = 1;
            for (size_t i = 0; i < shapes.size(); ++i) {
                const int64_t extent = Extent(shapes[i], back + inner_axes[i]);
                spans[i] = extent != 1;
                if (extent < 0 || (spans[i] && whole != 1 && whole != extent)) {
                    return false;
                }
                whole = spans[i] ? extent : whole;
            }
            batch.push_back(whole);
            for (size_t i = 0; whole != 1 && i < shapes.size(); ++i) {
                if (spans != spanned) {
                    merged[i].push_back(1);
                }
                merged[i].back() = Times(merged[i].back(), spans[i] ? whole : 1);
            }
            spanned = whole == 1 ? spanned : spans;
        }
        for (size_t i = 0; i < shapes.size(); ++i) {
            merged[i].resize(Count(batch) == 0 ? 0 : merged[i].size());
            merged[i].insert(merged[i].end(), shapes[i].end() - inner_axes[i], shapes[i].end());
        }
        shapes = merged;
        return is_merged = true;
    }
};

struct Outputs {
    std::vector<Type> types;
    std::vector<Shape> shapes;
};

// The outputs are the inputs that are written, then the new results, and then any statuses.
template <typename Tiling>
struct Operator {
    // If its plan serves the call, it gives the tiling and the shapes of the new results.
    using Match = bool (*)(const Call& call, std::vector<Shape>& results, Tiling* tiling);

    struct Signature {
        std::vector<Type> inputs, outputs;
        std::vector<Match> plans;
    };

    std::vector<Signature> signatures;
    std::vector<size_t> written;     // positions among the inputs
    std::vector<size_t> inner_axes;  // for each of a call's shapes; or none, if there are no batch axes
    std::vector<int64_t> joining;    // the kernels whose blocks wait for each other
    size_t attribute_count;
    bool takes_shape, takes_math_type;
    bool is_flat;  // only the number of an input's elements matters

    size_t InputCount() const { return signatures[0].inputs.size(); }
    size_t OutputCount() const { return signatures[0].outputs.size(); }

    const Signature* Find(const std::vector<Type>& inputs) const
    {
        for (const Signature& signature : signatures) {
            if (signature.inputs == inputs) {
                return &signature;
            }
        }
        return nullptr;
    }

    Refusal Resolve(Call call, Outputs& outputs, Tiling& tiling) const
    {
        const Signature* signature = Find(call.types);
        if (signature == nullptr) {
            return "no plan takes these dtypes";
        }
        if (call.cube_math_type < 0 || call.cube_math_type > 3) {
            return "cube_math_type must be 0, 1, 2 or 3";
        }
        outputs = {signature->outputs, {}};
        for (const size_t input : written) {
            outputs.shapes.push_back(call.shapes[input]);
        }
        Normalise(call);
        std::vector<Shape> results;
        const auto is_served = [&] {
            const auto serves = [&](Match match) { return match(call, results, &tiling); };
            return std::any_of(signature->plans.begin(), signature->plans.end(), serves);
        };
        if (!is_served()) {
            const Shape asked = call.shapes.back();
            if (!inner_axes.empty() && (!call.Merge(inner_axes) || (takes_shape && call.batch != asked))) {
                return "the shapes do not broadcast";
            }
            if (!call.is_merged || !is_served()) {
                return "no plan serves these shapes; the package's op_host/*_tiling.h lists those that are served";
            }
        }
        if (tiling.launch_count == 0 || Count(call.batch) == 0) {
            tiling.launch_count = 0;
            tiling.launches[0] = {/*tiling_key=*/0, /*kernel=*/-1, /*block_num=*/1};
        }
        outputs.shapes.insert(outputs.shapes.end(), results.begin(), results.end());
        outputs.shapes.resize(OutputCount(), Shape{1});
        return nullptr;
    }

    // For a binding. `words` has each input's type, rank and extents, the rank and extents of `shape`, and
    // cube_math_type. `answer` receives each output's type, rank and extents.
    Refusal Infer(const int64_t* words, int64_t* answer) const
    {
        Call call;
        for (size_t i = 0; i <= InputCount(); ++i) {
            if (i < InputCount()) {
                call.types.push_back(static_cast<Type>(*words++));
            }
            if (i < InputCount() || takes_shape) {
                call.shapes.emplace_back(words + 1, words + 1 + *words);
            }
            words += 1 + *words;
        }
        call.attributes.resize(attribute_count);
        call.cube_math_type = *words;
        Outputs outputs;
        Tiling tiling;
        const Refusal refusal = Resolve(call, outputs, tiling);
        for (size_t i = 0; refusal == nullptr && i < OutputCount(); ++i) {
            *answer++ = static_cast<int64_t>(outputs.types[i]);
            *answer++ = outputs.shapes[i].size();
            answer = std::copy(outputs.shapes[i].begin(), outputs.shapes[i].end(), answer);
        }
        return refusal;
    }

    void Normalise(Call& call) const
    {
        for (size_t i = 0; is_flat && i < InputCount(); ++i) {
            call.shapes[i] = {Count(call.shapes[i])};
        }
        Shape& shape = call.shapes.back();
        for (size_t back = 0; takes_shape && back < std::min(shape.size(), call.shapes[0].size()); ++back) {
            int64_t& extent = shape[shape.size() - 1 - back];
            extent = extent == -1 ? Extent(call.shapes[0], back) : extent;  // -1 keeps the input's
        }
    }
};

}  // namespace tilewright

#endif  // TILEWRIGHT_CALL_H
