"""Exported copies, compiled and run on the host model, bit for bit against NumPy."""

from itertools import cycle, product

import host_model
import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from support import EXHAUSTIVE

import tilewright as tw
import tilewright.ascend as asc

# Few cores and little UB give even small arrays several tiles a core.
CHIPS = [asc.chip(name).derive(vector_cores=3, ub_bytes=4096) for name in ("ascend950", "ascend910b")]
both_chips = pytest.mark.parametrize("chip", CHIPS, ids=str)


def noise(count, dtype, seed=0):
    return np.frombuffer(np.random.default_rng(seed).bytes(count * np.dtype(dtype).itemsize), dtype).copy()


def view_copy(size, dst_stride, src_stride, dtype):
    """The arguments, and the result of a serial loop nest. Any overlapping axes here are in its order."""
    arguments, addresses = [], []
    for seed, stride in enumerate((dst_stride, src_stride)):
        reached = np.indices(size).reshape(len(size), -1).T @ stride
        offset = 3 - int(reached.min())
        addresses.append(offset + reached)
        arguments += [noise(addresses[-1].max() + 3, dtype, seed), size, stride, offset]
    expected = arguments[0].copy()
    for written, read in zip(*addresses, strict=True):
        expected[written : written + 1] = arguments[4][read : read + 1]
    return arguments, expected


def check(plan, folder, args, expected, **kwargs):
    project = host_model.passes(plan.export(folder, args, kwargs, expected=expected, name="op"))
    assert host_model.output(project, "output0", np.uint8).tobytes() == expected.tobytes()
    return project


METHODS = [
    ([5000], [1], [1], "float32", "single_axis_copy", None),
    ([5000], [1], [0], "float32", "single_axis_broadcast", None),
    ([50, 64], [64, 1], [1, 0], "float16", "general", "gather"),
    ([3, 5000], [5000, 1], [1, 0], "float32", "general", "fill"),
    ([30, 125], [130, 1], [125, 1], "float32", "slice", "direct"),
    ([90, 70], [70, 1], [1, 90], "uint8", "transpose", "gather"),
    ([5000], [1], [-1], "float16", "linear", "gather"),
    ([500, 4], [2, 1], [4, 1], "float32", "overlap", None),
]
# The sample gives these to the two chips in turn.
VARIANTS = [
    ([700], [1], [0], "complex128", "single_axis_broadcast", None),
    ([9001], [1], [0], "uint8", "single_axis_broadcast", None),
    ([3, 5000], [5000, 1], [0, 1], "float32", "general", "direct"),
    ([1500], [1], [0], "int64", "single_axis_broadcast", None),
    ([2000, 2], [2, 1], [3, 1], "float16", "slice", "gather"),
    ([9, 50, 2], [100, 1, 50], [100, 2, 1], "int64", "transpose", "gather"),
    ([90, 70], [70, 1], [1, 90], "float32", "transpose", "gather"),
    ([500], [7], [1], "float32", "linear", "gather"),
    ([300, 5], [3, 1], [1, 300], "uint8", "overlap", None),
]


@pytest.mark.parametrize(
    ("case", "chip"),
    [*product(METHODS, CHIPS), *(product(VARIANTS, CHIPS) if EXHAUSTIVE else zip(VARIANTS, cycle(CHIPS)))],
    ids=str,
)
def test_every_template(case, chip, tmp_path):
    *copy, template, method = case
    args, expected = view_copy(*copy)
    plan = tw.plan(tw.view_copy, *args, target=chip)
    assert (plan.template, plan.tiling.get("method")) == (template, method)
    check(plan, tmp_path, args, expected)


@both_chips
def test_one_kernel_takes_every_path_from_device_metadata(chip, tmp_path):
    paths = [([40, 50], [53, 1], [50, 1]), ([40, 50], [1, 40], [-50, 1]), ([300, 4], [2, 1], [4, 1])]
    paths += [([3, 50], [70_000, 1], [80_000, 1])]  # gaps too wide for 16 bits
    objects = set()
    for number, path in enumerate(paths):
        args, expected = view_copy(*path, "float32")
        plan = tw.plan(tw.view_copy, *args, device_metadata=True, target=chip)
        objects.add(host_model.kernels_object(check(plan, tmp_path / str(number), args, expected)))
    assert len(objects) == 1


@both_chips
def test_a_kernel_that_refuses_its_metadata_writes_nothing_and_says_why(chip, tmp_path):
    args, _ = view_copy([4, 5], [5, 1], [5, 1], "float32")
    args[3] = 1000
    plan = tw.plan(tw.view_copy, *args, device_metadata=True, target=chip)
    host_model.build(plan.export(tmp_path, args, expected=args[0], name="op"))
    result = host_model.run(tmp_path)
    assert result.returncode == 1
    assert "the dst view reaches outside its storage" in result.stdout
    assert host_model.output(tmp_path, "output0", np.uint8).tobytes() == args[0].tobytes()


@pytest.mark.parametrize("target", ["ascend950", "ascend910b"])
def test_one_compiled_kernel_serves_several_tilings(target, tmp_path):
    objects, tilings = set(), set()
    for rows, columns in [(90, 70), (333, 130), (300, 301)]:
        x = noise(rows * columns, "float32").reshape(rows, columns).T
        plan = tw.plan(tw.contiguous, x, target=target)
        objects.add(host_model.kernels_object(check(plan, tmp_path / str(rows), [x], x)))
        tilings.add((plan.tiling["block_num"], *plan.tiling["tile_words"]))
    assert (len(objects), len(tilings)) == (1, 3)


@both_chips
def test_two_kernels_run_in_order(chip, tmp_path):
    args, expected = view_copy([90, 70], [75, 1], [1, 90], "float32")
    plan = tw.plan(tw.view_copy, *args, out=np.empty_like(expected), target=chip)
    assert len(plan.kernels) == 2
    check(plan, tmp_path, args, expected)


@pytest.mark.parametrize(("chip", "supplied"), [(CHIPS[0], True), (CHIPS[1], False)], ids=str)
def test_views_keep_their_strides_and_their_gaps(chip, supplied, tmp_path):
    storage = noise(40 * 30, "float32", 1)
    before = storage.copy()
    dst = as_strided(storage[39 * 30 :], (40, 20), (-120, 4))
    src = noise(20 * 40, "float32").reshape(20, 40)[::-1].T
    plan = tw.plan(tw.copy, dst, src, target=chip)
    host_model.passes(plan.export(tmp_path, (dst, src), expected=src if supplied else None, name="op"))
    assert storage.tobytes() == before.tobytes()
    dst[...] = src
    assert host_model.output(tmp_path, "output0", np.uint8).tobytes() == storage[:-10].tobytes()
