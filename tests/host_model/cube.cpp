// A fractal is 16 rows of 32 B. In the names of layouts, the first letter is the order of the fractals (Z:
// along rows; N: down columns) and the second that of the elements in each.
#include "internal.h"

namespace AscendC {

using namespace model;

namespace {

int64_t C0(const Place& place) { return 32 / place.type.bytes; }

// ZN of a matrix is NZ of its transpose.
int64_t Nz(int64_t row, int64_t column, int64_t c0, int64_t rows)
{
    return (column / c0 * rows + row) * c0 + column % c0;
}

int64_t Zz(int64_t row, int64_t column, int64_t c0, int64_t columns)
{
    return row / 16 * 16 * columns + Nz(row % 16, column, c0, 16);
}

template <typename Function>
void ForEach(int64_t rows, int64_t columns, Function function)
{
    for (int64_t i = 0; i < rows * columns; ++i) {
        function(i / columns, i % columns);
    }
}

void CheckLoad(const Local& dst, const Local& src)
{
    REQUIRE(IsAt(src, TPosition::A1, 32) && (IsAt(dst, TPosition::A2, 512) || IsAt(dst, TPosition::B2, 512)));
}

void CopyBlocks(pipe_t pipe, const Local& dst, const Place& src, const DataCopyParams& p)
{
    REQUIRE(IsAt(dst, TPosition::A1, 32) && 1 <= p.blockCount && p.blockCount <= 4095 && p.blockLen >= 1);
    Issue(pipe, [=] {
        for (int64_t i = 0, size = 32 * p.blockLen; i < p.blockCount; ++i) {
            std::memcpy(dst.Bytes(i * (size + 32 * p.dstGap), size), src.Bytes(i * (size + 32 * p.srcGap), size), size);
        }
    });
}

// The low 13 bits of a scale's float are ignored.
float ScaleIn(uint64_t word)
{
    const uint32_t bits = uint32_t(word) >> 13 << 13;
    float scale;
    std::memcpy(&scale, &bits, sizeof scale);
    return scale;
}

void RoundToHf32(std::vector<double>& factors)
{
    for (double& x : factors) {
        const double step = std::isnormal(x) ? std::ldexp(1, std::ilogb(x) - (Is950() ? 10 : 11)) : 1;
        x = std::nearbyint(x / step) * step;
    }
}

void Multiply(const Local& c, const Local& a, const Local& b, const Local* bias, const MmadParams& p,
              bool hf32)
{
    const int64_t c0 = C0(a), rows = RoundUp(p.m, 16), depth = RoundUp(p.k, p.kDirectionAlign ? 16 : c0);
    const bool is_gemv = p.m == 1 && !p.disableGemv;
    std::vector<double> left, right;
    ForEach(p.m, p.k, [&](int64_t m, int64_t k) {
        left.push_back(a.Get(is_gemv ? k : Is950() ? Nz(m, k, c0, rows) : Zz(m, k, c0, depth)));
    });
    ForEach(p.n, p.k, [&](int64_t n, int64_t k) { right.push_back(b.Get(Nz(n, k, c0, RoundUp(p.n, 16)))); });
    if (hf32 && a.type.bytes == 4) {
        RoundToHf32(left);
        RoundToHf32(right);
    }
    ForEach(p.k ? p.m : 0, p.n, [&](int64_t m, int64_t n) {
        double sum = p.cmatrixInitVal ? 0 : bias ? bias->Get(n) : c.Get(Nz(m, n, 16, rows));
        for (int64_t k = 0; k < p.k; ++k) {
            sum += left[m * p.k + k] * right[n * p.k + k];
        }
        c.Set(Nz(m, n, 16, rows), sum);
    });
}

void CheckMmad(const Local& c, const Local& a, const Local& b, const MmadParams& p)
{
    REQUIRE(IsAt(c, TPosition::CO1, 1024) && IsAt(a, TPosition::A2, 512) && IsAt(b, TPosition::B2, 512));
    REQUIRE(p.m <= 4095 && p.n <= 4095 && p.k <= 4095 && !p.cmatrixSource);
    REQUIRE(Is950() ? !p.kDirectionAlign : !p.disableGemv);
}

template <typename Function>
void IssueMmad(const Local& c, const MmadParams& p, Function multiply)
{
    Issue(PIPE_M, [=] {
        PassUnitFlags(PIPE_M, p.unitFlag, c.address, RoundUp(p.m, 16) * RoundUp(p.n, 16) * 4);
        multiply();
    });
}

}  // namespace

void DataCopy(const Local& dst, const Global& src, const Nd2NzParams& p)
{
    REQUIRE(IsAt(dst, TPosition::A1, 32) && p.ndNum <= 4095 && p.nValue <= 16384 && p.srcDValue >= 1);
    REQUIRE(1 <= p.dstNzC0Stride && p.dstNzC0Stride <= 16384 && p.dstNzNStride >= 1);
    Issue(PIPE_MTE2, [=] {
        for (int64_t i = 0; i < p.ndNum; ++i) {
            ForEach(p.nValue, RoundUp(p.dValue, C0(dst)), [&](int64_t row, int64_t column) {
                const int64_t to =
                    i * p.dstNzMatrixStride + Nz(row * p.dstNzNStride, column, C0(dst), p.dstNzC0Stride);
                column < p.dValue ? Move(dst, to, src, i * p.srcNdMatrixStride + row * p.srcDValue + column)
                                  : dst.Set(to, 0);
            });
        }
    });
}

void DataCopy(const Local& dst, const Global& src, const DataCopyParams& p)
{
    REQUIRE(IsCubeCore());
    CopyBlocks(PIPE_MTE2, dst, src, p);
}

void DataCopy(const Local& dst, const Local& src, const DataCopyParams& p)
{
    if (src.position == TPosition::VECCALC) {
        REQUIRE(Is950() && !IsCubeCore() && src.address % 32 == 0);
        return CopyBlocks(PIPE_MTE3, dst, src, p);
    }
    REQUIRE(IsAt(dst, TPosition::C2, 64) && IsAt(src, TPosition::A1, 32) && p.blockCount == 1);
    REQUIRE(Is950() ? p.blockLen % 2 == 0 : src.type.fraction_bits != 7);
    Issue(PIPE_MTE1, [=] {
        for (int64_t i = 0; i < p.blockLen * (Is950() ? 32 : 64) / src.type.bytes; ++i) {
            dst.Set(i, src.Get(i));
        }
    });
}

void LoadData(const Local& dst, const Local& src, const LoadData2DParams& p)
{
    CheckLoad(dst, src);
    REQUIRE((!p.ifTranspose || dst.type.bytes == 2) && p.addrMode == 0);
    REQUIRE(!Is950() || (p.dstGap == 0 && p.srcStride <= INT16_MAX));
    Issue(PIPE_MTE1, [=] {
        const int64_t c0 = C0(dst);
        for (int64_t i = 0; i < p.repeatTimes; ++i) {
            const int64_t to = i * (1 + p.dstGap) * 16 * c0,
                          from = (p.startIndex + i * p.srcStride) * 16 * c0;
            ForEach(16, c0, [&](int64_t row, int64_t column) {
                Move(dst, to + (p.ifTranspose ? column * 16 + row : row * c0 + column), src,
                     from + row * c0 + column);
            });
        }
    });
}

// For 8 bits, a square is 32 x 32. Its top half goes to one fractal and its bottom half to another.
void LoadDataWithTranspose(const Local& dst, const Local& src, const LoadData2dTransposeParams& p)
{
    CheckLoad(dst, src);
    REQUIRE(!Is950() && dst.type.bytes == 1);
    Issue(PIPE_MTE1, [=] {
        for (int64_t i = 0; i < p.repeatTimes; ++i) {
            ForEach(32, 32, [&](int64_t row, int64_t column) {
                const int64_t fractal = i * (1 + p.dstGap) + row / 16 * (1 + p.dstFracGap);
                const int64_t square = p.startIndex + i * p.srcStride;
                Move(dst, fractal * 512 + row % 16 * 32 + column, src, square * 1024 + column * 32 + row);
            });
        }
    });
}

void LoadData(const Local& dst, const Local& src, const LoadData2DParamsV2& p)
{
    CheckLoad(dst, src);
    REQUIRE(Is950() && p.mStep <= 255 && p.kStep <= 255);
    REQUIRE(!p.ifTranspose || (p.kStep * C0(dst) % 16 == 0 && p.mStep * 16 % C0(dst) == 0));
    Issue(PIPE_MTE1, [=] {
        const int64_t c0 = C0(dst);
        ForEach(p.mStep * 16, p.kStep * c0, [&](int64_t m, int64_t k) {
            const int64_t to =
                p.ifTranspose ? Nz(k, m, c0, p.dstStride * 16) : Nz(m, k, c0, p.dstStride * 16);
            Move(dst, to, src,
                 Nz(p.mStartPosition * 16 + m, p.kStartPosition * c0 + k, c0, p.srcStride * 16));
        });
    });
}

void LoadData(const Local& dst, const Local& src, const ImageToColumn& p)
{
    CheckLoad(dst, src);
    REQUIRE(!Is950() && p.l1W <= 32767 && p.channelSize % C0(dst) == 0 && p.kStartPt % C0(dst) == 0);
    REQUIRE(p.mStartPt % 16 == 0 && p.mExtension % 16 == 0);
    REQUIRE(p.mStartPt + p.mExtension <= p.l1H * p.l1W && p.kStartPt + p.kExtension <= p.channelSize);
    Issue(PIPE_MTE1, [=] {
        const int64_t c0 = C0(dst);
        ForEach(p.mExtension, p.kExtension, [&](int64_t m, int64_t k) {
            const int64_t to = dst.position == TPosition::B2 ? Nz(k, m, c0, RoundUp(p.kExtension, 16))
                               : p.enTranspose               ? Zz(k, m, c0, RoundUp(p.mExtension, 16))
                                                             : Zz(m, k, c0, RoundUp(p.kExtension, c0));
            Move(dst, to, src, Nz(p.mStartPt + m, p.kStartPt + k, c0, p.l1H * p.l1W));
        });
    });
}

void Mmad(const Local& c, const Local& a, const Local& b, const MmadParams& p)
{
    CheckMmad(c, a, b, p);
    IssueMmad(c, p, [=, hf32 = core->is_hf32] { Multiply(c, a, b, nullptr, p, hf32); });
}

void Mmad(const Local& c, const Local& a, const Local& b, const Local& bias, const MmadParams& p)
{
    CheckMmad(c, a, b, p);
    REQUIRE(IsAt(bias, TPosition::C2, 128));
    IssueMmad(c, p, [=, hf32 = core->is_hf32] { Multiply(c, a, b, &bias, p, hf32); });
}

void SetHF32Mode(bool is_on) { core->is_hf32 = is_on; }
void SetHF32TransMode(bool ties_away) { REQUIRE(!ties_away); }

// Both chips take this struct, check it by A2's limits, and pass its fields on unscaled.
void FixpipeToRows(const Place& dst, const Local& src, const Place& scales, const FixpipeParamsV220& p)
{
    REQUIRE(p.mSize <= 8192 && !p.reluEn);
    REQUIRE(p.ndNum <= 1 || (1 <= p.srcNdStride && p.srcNdStride <= 512));
    const FixpipeRows rows{
        p.nSize, p.mSize, p.srcStride, p.dstStride, p.quantPre, p.unitFlag, {p.ndNum, p.srcNdStride, p.dstNdStride},
        uint64_t(p.deqScalar)};
    FixpipeToRows(dst, src, scales, rows);
}

void FixpipeToRows(const Place& dst, const Local& src, const Place& scales, const FixpipeRows& p)
{
    const int fraction_bits[] = {src.type.fraction_bits, 10, 7, 10, 7, 10, 7};  // by QuantMode_t
    const auto matrices = p.params;
    const bool is_scaled = p.quantPre >= DEQF16, has_table = p.quantPre >= VDEQF16;
    REQUIRE(IsAt(src, TPosition::CO1, 64) && dst.type.fraction_bits == fraction_bits[p.quantPre]);
    REQUIRE(p.quantPre == NoQuant || is_scaled == (src.type.fraction_bits == 0));
    REQUIRE((Is950() || !is_scaled || dst.type.fraction_bits == 10) && has_table == IsAt(scales, TPosition::A1, 32));
    Place halves[] = {dst, dst};
    if (dst.position != TPosition::GM) {
        REQUIRE(Is950() && IsAt(dst, TPosition::VECCALC, 32) && p.nSize * dst.type.bytes % 32 == 0);
        REQUIRE(p.dualDstCtl == 0 || (p.dualDstCtl == 1 && p.mSize % 2 == 0 && p.quantPre == NoQuant));
        for (int half = 0; half < 2; ++half) {
            halves[half].memory = MemoryOf(InBlock(false, p.dualDstCtl ? half : p.subBlockId), TPosition::VECCALC);
        }
    }
    const int64_t half_rows = p.dualDstCtl ? p.mSize / 2 : p.mSize;
    REQUIRE(p.nSize <= 4095 && p.dstStride > 0 && (matrices.ndNum <= 1 || matrices.dstNdStride >= 1));
    REQUIRE(!Is950() || (p.nSize && p.mSize && matrices.ndNum));
    const int64_t src_pitch = matrices.srcNdStride * (Is950() ? 64 : 1024) / 4;
    Issue(PIPE_FIX, [=, atomic = core->atomic] {
        for (int64_t i = 0; i < matrices.ndNum; ++i) {
            for (int64_t n = 0; n < p.nSize; n += 16) {
                const int64_t first = i * src_pitch + Nz(0, n, 16, p.srcStride);
                PassUnitFlags(PIPE_FIX, p.unitFlag, src.address + first * 4, p.mSize * 64);
            }
            ForEach(p.mSize, p.nSize, [&](int64_t m, int64_t n) {
                double value = src.Get(i * src_pitch + Nz(m, n, 16, p.srcStride));
                if (is_scaled) {
                    value = float(value) * ScaleIn(has_table ? uint64_t(scales.Get(n)) : p.deqScalar);
                }
                Combine(atomic, halves[m / half_rows], i * matrices.dstNdStride + m % half_rows * p.dstStride + n, value);
            });
        }
    });
}

}  // namespace AscendC
