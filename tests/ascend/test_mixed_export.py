"""The mixed templates as CANN operators, whose tiling function serves a range of sizes."""

from itertools import product

import numpy as np
import pytest
from host_model import packages
from mixed_support import arrays, reference, small, w8a8, w8a8_case, weight_only, weight_only_case
from support import assert_close, sample

import tilewright as tw


def with_rows(array, rows):
    return tw.spec((rows, *array.shape[1:]), array.dtype)


def epilogue(chip):
    (a, b, scale, row_scale), expected = w8a8_case()
    m = tw.dim("tokens", min=33, max=64)
    plan = tw.plan(w8a8, with_rows(a, m), b, scale, with_rows(row_scale, m), target=chip)
    return plan, [((a[:rows], b, scale, row_scale[:rows]), expected[:rows]) for rows in (33, 64)]


def prologue(chip):
    (x, *others), expected = weight_only_case()
    plan = tw.plan(weight_only, with_rows(x, tw.dim("tokens", min=3, max=4)), *others, target=chip)
    return plan, [((x[:rows], *others), expected[:rows]) for rows in (3, 4)]


def flash(chip):
    m, n = tw.dim("queries", min=17, max=32), tw.dim("keys", min=65, max=128)
    specs = [tw.spec((2, tokens, 16), np.float16) for tokens in (m, n, n)]
    calls = [arrays((2, rows, 16), (2, keys, 16), (2, keys, 16)) for rows, keys in ((17, 128), (30, 67))]
    plan = tw.plan(tw.attention, *specs, causal=True, target=chip)
    return plan, [(args, reference(*args, causal=True)) for args in calls]


CASES = sample(product([epilogue, prologue, flash], ["ascend950", "ascend910b"]), 2)


@pytest.mark.parametrize(("case", "target"), CASES)
def test_an_operator_takes_named_dimensions(case, target, tmp_path):
    plan, calls = case(small(target))
    plan.with_ranges(1).export(tmp_path, form="operator")
    with packages.serving(tmp_path) as op:
        for args, expected in calls:
            assert_close(*op(*args).outputs, expected)
