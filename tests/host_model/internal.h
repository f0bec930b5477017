// What the model's own files share.
#pragma once
#include <cfloat>
#include <cmath>
#include <cstring>
#include <vector>

#include "kernel_operator.h"

#define REQUIRE(condition) ((condition) ? void() : model::Fail(#condition, __FILE__, __LINE__))

namespace model {

using AscendC::TPosition;

[[noreturn]] void Fail(const char* what, const char* file, int line);

bool Is950();
void ResetMemory();
bool IsInUb(const void* address, int64_t size);
bool HasDirtyScalars();
void PassUnitFlags(pipe_t pipe, uint8_t mode, int64_t address, int64_t size);
bool IsCubeCore();

inline int64_t RoundUp(int64_t value, int64_t multiple)
{
    return (value + multiple - 1) / multiple * multiple;
}

inline bool IsAt(const Place& place, TPosition position, int64_t alignment_bytes)
{
    return place.position == position && place.address % alignment_bytes == 0;
}

inline void Move(const Place& dst, int64_t dst_index, const Place& src, int64_t src_index)
{
    std::memmove(dst.Element(dst_index), src.Element(src_index), dst.type.bytes);
}

double Round(double value, AscendC::RoundMode mode);
double Saturated(double value, Type integer);
float Identity(AscendC::ReduceType type);
float ReduceTree(std::vector<float> lanes, AscendC::ReduceType type);  // adjacent pairs first

// Unlike C's, these give NaN if either operand is, and take -0 to be less than +0.
inline double Max(double a, double b) { return std::isnan(a) || a > b || (a == b && std::signbit(b)) ? a : b; }
inline double Min(double a, double b) { return -Max(-a, -b); }

// The 950's Div, Sqrt, Exp and Ln take a subnormal operand or result for zero.
inline double Flushed(double value, double least = FLT_MIN)
{
    return std::fabs(value) < least ? std::copysign(0.0, value) : value;
}

}  // namespace model
