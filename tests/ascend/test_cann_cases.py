"""The cases of Huawei's benchmark, if TILEWRIGHT_CASES has them: each plans, and a reduced copy is right."""

import math
import os
import runpy
from functools import cache
from itertools import groupby, product
from pathlib import Path

import numpy as np
import pytest
from support import assert_close, outside_cases, random_floats, sample

import tilewright as tw
from tilewright import ascend as asc

TARGETS = ("ascend950", "ascend910b")
ATTENTION = ("mha", "gqa")
MOST_ELEMENTS = 30_000
BY_OPERATOR = [list(cases) for _, cases in groupby(outside_cases("cann_bench"), lambda case: case["op"])]
CASES = [each for cases in BY_OPERATOR for each in sample(product(cases, TARGETS), 2)]


@cache
def formulas():
    return runpy.run_path(str(Path(os.environ["TILEWRIGHT_CASES"], "cann_bench.py")))["formula"]


def capped(shapes, cap):
    """Extents above the cap keep their order and their parity."""
    large = sorted({n for shape in shapes for n in shape if n > cap})
    smaller = {n: min(n, cap + 2 * rank + (n - cap) % 2) for rank, n in enumerate(large)}
    return [[smaller.get(n, n) for n in shape] for shape in shapes]


def reduced_shapes(case):
    full = [each[0] for each in case["inputs"] if each]
    candidates = (capped(full, round(1.2**power)) for power in range(56, 3, -1))
    shapes = next(each for each in candidates if max(map(math.prod, each)) <= MOST_ELEMENTS)
    first, *others = shapes
    match case["op"]:  # some extents go together
        case "group_norm":
            first[1] = case["attrs"]["num_groups"] * min(3, full[0][1] // case["attrs"]["num_groups"])
            others = [[first[1]]] * 2
        case "apply_rotary_pos_emb":
            first[-1] = others[0][-1] = 2 * others[1][-1]
        case "dequant_swiglu_quant" if len(case["inputs"]) == 4:
            others[-1][-1] = first[-1] // 2
        case "mha" | "gqa":
            groups = min(2, full[1][2])
            first[2], others[0][2], others[1][2] = groups * min(3, full[0][2] // full[1][2]), groups, groups
            for shape, whole in zip(shapes, full, strict=True):
                shape[0], shape[1], shape[3] = min(2, whole[0]), min(whole[1], 40 + whole[1] // 16), whole[3]
    return [first, *others]


def reduced_inputs(case):
    shapes, generator = iter(reduced_shapes(case)), np.random.default_rng(0)
    inputs = []
    for position, each in enumerate(case["inputs"]):
        shape, dtype = (next(shapes), tw.spec(1, each[1]).dtype) if each else (None, None)
        if not each:
            inputs.append(None)
        elif case["op"] == "gather" and position:
            inputs.append(generator.integers(0, inputs[0].shape[case["attrs"]["dim"]], shape, dtype))
        elif case["op"] in ATTENTION and position < 2:  # whole scores, which no 16-bit float rounds
            inputs.append(generator.integers(-1, 2, shape).astype(dtype))
        elif (case["op"], position) == ("weight_quant_batch_matmul", 3):  # nor a code plus a whole offset
            inputs.append(generator.integers(-9, 9, shape).astype(dtype))
        elif dtype.kind in "iu":
            most = np.iinfo(dtype).max if case["op"] in ("arg_max", "maximum", "transpose") else 100
            inputs.append(generator.integers(-most * (dtype.kind == "i"), most, shape, dtype))
        else:
            x = random_floats(shape, np.float32, position) / (64 if "quant" in case["op"] and position else 1)
            inputs.append((np.abs(x) if (case["op"], position) == ("apply_adam_w", 3) else x).astype(dtype))
    return inputs


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def check(case, target):
    formula = formulas()(case)
    function = tw.fuse(formula)
    assert tw.plan(
        function, *(x and tw.spec(tuple(x[0]), x[1]) for x in case["inputs"]), target=target
    ).kernels
    inputs, chip = reduced_inputs(case), asc.chip(target).derive(vector_cores=4, cube_cores=2)
    results = as_tuple(tw.plan(function, *inputs, target=chip)(*inputs))
    if case["op"] in ATTENTION:
        inputs = [x.astype(np.float64) for x in inputs]
    for result, expected in zip(results, as_tuple(formula(*inputs)), strict=True):
        if result.dtype.kind not in "iu":
            assert_close(result, expected)
        elif "quant" in case["op"] and case["op"] != "dynamic_quant":  # a sum or an exp may tip a tie over
            errors = np.abs(result.astype(int) - expected)
            assert errors.max() <= 1 and errors.mean() < 1e-3
        else:
            np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize(("case", "target"), CASES, ids=lambda x: x["id"] if isinstance(x, dict) else x)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_case_plans_and_its_reduced_copy_matches_numpy(case, target):
    check(case, target)
