// Blocks run one after another. Within a block, a pipe runs only when something waits for it.
#include <cstdio>
#include <cstdlib>
#include <deque>

#include "internal.h"

namespace model {
namespace {

// A flag or a mutex.
struct Signal {
    int64_t issued = 0, raised = 0, taken = 0;
    pipe_t raiser = PIPE_S;
    pipe_t holder = PIPE_ALL;  // of a mutex, in program order
};

struct Core {
    std::deque<Work*> queues[PIPE_ALL];
    bool is_running[PIPE_ALL] = {};
    Signal flags[64][6];  // static-tensor kernels may use ids 0 to 5
    Signal mutexes[28];
    bool unit_flags[256] = {};  // of L0C's fractals
    bool is_initialised = false;
};

Core core;
int architecture;
int64_t block_index, block_count;

void Step(pipe_t pipe)
{
    const bool is_deadlock = core.queues[pipe].empty() || core.is_running[pipe];
    REQUIRE(!is_deadlock);
    core.is_running[pipe] = true;
    core.queues[pipe].front()->Run();
    delete core.queues[pipe].front();
    core.queues[pipe].pop_front();
    core.is_running[pipe] = false;
}

void Await(const Signal& signal, int64_t count, pipe_t raiser)
{
    while (signal.raised < count) {
        Step(raiser);
    }
}

Signal& Flag(int event, int32_t id)
{
    REQUIRE(0 <= id && id < 6);
    REQUIRE(Is950() || !IsCubeCore() || (event / 8 != PIPE_S && event % 8 != PIPE_S));
    return core.flags[event][id];
}

Signal& MutexOf(uint8_t id)
{
    REQUIRE(Is950() && id < 28);
    return core.mutexes[id];
}

void CheckExit()
{
    for (const auto& queue : core.queues) {
        REQUIRE(queue.empty());
    }
    for (const auto& event : core.flags) {
        for (const Signal& flag : event) {
            REQUIRE(flag.raised == flag.taken);
        }
    }
    for (const Signal& mutex : core.mutexes) {
        REQUIRE(mutex.holder == PIPE_ALL);
    }
    for (const bool is_set : core.unit_flags) {
        REQUIRE(!is_set);
    }
    REQUIRE(!HasDirtyScalars());
}

}  // namespace

void Fail(const char* what, const char* file, int line)
{
    std::fprintf(stderr, "host model, block %ld: %s fails at %s:%d\n", long(block_index), what, file, line);
    std::_Exit(3);
}

bool Is950() { return architecture == 3510; }

void Queue(pipe_t pipe, Work* work)
{
    REQUIRE(core.is_initialised);
    core.queues[pipe].push_back(work);
    if (pipe == PIPE_S) {
        Step(pipe);
    }
}

void RunBlocks(int npu_arch, uint32_t blocks, const Work& kernel)
{
    REQUIRE(1 <= blocks && blocks <= 65535);
    architecture = npu_arch;
    block_count = blocks;
    for (block_index = 0; block_index < block_count; ++block_index) {
        core = Core();
        ResetMemory();
        kernel.Run();
        CheckExit();
    }
}

// Mmad waits for a fractal's flag to be clear, and Fixpipe for it to be set. Mode 3 then flips it.
void PassUnitFlags(pipe_t pipe, uint8_t mode, int64_t address, int64_t size)
{
    REQUIRE(mode == 0 || mode == 2 || mode == 3);
    for (int64_t fractal = address / 1024; mode && fractal * 1024 < address + size; ++fractal) {
        REQUIRE(fractal < 256);
        while (core.unit_flags[fractal] == (pipe == PIPE_M)) {
            Step(pipe == PIPE_M ? PIPE_FIX : PIPE_M);
        }
        core.unit_flags[fractal] ^= mode == 3;
    }
}

void SetFlag(int event, int32_t id)
{
    Issue(pipe_t(event / 8), [&flag = Flag(event, id)] {
        REQUIRE(flag.raised == flag.taken);  // a flag is one bit
        ++flag.raised;
    });
}

void WaitFlag(int event, int32_t id)
{
    Issue(pipe_t(event % 8), [&flag = Flag(event, id), event] {
        Await(flag, flag.taken + 1, pipe_t(event / 8));
        ++flag.taken;
    });
}

void Lock(pipe_t pipe, uint8_t id)
{
    Signal& mutex = MutexOf(id);
    REQUIRE(mutex.holder == PIPE_ALL);
    mutex.holder = pipe;
    Issue(pipe, [&mutex, unlocks = mutex.issued, last = mutex.raiser] { Await(mutex, unlocks, last); });
}

void Unlock(pipe_t pipe, uint8_t id)
{
    Signal& mutex = MutexOf(id);
    REQUIRE(mutex.holder == pipe);
    mutex.holder = PIPE_ALL;
    mutex.raiser = pipe;
    ++mutex.issued;
    Issue(pipe, [&mutex] { ++mutex.raised; });
}

// Draining the stores first exposes a read that does not wait for its data. Draining the loads first exposes
// a write that does not wait for the last reader. A pipe keeps its own order here, so its barrier does
// nothing.
void Barrier(pipe_t pipe)
{
    static const bool loads_first = std::getenv("MODEL_LOADS_FIRST") != nullptr;
    static const pipe_t order[] = {PIPE_MTE3, PIPE_FIX, PIPE_V, PIPE_M, PIPE_MTE1, PIPE_MTE2};
    REQUIRE(pipe != PIPE_S);
    for (int i = 0; i < 6 && pipe == PIPE_ALL; ++i) {
        const pipe_t drained = order[loads_first ? 5 - i : i];
        while (!core.queues[drained].empty()) {
            Step(drained);
        }
    }
}

}  // namespace model

namespace AscendC {

void InitSocState() { model::core.is_initialised = true; }
int64_t GetBlockIdx() { return model::block_index; }
int64_t GetBlockNum() { return model::block_count; }

}  // namespace AscendC
