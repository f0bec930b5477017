// The cores of a launch, and the flags between them.
//
// Blocks run one after another unless the kernel asks for all at once. Each core that runs has a thread, and
// the threads take turns: one goes on until it needs an instruction that another has not yet issued.
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <thread>

#include "internal.h"

namespace model {

thread_local Core* core;

namespace {

constexpr int ALL_CORES = -1;  // SyncAll, as a mode

// What a kernel's qualifiers say.
struct Block {
    int cubes, vectors;
    bool has_cross_core_flags, all_run_at_once;
};

int architecture;
Block block_shape;
int64_t block_count;
std::deque<Core> cores;

std::mutex baton;
std::condition_variable_any baton_passed;
std::deque<std::thread::id> turns;
size_t idle_turns;

void AwaitTurn()
{
    baton_passed.wait(baton, [] { return turns.front() == std::this_thread::get_id(); });
}

void RunCore(Core& own, const Work& kernel)
{
    const std::lock_guard lock(baton);
    AwaitTurn();
    core = &own;
    kernel.Run();
    CheckPipesAtExit();
    turns.pop_front();
    NoteProgress();
    baton_passed.notify_all();
}

// Calls `visit` with each core whose set the waiter needs, and that core's count of them.
template <typename Visit>
void ForEachSender(const Core& waiter, int mode, int id, Visit visit)
{
    for (Core& other : cores) {
        const bool is_beside = other.block == waiter.block, is_alike = other.is_cube == waiter.is_cube;
        const bool is_paired = !waiter.is_cube || other.sub_block == id / 16;
        if (mode == ALL_CORES || (mode == 0 && is_alike) ||
            (is_beside && (mode == 1 ? is_alike && !other.is_cube : mode && !is_alike && (mode == 2 || is_paired)))) {
            visit(other, other.counters[{mode, mode == 4 ? id % 16 + 16 * waiter.sub_block : id}]);
        }
    }
}

// A core may only have counted flags that were all taken.
void CheckCountersAtExit()
{
    for (const Core& sender : cores) {
        for (const auto& [key, counter] : std::map(sender.counters)) {
            const auto [mode, id] = key;
            for (Core& waiter : cores) {
                const int own_id = mode == 4 ? id % 16 + 16 * sender.sub_block : id;
                ForEachSender(waiter, mode, own_id, [&, mode = mode](const Core& other, const Counter& sent) {
                    const int64_t taken = waiter.counters[{mode, own_id}].taken;
                    REQUIRE(&other != &sender || sent.raised == taken);
                });
            }
        }
    }
}

void RunTogether(const Work& kernel)
{
    std::vector<std::thread> threads;
    {
        const std::lock_guard lock(baton);
        for (Core& each : cores) {
            turns.push_back(threads.emplace_back(RunCore, std::ref(each), std::cref(kernel)).get_id());
        }
    }
    for (std::thread& thread : threads) {
        thread.join();
    }
    CheckCountersAtExit();
    cores.clear();
}

void CheckFlag(int mode, pipe_t pipe, uint16_t id)
{
    REQUIRE(block_shape.has_cross_core_flags && (mode == 0 ? block_shape.all_run_at_once : block_shape.vectors == 2));
    REQUIRE((mode == 4 && core->is_cube ? id % 16 : id) <= 10 && id < 32);
    REQUIRE(Is950() ? !core->is_cube || pipe != PIPE_MTE3 : mode != 4);
}

void Raise(int mode, pipe_t pipe, int id)
{
    Counter& counter = core->counters[{mode, id}];
    counter.issued.push_back(pipe);
    Issue(pipe, [&counter] { ++counter.raised; });
}

void Take(int mode, pipe_t pipe, int id)
{
    Issue(pipe, [=] {
        int64_t& taken = core->counters[{mode, id}].taken;
        ForEachSender(*core, mode, id, [&](Core& sender, const Counter& sent) {
            while (sent.raised <= taken) {
                int64_t(sent.issued.size()) > sent.raised ? Step(sender, sent.issued[sent.raised]) : Yield();
            }
            REQUIRE(sent.raised - taken <= 15);
        });
        ++taken;
    });
}

}  // namespace

void Fail(const char* what, const char* file, int line)
{
    std::fprintf(stderr, "host model, block %ld: %s fails at %s:%d\n", core ? long(core->block) : -1, what, file, line);
    std::_Exit(3);
}

bool Is950() { return architecture == 3510; }
bool IsCubeCore() { return core->is_cube; }
void NoteProgress() { idle_turns = 0; }

void Yield()
{
    const bool is_deadlock = ++idle_turns > turns.size();
    REQUIRE(!is_deadlock);
    turns.push_back(turns.front());
    turns.pop_front();
    baton_passed.notify_all();
    AwaitTurn();
}

Core& InBlock(bool is_cube, int sub_block)
{
    for (Core& other : cores) {
        if (other.block == core->block && other.is_cube == is_cube && other.sub_block == sub_block) {
            return other;
        }
    }
    Fail("a block with that kind of core", __FILE__, __LINE__);
}

void RunBlocks(int npu_arch, const char* qualifiers, uint32_t blocks, const Work& kernel)
{
    const bool is_cube = std::strstr(qualifiers, "__cube__");
    const char* mix = std::strstr(qualifiers, "__mix__");
    Block block{is_cube, !is_cube, mix != nullptr, std::strstr(qualifiers, "__schedmode__(1)") != nullptr};
    REQUIRE(!mix || std::sscanf(mix, "__mix__(%d, %d)", &block.cubes, &block.vectors) == 2);
    architecture = npu_arch;
    block_shape = block;
    block_count = blocks;
    const uint32_t at_once = (Is950() ? 36 : 24) * (block.cubes ? 1 : 2);
    REQUIRE(1 <= blocks && blocks <= (block.all_run_at_once ? at_once : 65535));
    BeginLaunch();
    const int size = block.cubes + block.vectors;
    for (int64_t number = 0; number < block_count * size; ++number) {
        const int place = int(number % size);
        Core& added = cores.emplace_back();
        added.block = number / size;
        added.number = number;
        added.is_cube = place < block.cubes;
        added.sub_block = std::max(0, place - block.cubes);
        if (number + 1 == block_count * size || (place + 1 == size && !block.all_run_at_once)) {
            RunTogether(kernel);
        }
    }
}

void CrossCoreSet(int mode, pipe_t pipe, uint16_t id)
{
    CheckFlag(mode, pipe, id);
    REQUIRE(pipe != PIPE_S || mode == 4);
    Raise(mode, pipe, id);
}

// A2 ignores the pipe, and issues nothing more until the wait is over.
void CrossCoreWait(int mode, pipe_t pipe, uint16_t id)
{
    CheckFlag(mode, pipe, id);
    Take(mode, Is950() ? pipe : PIPE_S, id);
}

void SyncAll(bool only_vectors)
{
    REQUIRE(block_shape.all_run_at_once && block_shape.vectors && only_vectors == !block_shape.cubes);
    Barrier(PIPE_ALL);
    Raise(ALL_CORES, PIPE_S, 0);
    Take(ALL_CORES, PIPE_S, 0);
}

}  // namespace model

namespace AscendC {

int64_t GetSubBlockNum() { return model::core->is_cube ? 1 : model::block_shape.vectors; }
int64_t GetSubBlockIdx() { return model::core->sub_block; }
int64_t GetBlockIdx() { return model::core->block * GetSubBlockNum() + GetSubBlockIdx(); }
int64_t GetBlockNum() { return model::block_count; }

}  // namespace AscendC
