"""The thread pool and the launcher, in the situations that break native code."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import EXHAUSTIVE, random_floats, run_python

import tilewright as tw
from tilewright.cpu.host import cgroup_quotas

PRELUDE = """
    import os, signal, threading, time, numpy as np, tilewright as tw
    x = np.random.default_rng(0).random((600, 700), np.float32)
    def native_threads():
        return len(os.listdir("/proc/self/task"))
"""
on_linux = pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="only on Linux, as it reads /proc")


def test_concurrent_callers(set_threads):
    set_threads(3)
    arrays = [random_floats((200 + seed, 300), np.float32, seed) for seed in range(6)]

    def work(x):
        return tw.softmax(x).tobytes(), tw.contiguous(x.T).tobytes(), tw.matmul(x, x.T).tobytes()

    with ThreadPoolExecutor(6) as executor:
        results = list(executor.map(work, arrays * 20))
    assert results == [work(x) for x in arrays] * 20


@pytest.mark.parametrize("wrap", ["np.asarray", "__import__('torch').from_numpy"], ids=["own pool", "OpenMP"])
def test_fork_after_use(wrap):
    code = f"""
    x = {wrap}(x)
    expected = np.asarray(tw.softmax(x)).tobytes()
    if (child := os.fork()) == 0:
        signal.alarm(60)
        tw.log_softmax(x)
        os._exit(np.asarray(tw.softmax(x)).tobytes() != expected)
    print(os.waitpid(child, 0)[1], np.asarray(tw.softmax(x)).tobytes() == expected)
    """
    assert run_python(PRELUDE + code, TILEWRIGHT_NUM_THREADS=3) == "0 True"


@on_linux
def test_workers_start_on_demand_and_sleep_when_idle():
    code = """
    before = native_threads()
    tw.softmax(x[:2])
    small = native_threads() - before
    tw.softmax(x)
    time.sleep(0.1)
    start = time.process_time()
    time.sleep(0.3)
    print(small, native_threads() - before, time.process_time() - start < 0.03)
    """
    assert run_python(PRELUDE + code, TILEWRIGHT_NUM_THREADS=4, OPENBLAS_NUM_THREADS=1) == "0 3 True"


@on_linux
def test_one_allowed_core_means_one_thread():
    code = """
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    before = native_threads()
    tw.softmax(x)
    print(tw.get_num_threads(), native_threads() - before)
    """
    assert run_python(PRELUDE + code, TILEWRIGHT_NUM_THREADS="") == "1 0"


@pytest.mark.parametrize(
    ("membership", "files", "quotas"),
    [
        (
            "0::/a/b",
            {"a/b/cpu.max": "max 100000", "a/cpu.max": "150000 100000", "cpu.max": "800000 100000"},
            [2, 8],
        ),
        (
            "3:memory:/a\n2:cpu,cpuacct:/x",
            {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"},
            [1],
        ),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_cgroup_quotas(tmp_path, membership, files, quotas):
    for name, text in {"self": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(cgroup_quotas(tmp_path / "self", tmp_path)) == quotas


def test_ctrl_c_arrives_between_kernels_and_leaves_the_pool_usable():
    code = """
    expected = tw.softmax(x)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for _ in range(5):
        try:
            threading.Timer(0.01, os.kill, [os.getpid(), signal.SIGINT]).start()
            while True:
                tw.softmax(x)
        except KeyboardInterrupt:
            print((tw.softmax(x) == expected).all())
    """
    assert run_python(PRELUDE + code, TILEWRIGHT_NUM_THREADS=3).split() == ["True"] * 5


def test_the_interpreter_exits_while_a_kernel_runs():
    code = """
    def forever():
        while True:
            tw.softmax(x)
    tw.softmax(x)
    threading.Thread(target=forever, daemon=True).start()
    time.sleep(0.05)
    print("leaving")
    """
    assert run_python(PRELUDE + code, TILEWRIGHT_NUM_THREADS=3) == "leaving"


def test_a_result_too_large_for_memory():
    with pytest.raises(tw.AllocationError, match="out of memory"):
        tw.broadcast_to(np.ones(1), (2**57,))


def test_a_workspace_too_large_for_memory_is_refused_before_any_write(monkeypatch):
    x, out = np.ones((4, 100), np.float32), np.zeros((4, 100), np.float32)
    monkeypatch.setattr("tilewright.cpu.kernels.kernel.round_up", lambda size_bytes, multiple: 2**54)
    with pytest.raises(tw.AllocationError, match="workspace"):
        tw.plan(tw.softmax, x)(x, out=out)
    assert not out.any()
    monkeypatch.undo()
    assert tw.softmax(x, out=out).all()


@on_linux
def test_memory_is_bounded_over_many_shapes_and_discarded_functions():
    shapes, max_plans = (10_000, 1024) if EXHAUSTIVE else (400, 32)
    code = f"""
    import gc
    tw.api.dispatch.MAX_PLANS_PER_OPERATOR = {max_plans}
    def held():
        gc.collect()
        resident_pages = int(open("/proc/self/statm").read().split()[1])
        return len(gc.get_objects()), resident_pages * os.sysconf("SC_PAGE_SIZE")
    def churn(first, count):
        for n in range(first, first + count):
            tw.softmax(x[: 1 + n % 20, : 40 + n // 20])
            if n % 10 == 0:
                weight = np.ones(250_000, np.float32)
                tw.fuse(lambda v: v * weight + n)(weight)
    churn(0, {max_plans})
    before = held()
    churn({max_plans}, {shapes})
    print(*(now - then for now, then in zip(held(), before)))
    """
    more_objects, more_bytes = map(int, run_python(PRELUDE + code).split())
    assert more_objects < 2000
    assert more_bytes < 20 << 20


def test_code_that_is_evicted_stays_alive_for_the_plans_that_use_it(monkeypatch):
    monkeypatch.setattr("tilewright.cpu.jit.code_cache.MAX_LOADED", 0)
    monkeypatch.setattr("tilewright.cpu.jit.llvm._LOADS_PER_JIT", 1)
    monkeypatch.setattr("tilewright.cpu.jit.code_cache._loaded", type(tw.cpu.jit.code_cache._loaded)())
    x, kept = np.ones(50, np.float32), tw.fuse(lambda x: x + 1)
    kept(x)
    for _ in range(5):
        assert tw.fuse(lambda x: x * 3)(x)[0] == 3
    assert (kept(x) == 2).all()


@pytest.mark.parametrize("count", [0, -1, 10**6, 1.5, "2"])
def test_bad_thread_counts(count):
    with pytest.raises(tw.Error, match="number of threads"):
        tw.set_num_threads(count)


@pytest.mark.parametrize("variable", ["TILEWRIGHT_NUM_THREADS", "TILEWRIGHT_ISA"])
def test_a_bad_environment_variable_is_named(variable):
    code = """
    try:
        tw.softmax(x)
    except tw.Error as error:
        print(error)
    """
    assert run_python(PRELUDE + code, **{variable: "many"}).startswith(f"{variable}='many'")
