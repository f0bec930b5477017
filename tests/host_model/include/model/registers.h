// The 950's vector functions. A register is 256 bytes, and a mask has a bit for each of them.
#pragma once
#include "model/pipes.h"
#include "model/vector.h"

#define __simd_vf__
#define __ubuf__

namespace model::reg {

// Nothing that a VF loads or stores from now on can overtake what it has loaded or stored so far.
void Fence();

}  // namespace model::reg

namespace AscendC {

template <auto function, typename... Arguments>
void asc_vf_call(Arguments... arguments)
{
    model::Issue(PIPE_V, [=] {
        model::reg::Fence();
        function(arguments...);
    });
}

namespace Reg {

enum class MaskPattern { ALL };
enum class MaskMergeMode { MERGING, ZEROING };
enum class RegLayout { UNKNOWN = -1, ZERO, ONE };
enum class SatMode { UNKNOWN, NO_SAT, SAT };
enum class LoadDist { DIST_NORM, DIST_BRC_B32, DIST_UNPACK_B16, DIST_UNPACK4_B8 };
enum class StoreDist { DIST_NORM, DIST_FIRST_ELEMENT_B32, DIST_PACK_B32, DIST_PACK4_B32 };
enum class MemType { VEC_ALL };
using AscendC::ReduceType;

struct CastTrait {
    RegLayout layoutMode;
    SatMode satMode;
    MaskMergeMode mrgMode;
    RoundMode roundMode;
};

struct DivSpecificMode {
    MaskMergeMode mrgMode;
    bool precisionMode;
};

// `origin` numbers the instruction that wrote a register, or is 0 if no load lies behind its value.
struct MaskReg {
    bool bits[256] = {};
    int origin = 0;
};

struct Register {
    Register() { __builtin_memset(bytes, 0xFF, sizeof bytes); }
    uint8_t bytes[256];
    int origin = 0;
};
template <typename T>
struct RegTensor : Register {};

using Floats = RegTensor<float>;
using Words = RegTensor<uint32_t>;

}  // namespace Reg
}  // namespace AscendC

namespace model::reg {

using namespace AscendC;
using namespace AscendC::Reg;

MaskReg FirstBytes(int64_t count);
void Load(Register& dst, const void* src, LoadDist dist);
void Store(void* dst, const Register& src, const MaskReg& mask, StoreDist dist, int element_bytes);
void Cast(Register& dst, Type to, const Register& src, Type from, const MaskReg& mask,
          const CastTrait& trait);
void Truncate(Floats& dst, const Floats& src, const MaskReg& mask, RoundMode mode);
void Reduce(Floats& dst, const Floats& src, const MaskReg& mask, ReduceType type);
void Compare(MaskReg& dst, const Floats& a, const Floats& b, const MaskReg& mask, CMPMODE mode);
void Div(Floats& dst, const Floats& a, const Floats& b, const MaskReg& mask);

// Each operation, as its name and its meaning for doubles a and b, and d from the destination.
#define MODEL_REG_UNARY(X) \
    X(Abs, std::fabs(a)) \
    X(Exp, Flushed(std::exp(a))) \
    X(Ln, std::log(Flushed(a))) \
    X(Sqrt, std::sqrt(Flushed(a)))
#define MODEL_REG_BINARY(X) \
    X(Add, a + b) \
    X(Sub, a - b) \
    X(Mul, a * b) \
    X(Max, model::Max(a, b)) \
    X(Min, model::Min(a, b)) \
    X(ExpSub, Flushed(std::exp(float(a - b)))) \
    X(MulAddDst, a * b + d) \
    X(MulDstAdd, d * a + b)

#define DECLARE(name, meaning) \
    void name(Floats& dst, const Floats& a, const Floats& b, const MaskReg&, MaskMergeMode);
MODEL_REG_BINARY(DECLARE)
#undef DECLARE

}  // namespace model::reg

namespace AscendC::Reg {

template <typename T, MaskPattern>
MaskReg CreateMask()
{
    static_assert(sizeof(T) == 1);
    return model::reg::FirstBytes(256);
}

template <typename T>
MaskReg UpdateMask(uint32_t& count)
{
    const uint32_t taken = count < 256 / sizeof(T) ? count : 256 / sizeof(T);
    count -= taken;
    return model::reg::FirstBytes(taken * sizeof(T));
}

template <typename T, LoadDist dist = LoadDist::DIST_NORM>
void LoadAlign(RegTensor<T>& dst, T* src)
{
    model::reg::Load(dst, src, dist);
}

template <typename T, StoreDist dist = StoreDist::DIST_NORM>
void StoreAlign(T* dst, RegTensor<T>& src, MaskReg& mask)
{
    model::reg::Store(dst, src, mask, dist, sizeof(T));
}

template <MemType, MemType>
void LocalMemBar()
{
    model::reg::Fence();
}

template <typename T>
void Duplicate(RegTensor<T>& dst, T value)
{
    dst.origin = 0;
    for (unsigned i = 0; i < 256; i += sizeof value) {
        __builtin_memcpy(dst.bytes + i, &value, sizeof value);
    }
}

template <typename T, typename U, const CastTrait& trait>
void Cast(RegTensor<T>& dst, RegTensor<U>& src, MaskReg& mask)
{
    model::reg::Cast(dst, model::type_of<T>, src, model::type_of<U>, mask, trait);
}

template <typename T, RoundMode mode>
void Truncate(Floats& dst, Floats& src, MaskReg& mask)
{
    model::reg::Truncate(dst, src, mask, mode);
}

template <ReduceType type>
void Reduce(Floats& dst, Floats src, MaskReg mask)
{
    model::reg::Reduce(dst, src, mask, type);
}

template <typename T, CMPMODE mode>
void Compare(MaskReg& dst, Floats& a, Floats& b, MaskReg& mask)
{
    model::reg::Compare(dst, a, b, mask, mode);
}

template <typename T = float, const DivSpecificMode* = nullptr>
void Div(Floats& dst, Floats& a, Floats& b, MaskReg& mask)
{
    model::reg::Div(dst, a, b, mask);
}

inline void Move(Floats& dst, Floats& src) { dst = src; }
void Duplicate(Floats& dst, Floats& src, MaskReg& mask);
void Select(Floats& dst, Floats& if_set, Floats& if_clear, MaskReg& condition);
void And(Words& dst, Words& a, Words& b, MaskReg& mask);
void Or(Words& dst, Words& a, Words& b, MaskReg& mask);

#define DECLARE(name, meaning) void name(Floats& dst, Floats& src, MaskReg& mask);
MODEL_REG_UNARY(DECLARE)
#undef DECLARE
#define DECLARE(name, meaning) void name(Floats& dst, Floats& src, float scalar, MaskReg& mask);
MODEL_WITH_SCALAR(DECLARE)
#undef DECLARE
#define DECLARE(name, meaning) \
    template <typename T = float, MaskMergeMode mode = MaskMergeMode::ZEROING> \
    void name(Floats& dst, Floats& a, Floats& b, MaskReg& mask) \
    { \
        model::reg::name(dst, a, b, mask, mode); \
    }
MODEL_REG_BINARY(DECLARE)
#undef DECLARE

}  // namespace AscendC::Reg
