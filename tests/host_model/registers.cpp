#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "internal.h"

namespace model::reg {
namespace {

constexpr int LANES = 64;

Place View(const Register& value, Type type)
{
    return {TPosition::VECCALC, type, const_cast<uint8_t*>(value.bytes), 0, 0, 256};
}

// The chip may reorder a VF's loads and stores, unless a register passes from one to the other. This model
// runs them in order, and fails if another order could have given another result.
struct Order {
    // Numbers an instruction that has read the registers in `operands`.
    int Write()
    {
        sources.push_back(std::exchange(operands, {}));
        return int(sources.size());
    }
    bool Follows(int instruction, int load) const
    {
        std::set<int> open{instruction};
        while (!open.empty() && *open.rbegin() > load) {
            const std::set<int>& earlier = sources[open.extract(*open.rbegin()).value() - 1];
            open.insert(earlier.begin(), earlier.end());
        }
        return open.count(load);
    }

    std::set<int> operands;
    std::vector<std::set<int>> sources;
    std::multimap<const uint8_t*, std::pair<const uint8_t*, int>> loads;  // start: end, instruction
    std::map<const uint8_t*, const uint8_t*> stores;                      // start: end
} order;

double Lane(const Register& value, int lane, Type type = type_of<float>)
{
    order.operands.insert(value.origin);
    return View(value, type).Get(lane);
}

void RequireUnstored(const uint8_t* start, const uint8_t* end)
{
    const auto after = order.stores.lower_bound(end);
    const bool overtakes_a_store = after != order.stores.begin() && std::prev(after)->second > start;
    REQUIRE(!overtakes_a_store);
}

void RecordStore(const uint8_t* start, const uint8_t* end, int origin)
{
    RequireUnstored(start, end);
    order.stores[start] = end;
    for (auto load = order.loads.upper_bound(start - 256); load != order.loads.lower_bound(end); ++load) {
        const bool overtakes_a_load = load->second.first > start && !order.Follows(origin, load->second.second);
        REQUIRE(!overtakes_a_load);
    }
}

// An element follows the mask bit of its lowest byte.
template <typename T, typename Function>
void Map(RegTensor<T>& dst, const MaskReg& mask, Function function,
         MaskMergeMode mode = MaskMergeMode::ZEROING)
{
    RegTensor<T> result = dst;
    for (int i = 0; i < LANES; ++i) {
        if (mask.bits[4 * i] || mode == MaskMergeMode::ZEROING) {
            View(result, type_of<T>).Set(i, mask.bits[4 * i] ? function(i) : 0);
        }
    }
    dst = result;
    dst.origin = order.Write();
}

uint32_t Word(const Register& value, int lane) { return uint32_t(Lane(value, lane, type_of<uint32_t>)); }

}  // namespace

void Fence()
{
    order.loads.clear();
    order.stores.clear();
}

MaskReg FirstBytes(int64_t count)
{
    MaskReg mask;
    std::memset(mask.bits, true, count);
    return mask;
}

void Load(Register& dst, const void* src, LoadDist dist)
{
    const int kept = dist == LoadDist::DIST_UNPACK4_B8 ? 1 : dist == LoadDist::DIST_UNPACK_B16 ? 2 : 4;
    const int size = dist == LoadDist::DIST_BRC_B32 ? 4 : kept * LANES;
    REQUIRE(IsInUb(src, size) && uintptr_t(src) % (size == 4 ? 4 : 32) == 0);
    const uint8_t* bytes = static_cast<const uint8_t*>(src);
    RequireUnstored(bytes, bytes + size);
    dst.origin = order.Write();
    order.loads.insert({bytes, {bytes + size, dst.origin}});
    for (int i = 0; i < 256; ++i) {
        dst.bytes[i] = i % 4 < kept ? bytes[(i / 4 * kept + i % 4) % size] : 0;
    }
}

void Store(void* dst, const Register& src, const MaskReg& mask, StoreDist dist, int element_bytes)
{
    REQUIRE(uintptr_t(dst) % (dist == StoreDist::DIST_FIRST_ELEMENT_B32 ? 4 : 32) == 0);
    uint8_t* end = nullptr;
    const int kept = dist == StoreDist::DIST_PACK4_B32 ? 1 : dist == StoreDist::DIST_PACK_B32 ? 2 : 4;
    for (int i = 0; i < 256; ++i) {
        const bool is_stored = dist == StoreDist::DIST_FIRST_ELEMENT_B32 ? i < 4
                               : kept < 4                                ? i % 4 < kept && mask.bits[i / 4 * 4]
                                                                         : mask.bits[i - i % element_bytes];
        if (is_stored) {
            uint8_t* to = static_cast<uint8_t*>(dst) + i / 4 * kept + i % 4;
            REQUIRE(IsInUb(to, 1));
            *to = src.bytes[i];
            end = to + 1;
        }
    }
    if (end) {
        RecordStore(static_cast<uint8_t*>(dst), end, src.origin);
    }
}

// The wider type sets the number of lanes. Each lane holds one narrow element, at its bottom.
void Cast(Register& dst, Type to, const Register& src, Type from, const MaskReg& mask, const CastTrait& trait)
{
    const int lane_bytes = std::max(to.bytes, from.bytes);
    const bool to_integer = to.fraction_bits == 0, from_integer = from.fraction_bits == 0;
    const bool is_exact = to.bytes > from.bytes, has_float8 = (to.bytes == 1 && !to_integer) || (from.bytes == 1 && !from_integer);
    REQUIRE(!(to_integer && from_integer) && lane_bytes / std::min(to.bytes, from.bytes) / 4 == has_float8);
    REQUIRE(trait.mrgMode == MaskMergeMode::ZEROING);
    REQUIRE(trait.layoutMode == (to.bytes == from.bytes ? RegLayout::UNKNOWN : RegLayout::ZERO));
    REQUIRE(trait.roundMode == (is_exact ? RoundMode::UNKNOWN : RoundMode::CAST_RINT));
    REQUIRE((trait.satMode == SatMode::UNKNOWN) == (is_exact || from_integer));
    REQUIRE(to_integer || trait.satMode != SatMode::SAT);
    Register result;
    std::memset(result.bytes, 0, 256);
    for (int byte = 0; byte < 256; byte += lane_bytes) {
        const double value = mask.bits[byte] ? Lane(src, byte / from.bytes, from) : 0;
        View(result, to).Set(byte / to.bytes, to_integer ? Saturated(std::nearbyint(value), to) : value);
    }
    dst = result;
    dst.origin = order.Write();
}

void Truncate(Floats& dst, const Floats& src, const MaskReg& mask, RoundMode mode)
{
    Map(dst, mask, [&](int i) { return Round(Lane(src, i), mode); });
}

// The lane after a maximum or a minimum holds its index, which stands as NaN here: nothing may depend on it.
void Reduce(Floats& dst, const Floats& src, const MaskReg& mask, ReduceType type)
{
    std::vector<float> lanes;
    for (int i = 0; i < LANES; ++i) {
        lanes.push_back(mask.bits[4 * i] ? Lane(src, i) : Identity(type));
    }
    const double second = type == ReduceType::SUM ? 0 : NAN;
    Map(dst, FirstBytes(8), [&](int i) { return i ? second : ReduceTree(lanes, type); });
}

void Compare(MaskReg& dst, const Floats& a, const Floats& b, const MaskReg& mask, CMPMODE mode)
{
    MaskReg result;
    for (int i = 0; i < LANES; ++i) {
        result.bits[4 * i] = Holds(Lane(a, i), mode, Lane(b, i)) && mask.bits[4 * i];
    }
    dst = result;
    dst.origin = order.Write();
}

void Div(Floats& dst, const Floats& a, const Floats& b, const MaskReg& mask)
{
    Map(dst, mask, [&](int i) { return Flushed(Flushed(Lane(a, i)) / Flushed(Lane(b, i))); });
}

#define DEFINE(name, meaning) \
    void name(Floats& dst, const Floats& src0, const Floats& src1, const MaskReg& mask, MaskMergeMode mode) \
    { \
        Map( \
            dst, mask, \
            [&](int i) { \
                const double a = Lane(src0, i), b = Lane(src1, i), d = Lane(dst, i); \
                return meaning; \
            }, \
            mode); \
    }
MODEL_REG_BINARY(DEFINE)
#undef DEFINE

}  // namespace model::reg

namespace AscendC::Reg {

using model::Flushed, model::reg::Lane, model::reg::Map, model::reg::order, model::reg::Word;

void Duplicate(Floats& dst, Floats& src, MaskReg& mask)
{
    Map(dst, mask, [&](int) { return Lane(src, 0); });
}

void Select(Floats& dst, Floats& if_set, Floats& if_clear, MaskReg& condition)
{
    for (int i = 0; i < 256; ++i) {
        dst.bytes[i] = (condition.bits[i / 4 * 4] ? if_set : if_clear).bytes[i];
    }
    order.operands = {if_set.origin, if_clear.origin, condition.origin};
    dst.origin = order.Write();
}

void And(Words& dst, Words& a, Words& b, MaskReg& mask)
{
    Map(dst, mask, [&](int i) { return Word(a, i) & Word(b, i); });
}

void Or(Words& dst, Words& a, Words& b, MaskReg& mask)
{
    Map(dst, mask, [&](int i) { return Word(a, i) | Word(b, i); });
}

#define DEFINE(name, meaning) \
    void name(Floats& dst, Floats& src, MaskReg& mask) \
    { \
        Map(dst, mask, [&](int i) { \
            const double a = Lane(src, i); \
            return meaning; \
        }); \
    }
MODEL_REG_UNARY(DEFINE)
#undef DEFINE
#define DEFINE(name, meaning) \
    void name(Floats& dst, Floats& src, float b, MaskReg& mask) \
    { \
        Map(dst, mask, [&](int i) { \
            const double a = Lane(src, i); \
            return meaning; \
        }); \
    }
MODEL_WITH_SCALAR(DEFINE)
#undef DEFINE

}  // namespace AscendC::Reg
