#include <algorithm>

#include "internal.h"

using AscendC::DataCopyExtParams;
using AscendC::PaddingMode;

namespace model {
namespace {

bool InUb(const Place& place) { return IsAt(place, TPosition::VECCALC, 32); }

void CheckRows(const Place& ub, const DataCopyExtParams& p, int64_t gm_gap, int64_t ub_gap, PaddingMode mode)
{
    REQUIRE(InUb(ub) && p.blockCount <= 4095 && p.blockLen < 1 << 21 && p.blockLen % ub.type.bytes == 0);
    REQUIRE(gm_gap < int64_t{1} << (Is950() ? 40 : 32) && 0 <= ub_gap && ub_gap < int64_t{1} << (Is950() ? 16 : 32));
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

bool CanMove(const Place& place) { return Is950() || place.type.bytes == 2 || place.type.bytes == 4; }

}  // namespace

void Load(const Local& dst, const Global& src, DataCopyExtParams p, AscendC::DataCopyPadExtParams<Value> pad,
          PaddingMode mode)
{
    const int64_t e = dst.type.bytes, length = p.blockLen, left = pad.leftPadding * e, right = pad.rightPadding * e;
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
            const uint8_t* filler = left + right == 0 ? from : pad.isPad ? pad.paddingValue.bytes : arbitrary.bytes;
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
    Issue(PIPE_MTE3, [=] {
        const int64_t length = p.blockLen;
        const int64_t pitch = mode == PaddingMode::Compact ? length : RoundUp(length, 32) + p.srcStride * 32;
        for (int64_t row = 0; row < p.blockCount && length; ++row) {
            std::memcpy(dst.Bytes(row * (length + p.dstStride), length), src.Bytes(row * pitch, length), length);
        }
    });
}

void Fill(const Local& dst, Value value, int32_t count)
{
    REQUIRE(CanMove(dst));
    Map(dst, count, [=](int64_t i) { std::memcpy(dst.Element(i), value.bytes, dst.type.bytes); });
}

}  // namespace model

namespace AscendC {

using namespace model;

void DataCopy(const Local& dst, const Global& src, uint32_t count)
{
    Load(dst, src, {1, count * dst.type.bytes / 32 * 32, 0, 0, 0}, {false, 0, 0, Value(0)}, PaddingMode::Normal);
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

void Gather(const Local& dst, const Local& src, const LocalTensor<uint32_t>& offsets, uint32_t base, uint32_t count)
{
    const int64_t e = dst.type.bytes;
    REQUIRE(CanMove(dst) && base % e == 0);
    const auto pick = [=](int64_t i) {
        const int64_t offset = int64_t(offsets.Get(i));
        REQUIRE(offset % e == 0 && (!Is950() || e > 2 || offset < 65536 * e));
        Move(dst, i, src, (base + offset) / e);
    };
    Map(dst, count, pick, src, offsets);
}

void Cast(const Local& dst, const Local& src, RoundMode mode, uint32_t count)
{
    const bool to_integer = dst.type.fraction_bits == 0;
    REQUIRE(to_integer || mode == (dst.type.bytes > src.type.bytes ? RoundMode::CAST_NONE : RoundMode::CAST_RINT));
    const auto convert = [=](int64_t i) { dst.Set(i, to_integer ? ToInteger(src.Get(i), mode, dst.type) : src.Get(i)); };
    Map(dst, count, convert, src);
}

#define DEFINE(name, meaning) \
    void name(const Local& dst, const Local& src, int32_t count) \
    { \
        Map(dst, count, [=](int64_t i) { const double a = src.Get(i); dst.Set(i, meaning); }, src); \
    }
MODEL_UNARY(DEFINE)
#undef DEFINE
#define DEFINE(name, meaning) \
    void name(const Local& dst, const Local& src0, const Local& src1, int32_t count) \
    { \
        Map(dst, count, [=](int64_t i) { const double a = src0.Get(i), b = src1.Get(i); dst.Set(i, meaning); }, \
            src0, src1); \
    }
MODEL_BINARY(DEFINE)
#undef DEFINE
#define DEFINE(name, meaning) \
    void name(const Local& dst, const Local& src, double b, int32_t count) \
    { \
        Map(dst, count, [=](int64_t i) { const double a = src.Get(i); dst.Set(i, meaning); }, src); \
    }
MODEL_WITH_SCALAR(DEFINE)

}  // namespace AscendC

double model::ToInteger(double value, AscendC::RoundMode mode, Type type)
{
    using AscendC::RoundMode;
    const double span = std::ldexp(1, 8 * type.bytes), least = type.is_signed ? -span / 2 : 0;
    const double rounded = mode == RoundMode::CAST_FLOOR ? std::floor(value)
        : mode == RoundMode::CAST_CEIL                   ? std::ceil(value)
        : mode == RoundMode::CAST_ROUND                  ? std::round(value)
        : mode == RoundMode::CAST_TRUNC                  ? std::trunc(value)
                                                         : std::nearbyint(value);
    return std::isnan(value) ? 0 : std::clamp(rounded, least, least + span - 1);
}
