// What the model's own files share.
#pragma once
#include <cfloat>
#include <cmath>
#include <cstring>
#include <deque>
#include <map>
#include <vector>

#include "kernel_operator.h"

#define REQUIRE(condition) ((condition) ? void() : model::Fail(#condition, __FILE__, __LINE__))

namespace model {

using AscendC::TPosition;

[[noreturn]] void Fail(const char* what, const char* file, int line);

// A flag or a mutex.
struct Signal {
    int64_t issued = 0, raised = 0, taken = 0;
    pipe_t raiser = PIPE_S;
    pipe_t holder = PIPE_ALL;  // of a mutex, in program order
};

// A cross-core flag, as the core that sets it and as the one that waits for it count.
struct Counter {
    std::vector<pipe_t> issued;
    int64_t raised = 0, taken = 0;
};

enum class Atomic { NONE, ADD, MAX, MIN };

struct Core {
    int64_t block, number;  // the number is unique in the launch
    bool is_cube;
    int sub_block;
    std::deque<Work*> queues[PIPE_ALL];
    bool is_running[PIPE_ALL] = {};
    Signal flags[64][6];  // static-tensor kernels may use ids 0 to 5
    Signal mutexes[28];
    std::map<std::pair<int, int>, Counter> counters;  // by mode and id
    bool unit_flags[256] = {};                              // of L0C's fractals
    bool is_initialised = false, is_hf32 = false;
    Atomic atomic = Atomic::NONE;  // like HF32, an instruction takes it as it is issued
    std::vector<uint8_t> memories[6];  // by TPosition
    std::map<uint8_t*, uint8_t> dirty_bytes;
};

// The core whose instruction is being issued or run.
extern thread_local Core* core;

bool Is950();
Core& InBlock(bool is_cube, int sub_block = 0);
void Step(Core& owner, pipe_t pipe);  // runs its next instruction, or else lets another core issue some
void CheckPipesAtExit();
void NoteProgress();
void Yield();
void BeginLaunch();
uint8_t* MemoryOf(Core& owner, TPosition position);
bool IsInUb(const void* address, int64_t size);
void PassUnitFlags(pipe_t pipe, uint8_t mode, int64_t address, int64_t size);
void Combine(Atomic atomic, const Place& dst, int64_t index, double value);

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
bool Holds(double a, AscendC::CMPMODE mode, double b);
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
