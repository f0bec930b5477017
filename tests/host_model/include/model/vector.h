// A vector core: copies between GM and UB, and calls on UB tensors.
#pragma once
#include "model/tensors.h"

namespace AscendC {

using model::Global;
using model::Local;

enum class PaddingMode { Normal, Compact };
enum class RoundMode { CAST_NONE, CAST_RINT, CAST_FLOOR, UNKNOWN };
enum class CMPMODE { LT, GT, EQ, LE, GE, NE };
enum class SELMODE { VSEL_TENSOR_TENSOR_MODE };
enum class ReduceType { SUM, MAX, MIN };
enum class ReduceOrder { ORDER_ONLY_VALUE };
enum class DivAlgo { PRECISION_0ULP_FTZ_TRUE };

struct DivConfig {
    DivAlgo algo;
};

struct UnaryRepeatParams {
    uint16_t dstBlkStride, srcBlkStride;
    uint8_t dstRepStride, srcRepStride;
};

struct BinaryRepeatParams {
    uint8_t dstBlkStride, src0BlkStride, src1BlkStride, dstRepStride, src0RepStride, src1RepStride;
};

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
    explicit Value(T value)
    {
        __builtin_memcpy(bytes, &value, sizeof value);
    }
    uint8_t bytes[8] = {};
};

void Load(const Local& dst, const Global& src, AscendC::DataCopyExtParams,
          AscendC::DataCopyPadExtParams<Value>, AscendC::PaddingMode);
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
    model::Load(dst, src, rows,
                {pad.isPad, pad.leftPadding, pad.rightPadding, model::Value(pad.paddingValue)}, mode);
}

template <typename T, PaddingMode mode = PaddingMode::Normal>
void DataCopyPad(const GlobalTensor<T>& dst, const LocalTensor<T>& src, const DataCopyExtParams& rows)
{
    model::Store(dst, src, rows, mode);
}

template <typename T>
void Duplicate(const LocalTensor<T>& dst, const T& value, int32_t count)
{
    model::Fill(dst, model::Value(value), count);
}
void Duplicate(const Local& dst, const Local& src, int32_t count);
void Brcb(const Local& dst, const Local& src, uint8_t repeats, const BrcbRepeatParams& strides);
void Gather(const Local& dst, const Local& src, const LocalTensor<uint32_t>& offsets, uint32_t base,
            uint32_t count);
void Transpose(const Local& dst, const Local& src);
void Compare(const LocalTensor<uint8_t>& dst, const Local& a, const Local& b, CMPMODE mode, uint32_t count);
void CompareScalar(const LocalTensor<uint8_t>& dst, const Local& a, double b, CMPMODE mode, uint32_t count);
void Select(const Local& dst, const LocalTensor<uint8_t>& mask, const Local& if_set, const Local& if_clear,
            SELMODE mode, uint32_t count);
void Cast(const Local& dst, const Local& src, RoundMode mode, uint32_t count);

// Each operation, as its name and its meaning for doubles a and b. `f` flushes subnormals, if the chip does.
#define MODEL_UNARY(X) \
    X(Abs, std::fabs(a)) X(Exp, f(std::exp(a))) X(Ln, std::log(f(a))) X(Sqrt, std::sqrt(f(a)))
#define MODEL_BINARY(X) \
    X(Add, a + b) \
    X(Sub, a - b) \
    X(Mul, a * b) \
    X(Div, f(f(a) / f(b))) \
    X(Max, model::Max(a, b)) \
    X(Min, model::Min(a, b)) \
    X(And, int64_t(a) & int64_t(b)) \
    X(Or, int64_t(a) | int64_t(b))
#define MODEL_WITH_SCALAR(X) \
    X(Adds, a + b) \
    X(Muls, a * b) \
    X(Maxs, model::Max(a, b)) \
    X(Mins, model::Min(a, b))

// Each takes either a count, or a mask of so many elements, a number of repeats and their strides.
#define DECLARE(name, Strides, ...) \
    void name(const Local& dst, __VA_ARGS__, int32_t count); \
    void name(const Local& dst, __VA_ARGS__, uint64_t mask, uint8_t repeats, const Strides& strides);
#define UNARY(name, meaning) DECLARE(name, UnaryRepeatParams, const Local& src)
#define BINARY(name, meaning) DECLARE(name, BinaryRepeatParams, const Local& src0, const Local& src1)
#define WITH_SCALAR(name, meaning) DECLARE(name, UnaryRepeatParams, const Local& src, double scalar)
MODEL_UNARY(UNARY)
MODEL_BINARY(BINARY)
MODEL_WITH_SCALAR(WITH_SCALAR)
#undef UNARY
#undef BINARY
#undef WITH_SCALAR
#undef DECLARE

// Every division here is correctly rounded, so the high-precision mode is the plain one.
template <typename T, const DivConfig&>
void Div(const Local& dst, const Local& src0, const Local& src1, int32_t count)
{
    Div(dst, src0, src1, count);
}
template <typename T, bool, const DivConfig&>
void Div(const Local& dst, const Local& src0, const Local& src1, uint64_t mask, uint8_t repeats,
         const BinaryRepeatParams& strides)
{
    Div(dst, src0, src1, mask, repeats, strides);
}

#define DECLARE(name, ...) \
    void name(const Local& dst, const Local& src, int32_t mask, int32_t repeats, int32_t dstRepStride, \
              int32_t srcBlkStride, int32_t srcRepStride, ##__VA_ARGS__);
DECLARE(WholeReduceSum)
DECLARE(WholeReduceMax, ReduceOrder)
DECLARE(WholeReduceMin, ReduceOrder)
#undef DECLARE

}  // namespace AscendC
