"""A whole program is one native call."""

import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from support import assert_close, random_floats, run_python

import tilewright as tw


def layers(x, weights, scale):
    for weight in weights:
        x = np.tanh(x @ weight * scale)
        x = x - x.mean(0)
    return x


def model(depth, rows=24, seed=0):
    weights = [random_floats((16, 16), np.float64, layer) / 4 for layer in range(depth)]
    return random_floats((rows, 16), np.float64, seed), weights, 0.9


def test_python_does_nothing_between_kernels():
    def native_calls(depth):
        x, (weight,), scale = model(1)
        fused, calls = tw.fuse(lambda x, weight: layers(x, [weight] * depth, scale)), []
        assert len(tw.plan(fused, x, weight).kernels) >= 2 * depth
        for _ in range(2):
            assert_close(fused(x, weight), layers(x, [weight] * depth, scale))
        sys.setprofile(lambda frame, event, function: calls.append(event))
        try:
            fused(x, weight)
        finally:
            sys.setprofile(None)
        return len(calls)

    assert native_calls(12) == native_calls(2)


def test_temporaries_are_not_allocated_for_each_call():
    fused, arguments = tw.fuse(lambda *arguments: layers(*arguments).max()), model(3, rows=10_000)
    fused(*arguments)
    tracemalloc.start()
    try:
        fused(*arguments)
        assert tracemalloc.get_traced_memory()[1] < arguments[0].nbytes // 10
    finally:
        tracemalloc.stop()


def test_more_arguments_than_one_kernel_may_have():
    pieces = [np.full(2, n, np.float32) for n in range(2100)]
    np.testing.assert_array_equal(tw.fuse(np.concatenate)(pieces), np.concatenate(pieces))


def test_each_calling_thread_has_its_own_temporaries():
    fused, models = tw.fuse(layers), [model(4, rows=500, seed=seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as executor:
        results = list(executor.map(lambda arguments: fused(*arguments), models * 10))
    for result, arguments in zip(results, models * 10, strict=True):
        assert_close(result, layers(*arguments))


def test_signals_are_handled_between_the_kernels_of_a_long_program():
    """A handler that raises ends the program, and one that runs another leaves its temporaries alone."""
    code = """
    import signal, numpy as np, tilewright as tw

    def chain(x, count):
        for _ in range(count):
            x = x @ turn
        return x

    turn = np.eye(600, dtype=np.float32)[::-1].copy()
    x = np.random.default_rng(0).random(turn.shape, np.float32)
    long, short = tw.fuse(lambda x: chain(x, 200)), tw.fuse(lambda x: chain(x, 4))
    out = long(x, out=np.empty_like(x))
    short(x)
    unfinished = []

    def meddle(*_):
        unfinished.append(not out.any())
        short(-x)

    def interrupt(*_):
        raise KeyboardInterrupt

    for handler in (meddle, interrupt):
        out[...] = 0
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        try:
            print((long(x, out=out) == x).all(), unfinished)
        except KeyboardInterrupt:
            print(out.any())
    """
    assert run_python(code, TILEWRIGHT_NUM_THREADS=1) == "True [True]\nFalse"
