// A vector core: copies between GM and UB, and calls on UB tensors.
#pragma once
#include "model/tensors.h"

namespace AscendC {

using model::Global;
using model::Local;

enum class PaddingMode { Normal, Compact };
enum class RoundMode { CAST_NONE, CAST_RINT, CAST_FLOOR, CAST_CEIL, CAST_ROUND, CAST_TRUNC, UNKNOWN };

struct DataCopyExtParams {
    uint16_t blockCount;
    uint32_t blockLen;
    int64_t srcStride, dstStride;  // uint32_t on A2, which the calls check
    uint32_t rsv;
};

template <typename T>
struct DataCopyPadExtParams {
    bool isPad;
    uint8_t leftPadding, rightPadding;
    T paddingValue;
};

struct BrcbRepeatParams {
    uint16_t dstBlkStride, dstRepStride;
};

}  // namespace AscendC

namespace model {

// An element of any type.
struct Value {
    template <typename T>
    explicit Value(T value) { __builtin_memcpy(bytes, &value, sizeof value); }
    uint8_t bytes[8] = {};
};

void Load(const Local& dst, const Global& src, AscendC::DataCopyExtParams, AscendC::DataCopyPadExtParams<Value>,
          AscendC::PaddingMode);
void Store(const Global& dst, const Local& src, AscendC::DataCopyExtParams, AscendC::PaddingMode);
void Fill(const Local& dst, Value value, int32_t count);

}  // namespace model

namespace AscendC {

void DataCopy(const Local& dst, const Global& src, uint32_t count);
void DataCopy(const Global& dst, const Local& src, uint32_t count);

template <typename T, PaddingMode mode = PaddingMode::Normal>
void DataCopyPad(const LocalTensor<T>& dst, const GlobalTensor<T>& src, const DataCopyExtParams& rows,
                 const DataCopyPadExtParams<T>& pad)
{
    model::Load(dst, src, rows, {pad.isPad, pad.leftPadding, pad.rightPadding, model::Value(pad.paddingValue)}, mode);
}

template <typename T, PaddingMode mode = PaddingMode::Normal>
void DataCopyPad(const GlobalTensor<T>& dst, const LocalTensor<T>& src, const DataCopyExtParams& rows)
{
    model::Store(dst, src, rows, mode);
}

template <typename T>
void Duplicate(const LocalTensor<T>& dst, const T& value, int32_t count) { model::Fill(dst, model::Value(value), count); }
void Duplicate(const Local& dst, const Local& src, int32_t count);
void Brcb(const Local& dst, const Local& src, uint8_t repeats, const BrcbRepeatParams& strides);
void Gather(const Local& dst, const Local& src, const LocalTensor<uint32_t>& offsets, uint32_t base, uint32_t count);
void Cast(const Local& dst, const Local& src, RoundMode mode, uint32_t count);

// Each operation, as its name and its meaning for doubles a and b.
#define MODEL_UNARY(X) X(Abs, std::fabs(a)) X(Exp, std::exp(a)) X(Ln, std::log(a)) X(Sqrt, std::sqrt(a))
#define MODEL_BINARY(X) \
    X(Add, a + b) X(Sub, a - b) X(Mul, a * b) X(Div, a / b) X(Max, model::Max(a, b)) X(Min, model::Min(a, b))
#define MODEL_WITH_SCALAR(X) X(Adds, a + b) X(Muls, a * b) X(Maxs, model::Max(a, b)) X(Mins, model::Min(a, b))

#define DECLARE(name, meaning) void name(const Local& dst, const Local& src, int32_t count);
MODEL_UNARY(DECLARE)
#undef DECLARE
#define DECLARE(name, meaning) void name(const Local& dst, const Local& src0, const Local& src1, int32_t count);
MODEL_BINARY(DECLARE)
#undef DECLARE
#define DECLARE(name, meaning) void name(const Local& dst, const Local& src, double scalar, int32_t count);
MODEL_WITH_SCALAR(DECLARE)
#undef DECLARE

}  // namespace AscendC
