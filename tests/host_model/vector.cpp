#include <algorithm>
#include <optional>

#include "internal.h"

using AscendC::DataCopyExtParams;
using AscendC::PaddingMode;
using AscendC::ReduceType;

namespace model {
namespace {

bool InUb(const Place& place) { return IsAt(place, TPosition::VECCALC, 32); }

void CheckRows(const Place& ub, const DataCopyExtParams& p, int64_t gm_gap, int64_t ub_gap, PaddingMode mode)
{
    REQUIRE(InUb(ub) && p.blockCount <= 4095 && p.blockLen < 1 << 21 && p.blockLen % ub.type.bytes == 0);
    REQUIRE(gm_gap <= (Is950() ? int64_t{1} << 39 : UINT32_MAX));
    REQUIRE(0 <= ub_gap && ub_gap <= (Is950() ? UINT16_MAX : UINT32_MAX));
    REQUIRE(Is950() || mode == PaddingMode::Normal);
}

// `dst[i] = function(i)` on pipe V.
template <typename Function, typename... Sources>
void Map(const Local& dst, int64_t count, Function function, const Sources&... sources)
{
    REQUIRE(InUb(dst) && (InUb(sources) && ...) && count >= (Is950() ? 1 : 0));
    Issue(PIPE_V, [=] {
        for (int64_t i = 0; i < count; ++i) {
            function(i);
        }
    });
}

// A tensor, whose repeats are eight blocks of 32 B each, or a scalar.
struct Operand {
    int64_t Index(int64_t repeat, int64_t lane) const
    {
        const int64_t per_block = 32 / tensor.type.bytes;
        return (repeat * repeat_stride + lane / per_block * block_stride) * per_block + lane % per_block;
    }
    double Get(int64_t repeat, int64_t lane) const
    {
        return scalar ? *scalar : tensor.Get(Index(repeat, lane));
    }

    Local tensor;
    int64_t block_stride = 1, repeat_stride = 8;
    std::optional<double> scalar;
};

struct Flush {
    double operator()(double value) const { return Is950() ? Flushed(value, least) : value; }
    double least;
};

// Without `repeats`, `lanes` is a plain count.
void Apply(double (*meaning)(double, double, Flush), const Operand& dst, const Operand& a,
           const Operand& b, int64_t lanes, std::optional<int64_t> repeats = {})
{
    REQUIRE(!repeats || lanes * dst.tensor.type.bytes <= 256);
    const Type type = dst.tensor.type;
    const bool accumulates = repeats.value_or(1) > 1 && dst.repeat_stride == 0;
    REQUIRE(!accumulates || type.fraction_bits || type.bytes == 4);
    const Flush flush{type.bytes == 2 ? std::ldexp(1, -14) : FLT_MIN};
    const auto compute = [=](int64_t i) {
        const int64_t repeat = i / lanes, lane = i % lanes;
        dst.tensor.Set(dst.Index(repeat, lane), meaning(a.Get(repeat, lane), b.Get(repeat, lane), flush));
    };
    Map(dst.tensor, repeats.value_or(1) * lanes, compute, a.tensor, b.tensor);
}

// Only whole repeats are compared.
void CompareWith(const Local& dst, const Local& a, const Operand& b, AscendC::CMPMODE mode, int64_t count)
{
    REQUIRE(Is950() || a.type.fraction_bits || (a.type.bytes == 4 && mode == AscendC::CMPMODE::EQ));
    const auto compare = [=](int64_t byte) {
        int bits = 0;
        for (int bit = 0; bit < 8; ++bit) {
            bits |= Holds(a.Get(8 * byte + bit), mode, b.Get(0, 8 * byte + bit)) << bit;
        }
        dst.Set(byte, bits);
    };
    Map(dst, count * a.type.bytes / 256 * 32 / a.type.bytes, compare, a, b.tensor);
}

bool CanMove(const Place& place) { return Is950() || place.type.bytes == 2 || place.type.bytes == 4; }

}  // namespace

void Load(const Local& dst, const Global& src, DataCopyExtParams p, AscendC::DataCopyPadExtParams<Value> pad,
          PaddingMode mode)
{
    const int64_t e = dst.type.bytes, length = p.blockLen, left = pad.leftPadding * e,
                  right = pad.rightPadding * e;
    CheckRows(dst, p, p.srcStride, p.dstStride, mode);
    REQUIRE(p.srcStride >= (Is950() ? -length : 0) && left <= 32 && right <= 32);
    Issue(PIPE_MTE2, [=] {
        const bool is_compact = mode == PaddingMode::Compact;
        const int64_t padded = RoundUp(left + length + right, 32);
        for (int64_t row = 0; row < p.blockCount && length; ++row) {
            const uint8_t* from = src.Bytes(row * (length + p.srcStride), length);
            const int64_t start = is_compact ? row * length : row * (padded + p.dstStride * 32);
            const int64_t size = is_compact ? RoundUp(start + length, 32) - start : padded;
            uint8_t* to = dst.Bytes(start, size);
            const Value arbitrary(int64_t{-1});
            const uint8_t* filler = left + right == 0 ? from
                                    : pad.isPad       ? pad.paddingValue.bytes
                                                      : arbitrary.bytes;
            for (int64_t i = 0; i < size; i += e) {
                std::memcpy(to + i, left <= i && i < left + length ? from + i - left : filler, e);
            }
        }
    });
}

void Store(const Global& dst, const Local& src, DataCopyExtParams p, PaddingMode mode)
{
    CheckRows(src, p, p.dstStride, p.srcStride, mode);
    REQUIRE(p.dstStride >= 0);
    Issue(PIPE_MTE3, [=, atomic = core->atomic] {
        const int64_t length = p.blockLen, e = dst.type.bytes;
        const int64_t pitch = mode == PaddingMode::Compact ? length : RoundUp(length, 32) + p.srcStride * 32;
        for (int64_t row = 0; row < p.blockCount && length; ++row) {
            const int64_t to = row * (length + p.dstStride);
            if (atomic == Atomic::NONE) {
                std::memcpy(dst.Bytes(to, length), src.Bytes(row * pitch, length), length);
            }
            for (int64_t i = 0; atomic != Atomic::NONE && i < length / e; ++i) {
                Combine(atomic, dst, to / e + i, src.Get(row * pitch / e + i));
            }
        }
    });
}

void Fill(const Local& dst, Value value, int32_t count)
{
    REQUIRE(CanMove(dst));
    Map(dst, count, [=](int64_t i) { std::memcpy(dst.Element(i), value.bytes, dst.type.bytes); });
}

double Round(double value, AscendC::RoundMode mode)
{
    REQUIRE(mode == AscendC::RoundMode::CAST_FLOOR || mode == AscendC::RoundMode::CAST_RINT);
    return value == 0 ? 0 : mode == AscendC::RoundMode::CAST_FLOOR ? std::floor(value) : std::nearbyint(value);
}

double Saturated(double value, Type integer)
{
    const double span = std::ldexp(1, 8 * integer.bytes), least = integer.is_signed ? -span / 2 : 0;
    return std::isnan(value) ? 0 : std::clamp(value, least, least + span - 1);
}

bool Holds(double a, AscendC::CMPMODE mode, double b)
{
    const bool holds[] = {a < b, a > b, a == b, a <= b, a >= b, a != b};
    return holds[int(mode)];
}

float Identity(ReduceType type)
{
    return type == ReduceType::SUM ? 0 : type == ReduceType::MAX ? -INFINITY : INFINITY;
}

float ReduceTree(std::vector<float> lanes, ReduceType type)
{
    for (size_t count = lanes.size() / 2; count > 0; count /= 2) {
        for (size_t i = 0; i < count; ++i) {
            const float a = lanes[2 * i], b = lanes[2 * i + 1];
            lanes[i] = type == ReduceType::SUM ? a + b : type == ReduceType::MAX ? Max(a, b) : Min(a, b);
        }
    }
    return lanes[0];
}

void Reduce(ReduceType type, const Local& dst, const Local& src, int32_t mask, int32_t repeats,
            int32_t dst_repeat_stride, int32_t block_stride, int32_t repeat_stride)
{
    REQUIRE(IsAt(dst, TPosition::VECCALC, type == ReduceType::SUM ? 4 : 8));
    REQUIRE(src.type.bytes == 4 && 1 <= mask && mask <= 64 && repeats <= 255);
    const auto reduce = [=, rows = Operand{src, block_stride, repeat_stride}](int64_t repeat) {
        std::vector<float> lanes(64, Identity(type));
        for (int lane = 0; lane < mask; ++lane) {
            lanes[lane] = rows.Get(repeat, lane);
        }
        dst.Set(repeat * dst_repeat_stride, ReduceTree(lanes, type));
    };
    Map(src, repeats, reduce);
}

}  // namespace model

namespace AscendC {

using namespace model;

void DataCopy(const Local& dst, const Global& src, uint32_t count)
{
    Load(dst, src, {1, count * dst.type.bytes / 32 * 32, 0, 0, 0}, {false, 0, 0, Value(0)},
         PaddingMode::Normal);
}

void DataCopy(const Global& dst, const Local& src, uint32_t count)
{
    Store(dst, src, {1, count * dst.type.bytes / 32 * 32, 0, 0, 0}, PaddingMode::Normal);
}

void Duplicate(const Local& dst, const Local& src, int32_t count)
{
    REQUIRE(Is950());
    Map(dst, count, [=](int64_t i) { Move(dst, i, src, 0); }, src);
}

void Brcb(const Local& dst, const Local& src, uint8_t repeats, const BrcbRepeatParams& p)
{
    REQUIRE(CanMove(dst));
    const int64_t per_block = 32 / dst.type.bytes;
    const auto spread = [=](int64_t i) {
        for (int64_t lane = 0; lane < per_block; ++lane) {
            Move(dst, (i / 8 * p.dstRepStride + i % 8 * p.dstBlkStride) * per_block + lane, src, i);
        }
    };
    Map(dst, 8 * repeats, spread, src);
}

void Gather(const Local& dst, const Local& src, const LocalTensor<uint32_t>& offsets, uint32_t base,
            uint32_t count)
{
    const int64_t e = dst.type.bytes;
    REQUIRE(CanMove(dst) && e <= 4 && base % e == 0);
    if (!Is950()) {
        // The whole repeats are counted in a uint8_t, and the debug check steps through the source by blocks.
        const int64_t repeats = count * e / 256, source_bytes = src.end - src.address;
        REQUIRE(repeats <= UINT8_MAX && source_bytes >= (repeats ? 256 + 32 * (repeats - 1) : count * e));
    }
    const auto pick = [=](int64_t i) {
        const int64_t offset = int64_t(offsets.Get(i));
        REQUIRE(offset % e == 0 && (!Is950() || e > 2 || offset < 65536 * e));
        Move(dst, i, src, (base + offset) / e);
    };
    Map(dst, count, pick, src, offsets);
}

void Transpose(const Local& dst, const Local& src)
{
    REQUIRE(dst.type.bytes == 2);
    const auto transpose = [=](int64_t) {
        uint16_t tile[16][16];
        std::memcpy(tile, src.Bytes(0, sizeof tile), sizeof tile);
        for (int i = 0; i < 256; ++i) {
            std::memcpy(dst.Element(i), &tile[i % 16][i / 16], 2);
        }
    };
    Map(dst, 1, transpose, src);
}

void Compare(const LocalTensor<uint8_t>& dst, const Local& a, const Local& b, CMPMODE mode, uint32_t count)
{
    CompareWith(dst, a, {b}, mode, count);
}

void CompareScalar(const LocalTensor<uint8_t>& dst, const Local& a, double b, CMPMODE mode, uint32_t count)
{
    CompareWith(dst, a, {a, 1, 8, b}, mode, count);
}

void Select(const Local& dst, const LocalTensor<uint8_t>& mask, const Local& if_set, const Local& if_clear,
            SELMODE, uint32_t count)
{
    REQUIRE(Is950());
    const auto pick = [=](int64_t i) { Move(dst, i, int(mask.Get(i / 8)) >> i % 8 & 1 ? if_set : if_clear, i); };
    Map(dst, count, pick, mask, if_set, if_clear);
}

// Between floats, the mode rounds to the destination's precision; within one float type, to whole numbers.
void Cast(const Local& dst, const Local& src, RoundMode mode, uint32_t count)
{
    const bool to_integer = dst.type.fraction_bits == 0,
               to_whole = dst.type.fraction_bits == src.type.fraction_bits;
    const RoundMode nearest = dst.type.bytes > src.type.bytes ? RoundMode::CAST_NONE : RoundMode::CAST_RINT;
    REQUIRE(to_integer || to_whole || mode == nearest);
    const auto convert = [=](int64_t i) {
        const double value = to_integer || to_whole ? Round(src.Get(i), mode) : src.Get(i);
        dst.Set(i, to_integer ? Saturated(value, dst.type) : value);
    };
    Map(dst, count, convert, src);
}

#define DEFINE(name, type, ...) \
    void name(const Local& dst, const Local& src, int32_t mask, int32_t repeats, int32_t dst_repeat_stride, \
              int32_t block_stride, int32_t repeat_stride, ##__VA_ARGS__) \
    { \
        Reduce(ReduceType::type, dst, src, mask, repeats, dst_repeat_stride, block_stride, repeat_stride); \
    }
DEFINE(WholeReduceSum, SUM)
DEFINE(WholeReduceMax, MAX, ReduceOrder)
DEFINE(WholeReduceMin, MIN, ReduceOrder)
#undef DEFINE

#define MEANING(meaning) [](double a, double b, Flush f) -> double { return meaning; }
#define UNARY(name, meaning) \
    void name(const Local& dst, const Local& src, int32_t count) \
    { \
        Apply(MEANING(meaning), {dst}, {src}, {src}, count); \
    } \
    void name(const Local& dst, const Local& src, uint64_t mask, uint8_t repeats, \
              const UnaryRepeatParams& p) \
    { \
        const Operand a{src, p.srcBlkStride, p.srcRepStride}; \
        Apply(MEANING(meaning), {dst, p.dstBlkStride, p.dstRepStride}, a, a, mask, repeats); \
    }
#define BINARY(name, meaning) \
    void name(const Local& dst, const Local& a, const Local& b, int32_t count) \
    { \
        Apply(MEANING(meaning), {dst}, {a}, {b}, count); \
    } \
    void name(const Local& dst, const Local& a, const Local& b, uint64_t mask, uint8_t repeats, \
              const BinaryRepeatParams& p) \
    { \
        Apply(MEANING(meaning), {dst, p.dstBlkStride, p.dstRepStride}, \
              {a, p.src0BlkStride, p.src0RepStride}, {b, p.src1BlkStride, p.src1RepStride}, mask, repeats); \
    }
#define WITH_SCALAR(name, meaning) \
    void name(const Local& dst, const Local& src, double scalar, int32_t count) \
    { \
        Apply(MEANING(meaning), {dst}, {src}, {src, 1, 8, scalar}, count); \
    } \
    void name(const Local& dst, const Local& src, double scalar, uint64_t mask, uint8_t repeats, \
              const UnaryRepeatParams& p) \
    { \
        Apply(MEANING(meaning), {dst, p.dstBlkStride, p.dstRepStride}, \
              {src, p.srcBlkStride, p.srcRepStride}, {src, 1, 8, scalar}, mask, repeats); \
    }
MODEL_UNARY(UNARY)
MODEL_BINARY(BINARY)
MODEL_WITH_SCALAR(WITH_SCALAR)

}  // namespace AscendC
