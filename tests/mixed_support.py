"""What the tests of mixed kernels share: small chips, their cases, and programs with a statement cut."""

import numpy as np
import pytest

import tilewright as tw
import tilewright.ascend as asc

TILES = {"base_m": 32, "base_n": 32, "l1_k": 64}
both_chips = pytest.mark.parametrize("target", ["ascend950", "ascend910b"])


def small(target, blocks=2):
    return asc.chip(target).derive(cube_cores=blocks, vector_cores=2 * blocks)


def arrays(*shapes, dtype="float16"):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape).astype(dtype) for shape in shapes]


def reference(q, k, v, mask=None, *, causal=False, scale=None):
    q, k, v = (x.astype(np.float64) for x in (q, k, v))
    k, v = (x.repeat(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    if causal:
        m, n = scores.shape[-2:]
        scores = np.where(np.tri(m, n, n - m, bool), scores, -np.inf)
    weights = np.exp(scores - np.maximum(scores.max(-1, keepdims=True), -1e300))
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300) @ v


def _random(shape):
    return np.random.default_rng(shape)


def floats(*shape, dtype="float16"):
    return _random(shape).standard_normal(shape).astype(dtype)


def codes(*shape):
    return _random(shape).integers(-128, 128, shape, np.int8)


def by_columns(x):
    return np.ascontiguousarray(x.mT).mT


def wide(*arrays):
    return [x.astype(np.float64) for x in arrays]


@tw.fuse
def w8a8(a, b, scale, row_scale):
    return ((a.astype(np.int32) @ b.astype(np.int32)).astype(np.float32) * scale * row_scale[:, None]).astype(
        np.float16
    )


def w8a8_case():
    a, b, scale, row_scale = args = (
        codes(70, 100),
        codes(100, 75),
        floats(75, dtype="f4") / 99,
        floats(70, dtype="f4") / 99,
    )
    return args, np.matmul(*wide(a, b)) * scale * row_scale[:, None]


@tw.fuse
def weight_only(x, w, scale, offset):
    return x @ ((w.astype(x.dtype) + offset) * scale)


def weight_only_case(*, turned=False):
    x, w, scale, offset = floats(5, 200), codes(200, 75), floats(75) / 99, np.rint(floats(75))
    return (x, by_columns(w) if turned else w, scale, offset), x.astype(np.float64) @ (
        (wide(w)[0] + offset) * scale
    ).astype(np.float16)


def without(body, doomed):
    return tuple(s.map_bodies(lambda inner: without(inner, doomed)) for s in body if s not in doomed)
