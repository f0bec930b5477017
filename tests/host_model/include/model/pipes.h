// Launches, and the order among pipes and among cores.
#pragma once
#include <stdint.h>

enum pipe_t { PIPE_S, PIPE_V, PIPE_M, PIPE_MTE1, PIPE_MTE2, PIPE_MTE3, PIPE_FIX, PIPE_ALL };

extern "C" void* model_last_stream;

namespace model {

struct Work {
    virtual void Run() const = 0;
    virtual ~Work() = default;
};

template <typename Function>
struct WorkOf : Work {
    explicit WorkOf(Function function) : function(function) {}
    void Run() const override { function(); }
    Function function;
};

// Queued work runs as late as the flags, mutexes and barriers allow, so a missing one gives wrong values.
void Queue(pipe_t pipe, Work* work);
template <typename Function>
void Issue(pipe_t pipe, Function function)
{
    Queue(pipe, new WorkOf(function));
}

void RunBlocks(int architecture, const char* qualifiers, uint32_t blocks, const Work& kernel);
void SetFlag(int event, int32_t id);
void WaitFlag(int event, int32_t id);
void Lock(pipe_t pipe, uint8_t id);
void Unlock(pipe_t pipe, uint8_t id);
void Barrier(pipe_t pipe);
void CrossCoreSet(int mode, pipe_t pipe, uint16_t id);
void CrossCoreWait(int mode, pipe_t pipe, uint16_t id);
void SyncAll(bool only_vectors);
bool IsCubeCore();

// What the tests put in place of `kernel<<<blocks, 0, stream>>>(arguments)`, which is not C++.
template <int architecture, typename... Arguments>
void Launch(const char* qualifiers, void (*kernel)(Arguments...), uint32_t blocks, int, void* stream, Arguments... arguments)
{
    model_last_stream = stream;
    RunBlocks(architecture, qualifiers, blocks, WorkOf([=] { kernel(arguments...); }));
}

}  // namespace model

namespace AscendC {

// Only these pairs have flags.
#define EVENT(source, destination) source##_##destination = PIPE_##source * 8 + PIPE_##destination
#define BOTH_WAYS(a, b) EVENT(a, b), EVENT(b, a)
enum class HardEvent {
    BOTH_WAYS(MTE2, V), BOTH_WAYS(MTE3, V), BOTH_WAYS(S, V), BOTH_WAYS(S, MTE2), BOTH_WAYS(S, MTE3),
    BOTH_WAYS(MTE2, MTE3), BOTH_WAYS(MTE2, MTE1), BOTH_WAYS(MTE3, MTE1), BOTH_WAYS(MTE1, M),
    BOTH_WAYS(MTE2, M), BOTH_WAYS(M, FIX), BOTH_WAYS(MTE2, FIX), BOTH_WAYS(MTE1, FIX),
    EVENT(FIX, S), EVENT(M, S), EVENT(FIX, MTE3),
};
#undef BOTH_WAYS
#undef EVENT

void InitSocState();
int64_t GetBlockIdx();
int64_t GetBlockNum();
int64_t GetSubBlockIdx();
int64_t GetSubBlockNum();

template <uint8_t mode, pipe_t pipe>
void CrossCoreSetFlag(uint16_t id) { model::CrossCoreSet(mode, pipe, id); }
template <uint8_t mode, pipe_t pipe>
void CrossCoreWaitFlag(uint16_t id) { model::CrossCoreWait(mode, pipe, id); }
template <bool only_vectors>
void SyncAll() { model::SyncAll(only_vectors); }

template <HardEvent event>
void SetFlag(int32_t id) { model::SetFlag(static_cast<int>(event), id); }
template <HardEvent event>
void WaitFlag(int32_t id) { model::WaitFlag(static_cast<int>(event), id); }
template <pipe_t pipe>
void PipeBarrier() { model::Barrier(pipe); }

struct Mutex {
    template <pipe_t pipe>
    static void Lock(uint8_t id) { model::Lock(pipe, id); }
    template <pipe_t pipe>
    static void Unlock(uint8_t id) { model::Unlock(pipe, id); }
};

}  // namespace AscendC
