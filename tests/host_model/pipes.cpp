// The pipes of a core. One runs only when something waits for it.
#include <cstdlib>
#include <utility>

#include "internal.h"

namespace model {
namespace {

void Await(const Signal& signal, int64_t count, pipe_t raiser)
{
    while (signal.raised < count) {
        Step(*core, raiser);
    }
}

Signal& Flag(int event, int32_t id)
{
    REQUIRE(0 <= id && id < 6);
    REQUIRE(Is950() || !IsCubeCore() || (event / 8 != PIPE_S && event % 8 != PIPE_S));
    return core->flags[event][id];
}

Signal& MutexOf(uint8_t id)
{
    REQUIRE(Is950() && id < 28);
    return core->mutexes[id];
}

}  // namespace

void CheckPipesAtExit()
{
    for (const auto& queue : core->queues) {
        REQUIRE(queue.empty());
    }
    for (const auto& event : core->flags) {
        for (const Signal& flag : event) {
            REQUIRE(flag.raised == flag.taken);
        }
    }
    for (const Signal& mutex : core->mutexes) {
        REQUIRE(mutex.holder == PIPE_ALL);
    }
    for (const bool is_set : core->unit_flags) {
        REQUIRE(!is_set);
    }
    REQUIRE(core->dirty_bytes.empty() && core->atomic == Atomic::NONE);
}

void Step(Core& owner, pipe_t pipe)
{
    if (owner.queues[pipe].empty() || owner.is_running[pipe]) {
        return Yield();
    }
    Core* const caller = std::exchange(core, &owner);
    owner.is_running[pipe] = true;
    owner.queues[pipe].front()->Run();
    delete owner.queues[pipe].front();
    owner.queues[pipe].pop_front();
    owner.is_running[pipe] = false;
    core = caller;
    NoteProgress();
}

void Queue(pipe_t pipe, Work* work)
{
    const bool is_of_cube = pipe == PIPE_M || pipe == PIPE_MTE1 || pipe == PIPE_FIX;
    REQUIRE(core->is_initialised && (core->is_cube ? pipe != PIPE_V : !is_of_cube));
    core->queues[pipe].push_back(work);
    NoteProgress();
    if (pipe == PIPE_S) {
        Step(*core, pipe);
    }
}

// Mmad waits for a fractal's flag to be clear, and Fixpipe for it to be set. Mode 3 then flips it.
void PassUnitFlags(pipe_t pipe, uint8_t mode, int64_t address, int64_t size)
{
    REQUIRE(mode == 0 || mode == 2 || mode == 3);
    for (int64_t fractal = address / 1024; mode && fractal * 1024 < address + size; ++fractal) {
        REQUIRE(fractal < 256);
        while (core->unit_flags[fractal] == (pipe == PIPE_M)) {
            Step(*core, pipe == PIPE_M ? PIPE_FIX : PIPE_M);
        }
        core->unit_flags[fractal] ^= mode == 3;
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
        while (!core->queues[drained].empty()) {
            Step(*core, drained);
        }
    }
}

}  // namespace model

void AscendC::InitSocState() { model::core->is_initialised = true; }
