"""The tile language: scalars, control flow, each instruction's meaning, and how a program prints."""

import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import tilewright.ascend as asc
from tilewright.ir.errors import ArgumentError, ArgumentTypeError

EXAMPLES = Path(__file__).parents[2] / "examples"
both_chips = pytest.mark.parametrize("target", ["ascend950", "ascend910b"])


def through_ub(target, body, inputs, dtype, count):
    """Load each input into a buffer, let `body(result, *buffers)` fill a result, and return that."""
    with asc.Builder("kernel", target) as k:
        buffers = [k.buffer("tile", array.dtype, array.size) for array in inputs]
        for number, (buffer, array) in enumerate(zip(buffers, inputs, strict=True)):
            asc.data_copy_pad(buffer, k.input(f"x{number}", array.dtype, array.size), array.nbytes)
        tile = k.buffer("result", dtype, count)
        body(tile, *buffers)
        asc.data_copy_pad(k.output("y", dtype, count), tile, count * np.dtype(dtype).itemsize)
    result = np.zeros(count, dtype)
    asc.Launch(k.build(), 1).run(*inputs, result)
    return result


def test_the_example_runs(capsys):
    runpy.run_path(str(EXAMPLES / "ascend_add.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "Mutex::Lock<PIPE_MTE2>" in printed
    assert "WaitFlag<HardEvent::V_MTE2>" in printed


def test_chips_are_found_in_any_case_and_can_be_derived():
    assert asc.chip("Ascend910B") is asc.ASCEND910B
    small = asc.ASCEND950.derive(vector_cores=56, ub_bytes=1024)
    assert (asc.chip(small).vector_cores, small.ub_bytes, small.cube_cores) == (56, 1024, 32)
    for bad in (
        lambda: asc.chip("ascend310"),
        lambda: small.derive(cores=1),
        lambda: small.derive(ub_bytes=0),
    ):
        with pytest.raises(ArgumentError):
            bad()


def test_scalar_code_computes_what_python_does():
    with asc.Builder("gcds", "ascend950") as k:
        values, scale = k.param("values", length=4), k.param("scale", float)
        gcds, ratio = k.output("gcds", np.int64, 4), k.output("ratio", np.float32, 1)
        with k.loop("i", 4) as i:
            a, b = k.var("a", abs(values[i])), k.var("b", 36)
            with k.while_(b != 0):
                rest = k.let("rest", a % b)
                k.assign(a, b)
                k.assign(b, rest)
            with k.when((values[i] < 0) | ~(a > 1)):
                asc.set_value(gcds[i], -a)
            with k.otherwise():
                asc.set_value(gcds[i], asc.select(a == 36, 0, a))
        asc.set_value(ratio, scale / values[0] + 1)
        asc.flush_scalar_cache(gcds)
    results = np.zeros(4, np.int64), np.zeros(1, np.float32)
    asc.Launch(k.build(), 1, values=[24, -27, 35, 72], scale=0.1).run(*results)
    assert list(results[0]) == [12, -9, -1, 0]
    assert results[1][0] == np.float32(0.1) / np.float32(24) + np.float32(1)


def test_expressions_print_as_c():
    with asc.Builder("kernel", "ascend950") as k:
        a, b = k.var("a"), k.param("b")
        k.let("c", (a + 0) * 1 - (b - 2) // (a * 4) % 3)
        k.let("d", asc.select((a < b) & ((a == 1) | (b != 2)), -(a + b), asc.minimum(a, 5)))
        k.let("e", a / 2 * 1e-6)
    text = str(k.build())
    assert "const int64_t c = a - (tiling.b - 2) / (a * 4) % 3;" in text
    assert "d = a < tiling.b && (a == 1 || tiling.b != 2) ? -(a + tiling.b) : Least<int64_t>(a, 5);" in text
    assert "const float e = static_cast<float>(a) / 2.0f * 1e-06f;" in text


def test_mistakes_in_building_are_explained():
    with asc.Builder("kernel", "ascend950") as k:
        n = k.param("n")
        with k.loop("i", n) as i:
            pass
        with pytest.raises(ArgumentError, match="i is used outside"):
            k.let("j", i + 1)
        with pytest.raises(ArgumentTypeError, match=r"Builder\.when"):
            min(n, 3)
        with pytest.raises(ArgumentError, match="var"):
            k.assign(n, 1)
        with pytest.raises(ArgumentError, match="identifier"):
            k.var("a; b")
        with pytest.raises(ArgumentError, match="already in use"):
            k.param("n")
        with pytest.raises(ArgumentError, match="parameters only"):
            k.buffer("tile", np.float32, k.block_index)
        with pytest.raises(ArgumentTypeError, match="float64"):
            k.buffer("tile", np.float64, 8)
        with pytest.raises(asc.UnsupportedInstructionError, match="L1"):
            k.buffer("tile", np.float32, 8, memory="L1")
        with pytest.raises(ArgumentError, match="follow a when"), k.otherwise():
            pass
        bound = k.var("bound", 3)
        with pytest.raises(ArgumentError, match="own bound"), k.loop("i", bound):
            k.assign(bound, 0)
    with pytest.raises(ArgumentError, match="with Builder"):
        asc.pipe_barrier()


def test_a_launch_checks_its_arguments():
    with asc.Builder("kernel", "ascend950") as k:
        k.output("y", np.float32, k.param("n"))
    program = k.build()
    for blocks, tiling in ((0, {"n": 1}), (1, {}), (1, {"n": 1, "m": 2}), (1, {"n": 2**63})):
        with pytest.raises(ArgumentError):
            asc.Launch(program, blocks, **tiling)
    launch = asc.Launch(program, 1, n=4)
    for arrays in ([], [np.zeros(3, "f4")], [np.zeros(8, "f4")[::2]], [np.frombuffer(bytes(16), "f4")]):
        with pytest.raises(ArgumentError):
            launch.run(*arrays)
    with pytest.raises(ArgumentTypeError):
        launch.run(np.zeros(4))


@both_chips
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_arithmetic(target, dtype):
    a, b = np.random.default_rng(0).uniform(0.5, 2, (2, 77)).astype(dtype)
    wide_a, wide_b = a.astype(np.float64), b.astype(np.float64)
    cases = {
        asc.add: ("b", wide_a + wide_b),
        asc.sub: ("b", wide_a - wide_b),
        asc.mul: ("b", wide_a * wide_b),
        asc.div: ("b", wide_a / wide_b),
        asc.max_: ("b", np.maximum(a, b)),
        asc.min_: ("b", np.minimum(a, b)),
        asc.adds: (1.25, wide_a + 1.25),
        asc.muls: (-3, wide_a * -3),
        asc.maxs: (1, np.maximum(a, 1)),
        asc.mins: (1, np.minimum(a, 1)),
        asc.abs_: (None, a),
        asc.exp: (None, np.exp(wide_a)),
        asc.ln: (None, np.log(wide_a)),
        asc.sqrt: (None, np.sqrt(wide_a)),
    }
    for function, (second, expected) in cases.items():

        def body(result, x, y, function=function, second=second):
            function(result, x, *([] if second is None else [y if second == "b" else second]), 77)

        result = through_ub(target, body, [a, b], dtype, 77)
        np.testing.assert_allclose(result, expected, rtol=2 * np.finfo(dtype).eps)


@both_chips
def test_casts_round_to_even_and_saturate(target):
    def cast(values, source, destination):
        array = np.array(values, source)
        return list(
            through_ub(target, lambda y, x: asc.cast(y, x, array.size), [array], destination, array.size)
        )

    assert cast([2049, 2051, 1e6], np.float32, np.float16) == [2048, 2052, np.inf]
    assert cast([257, 259], np.float32, ml_dtypes.bfloat16) == [256, 260]
    assert cast([0.5, 1.5, 300, -2], np.float16, np.uint8) == [0, 2, 255, 0]


@both_chips
def test_moves_within_ub(target):
    data = np.arange(100, 116, dtype=np.int32)
    spread = through_ub(target, lambda y, x: asc.brcb(y, x, 2), [data], np.int32, 128)
    np.testing.assert_array_equal(spread, np.repeat(data, 8))
    offsets = np.array([8, 0, 0, 52], np.uint32)
    picked = through_ub(target, lambda y, x, t: asc.gather(y, x, t, 4, base=8), [data, offsets], np.int32, 4)
    assert list(picked) == [104, 102, 102, 115]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"src_stride": 4, "right_padding": 1, "padding_value": 9}, [0, 1, 2, *[9] * 5, 4, 5, 6, *[9] * 5]),
        ({"left_padding": 2, "padding_value": 9}, [9, 9, 0, 1, 2, 9, 9, 9, 9, 9, 3, 4, 5]),
        ({"src_stride": 8, "compact": True}, [0, 1, 2, 5, 6, 7]),
        ({"src_stride": -12, "compact": True}, [0, 1, 2, 0, 1, 2]),
    ],
)
def test_rows_are_padded_or_packed(options, expected):
    with asc.Builder("rows", "ascend950") as k:
        x, y = k.input("x", np.int32, 8), k.output("y", np.int32, len(expected))
        tile = k.buffer("tile", np.int32, 16)
        asc.data_copy_pad(tile, x, 12, block_count=2, **options)
        asc.data_copy_pad(y, tile, 4 * len(expected))
    result = np.zeros(len(expected), np.int32)
    asc.Launch(k.build(), 1).run(np.arange(8, dtype=np.int32), result)
    assert list(result) == expected
