"""The thread pool and the launcher, in the situations that break native code."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import EXHAUSTIVE, random_floats, run_python

import tilewright as tw
from tilewright.cpu import host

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


@pytest.mark.parametrize("imported_by", ["parent", pytest.param("child", marks=on_linux)])
def test_fork_after_only_pytorch_has_used_its_threads(imported_by):
    code = f"""
    import os, signal, torch
    {"import tilewright" * (imported_by == "parent")}
    torch.set_num_threads(2)
    x = torch.rand(600, 700)
    expected = torch.softmax(x, -1).numpy()
    if (child := os.fork()) == 0:
        signal.alarm(30)
        import tilewright as tw
        os._exit(int(abs(tw.softmax(x).numpy() - expected).max() > 1e-6))
    print(os.waitpid(child, 0)[1])
    """
    assert run_python(code, TILEWRIGHT_NUM_THREADS=2) == "0"


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy], ids=["own pool", "OpenMP"])
def test_every_thread_treats_subnormals_as_the_caller_does(wrap, set_threads):
    set_threads(3)
    x, shrink = np.full(1 << 22, 1e-30, np.float32), tw.fuse(lambda x: x * 1e-10)

    def distinct_bits(function):
        results = [np.asarray(function(wrap(x))).view(np.uint32) for _ in range(10)]
        return {int(bits) for result in results for bits in (result.min(), result.max())}

    kept = distinct_bits(shrink)
    try:
        assert torch.set_flush_denormal(True)
        flushed = distinct_bits(shrink)
    finally:
        torch.set_flush_denormal(False)
    assert flushed == {0}
    # PyTorch's own threads are left as they were found.
    assert distinct_bits(lambda x: x * 1e-10) == distinct_bits(shrink) == kept == {71362}


@on_linux
@pytest.mark.parametrize(
    ("variable", "value", "first_import"),
    [("OMP_PROC_BIND", "CLOSE", "torch"), ("OMP_PLACES", "threads", "tilewright")],
)
def test_workers_use_every_core_when_openmp_binds_the_caller(variable, value, first_import):
    code = f"""
    import os, numpy as np
    cores = os.sched_getaffinity(0)
    import {first_import}
    if "{first_import}" == "tilewright":
        tilewright.softmax(np.ones(3))
    import torch, tilewright as tw
    before = set(os.listdir("/proc/self/task"))
    tw.softmax(np.ones((4000, 700)))
    workers = set(os.listdir("/proc/self/task")) - before
    print(tw.get_num_threads(), all(os.sched_getaffinity(int(worker)) == cores for worker in workers))
    """
    unset = {"TILEWRIGHT_NUM_THREADS": "", "OMP_NUM_THREADS": ""}
    unbound = run_python("import tilewright as tw; print(tw.get_num_threads())", **unset)
    assert run_python(code, **unset, **{variable: value}) == f"{unbound} True"


@pytest.mark.parametrize(
    ("ours", "theirs", "count"),
    [("", "1", 1), ("", " 3,2", 3), ("", "64", 8), ("", "0", 8), ("", "all", 8), ("5", "1", 5)],
)
def test_omp_num_threads_limits_the_default(monkeypatch, ours, theirs, count):
    monkeypatch.setenv("TILEWRIGHT_NUM_THREADS", ours)
    monkeypatch.setenv("OMP_NUM_THREADS", theirs)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setattr(host, "cgroup_quotas", lambda *paths: [])
    assert host.default_thread_count() == count


@on_linux
def test_pytorchs_thread_count_holds_on_a_new_thread():
    code = """
    import torch
    torch.set_num_threads(1)
    tensor = torch.from_numpy(x)
    def count_new_threads():
        before = native_threads()
        tw.softmax(tensor)
        print(native_threads() - before)
    threading.Thread(target=count_new_threads).start()
    """
    assert run_python(PRELUDE + code, TILEWRIGHT_NUM_THREADS=4, OMP_NUM_THREADS=4) == "0"


def test_windows_gets_a_message():
    code = """
    import os, sys, numpy
    del os.register_at_fork, os.fork
    sys.platform = "win32"
    try:
        import tilewright
    except ImportError as error:
        print(error)
    """
    assert "WSL" in run_python(code)


@on_linux
def test_memory_levels_off_over_many_compilations(tmp_path):
    code = """
    import gc, itertools
    from tilewright.cpu.jit import code_cache, llvm
    code_cache.MAX_LOADED = llvm._LOADS_PER_JIT = 2
    chains = itertools.product([np.negative, np.abs, np.sqrt, np.floor, np.rint], repeat=3)
    def resident_bytes_after(count):
        for f, g, h in itertools.islice(chains, count):
            tw.fuse(lambda v: f(g(h(v) + v) + v))(x[0])
            gc.collect()
        return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    before = resident_bytes_after(10)
    print((resident_bytes_after(30) - before) // 30)
    """
    assert int(run_python(PRELUDE + code, TILEWRIGHT_CACHE_DIR=tmp_path)) < 60_000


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
    assert list(host.cgroup_quotas(tmp_path / "self", tmp_path)) == quotas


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
    monkeypatch.setattr("tilewright.cpu.runtime.late.Record.greatest", lambda record, sizes: 2**54)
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
    tw.compiler.cache.MAX_ENTRIES = {max_plans}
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
