"""Compare, Select and Transpose, on the simulator and the host model, against NumPy."""

import operator

import host_model
import numpy as np
import pytest
from support import random_floats

import tilewright.ascend as asc

SYMBOLS = dict(zip(["<", "<=", ">", ">=", "==", "!="], ["lt", "le", "gt", "ge", "eq", "ne"], strict=True))


@pytest.mark.parametrize("target", ["ascend950", "ascend910b"])
def test_their_meaning(target, tmp_path):
    a, b = np.round(random_floats((2, 256), np.float16))
    a[3], b[9] = np.nan, -0.0
    masks = [getattr(operator, name)(a, other) for name in SYMBOLS.values() for other in (b, 1)]
    turned = (np.where(a != 1, a, b) if target == "ascend950" else a).reshape(16, 16).T
    with asc.Builder("calls", target) as k:
        x, y = (k.buffer("ub", np.float16, 256) for _ in range(2))
        bits = k.buffer("bits", np.uint8, 32 * len(masks))
        asc.data_copy(x, k.input("a", np.float16, 256), 256)
        asc.data_copy(y, k.input("b", np.float16, 256), 256)
        for number, symbol in enumerate(SYMBOLS):
            asc.compare(bits[64 * number], x, symbol, y, 256)
            asc.compare(last := bits[64 * number + 32], x, symbol, 1, 256)
        if target == "ascend950":
            asc.where(x, last, x, y, 256)
        asc.transpose(x, x)
        asc.data_copy(k.output("masks", np.uint8, 32 * len(masks)), bits, 32 * len(masks))
        asc.data_copy(k.output("turned", np.float16, 256), x, 256)
    launch, expected = asc.Launch(k.build(), 1), [np.packbits(masks, bitorder="little"), turned.copy()]
    results = [np.zeros_like(each) for each in expected]
    host_model.passes(launch.export(tmp_path, [a, b, *results], expected=expected))
    launch.run(a, b, *results)
    for result, reference in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, reference)


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda mask, x: asc.compare(mask, x, "<", 0, 100), "drop the rest"),
        (lambda mask, x: asc.compare(x, x, "<", 0, 64), "a mask is of uint8"),
        (lambda mask, x: asc.compare(mask, x.view(np.int32), "<", 0, 64), "has no CompareScalar < on int32"),
        (lambda mask, x: asc.where(x, mask, x, x, 64), "static-tensor kernel"),
        (lambda mask, x: asc.transpose(x, x), "has no Transpose on float32"),
    ],
)
def test_what_the_910b_refuses(call, complaint):
    with pytest.raises(asc.KernelError, match=complaint):
        with asc.Builder("calls", "ascend910b") as k:
            call(k.buffer("mask", np.uint8, 32), k.buffer("x", np.float32, 256))
        asc.Launch(k.build(), 1).profile()
