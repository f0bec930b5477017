"""BroadcastTo and ViewCopy on both chips, bit for bit against NumPy and the CPU, with every check on."""

import dataclasses
import math
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided
from support import EXHAUSTIVE, outside_cases, sample

import tilewright as tw
import tilewright.ascend as asc
from tilewright.ir.axes import shared_axes
from tilewright.ir.copy import METADATA_NAMES
from tilewright.ir.overlap import write_order

CHIPS = ["ascend950", "ascend910b"]
both_chips = pytest.mark.parametrize("target", CHIPS)
DTYPES = ["uint8", "float16", "float32", "int64", "complex128", "S3"]
EXAMPLES = 1500 if EXHAUSTIVE else 60
# Few cores and little UB give even small arrays several tiles a core, and tails on several axes.
SMALL_CHIPS = [asc.chip(name).derive(vector_cores=3, ub_bytes=2048) for name in CHIPS]
ROOMY_CHIPS = [asc.chip(name).derive(vector_cores=2) for name in CHIPS]


def noise(shape, dtype, seed=0):
    size_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    return np.frombuffer(bytearray(np.random.default_rng(seed).bytes(size_bytes)), dtype).reshape(shape)


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert actual.tobytes() == expected.tobytes()


def on_outside_cases(table):
    rows = [row for row in outside_cases(table) if row["elements"] <= 10**6]
    return pytest.mark.parametrize("row", sample(rows, 12), ids=lambda row: row["id"])


@dataclasses.dataclass
class Views:
    """The arguments of a view copy: a size, and a (stride, offset, storage size) for dst and for src."""

    size: list
    dst: tuple
    src: tuple
    dtype: str

    def arguments(self):
        return [
            part
            for seed, (stride, offset, storage) in enumerate((self.dst, self.src))
            for part in (noise([storage], self.dtype, seed), self.size, stride, offset)
        ]

    def expected(self):
        """A serial loop nest in the order of writing, in which the last write wins."""
        dst, *_, src = self.arguments()[:5]
        addresses = [np.array([self.dst[1]]), np.array([self.src[1]])]
        for axis in write_order(shared_axes(self.size, self.dst[0], self.src[0])):
            steps = np.arange(axis.extent)
            addresses = [
                np.add.outer(a, steps * s).ravel() for a, s in zip(addresses, axis.strides, strict=True)
            ]
        written, last = np.unique(addresses[0][::-1], return_index=True)
        bits = f"V{dst.itemsize}"
        dst.view(bits)[written] = src.view(bits)[addresses[1][::-1][last]]
        return dst

    def check(self, target, **options):
        arguments = self.arguments()
        plan = tw.plan(tw.view_copy, *arguments, target=target, **options)
        assert_same_bits(plan(*arguments), self.expected())
        return plan


def placed(size, stride, before=0, after=0):
    reaches = [(extent - 1) * step for extent, step in zip(size, stride, strict=True)]
    offset = before - sum(reach for reach in reaches if reach < 0)
    return list(stride), offset, offset + sum(reach for reach in reaches if reach > 0) + 1 + after


@st.composite
def disjoint_strides(draw, size):
    strides, span = [0] * len(size), 1
    for axis in (
        draw(st.permutations(range(len(size)))) if draw(st.booleans()) else reversed(range(len(size)))
    ):
        step = span * draw(st.sampled_from([1, 1, 1, 1, 2])) + draw(st.sampled_from([0, 0, 0, 0, 1, 9]))
        strides[axis], span = step * draw(st.sampled_from([1, 1, 1, -1])), step * size[axis]
    return strides


@st.composite
def views(draw, *, overlapping=False):
    extents = st.integers(1, 4) if overlapping else st.sampled_from([1, 2, 3, 5, 8, 17, 70, 300])
    size = draw(st.lists(extents, min_size=1, max_size=5).filter(lambda size: math.prod(size) <= 6000))
    anything = st.lists(
        st.integers(-7, 7) | st.sampled_from([60, -90, 1000]), min_size=len(size), max_size=len(size)
    )
    dst_stride = draw(anything if overlapping else disjoint_strides(size))
    src_stride = draw(disjoint_strides(size) | disjoint_strides(size) | anything)
    src_stride = [step * draw(st.sampled_from([1, 1, 1, 1, 0])) for step in src_stride]
    margins = st.tuples(st.integers(0, 9), st.integers(0, 3))
    dst, src = (placed(size, stride, *draw(margins)) for stride in (dst_stride, src_stride))
    return Views(size, dst, src, draw(st.sampled_from(DTYPES)))


targets = st.sampled_from(CHIPS + SMALL_CHIPS)


@settings(max_examples=EXAMPLES)
@given(views(), targets, st.sampled_from([None, None, "linear"]))
def test_random_views(case, target, template):
    case.check(target, template=template)


@settings(max_examples=EXAMPLES // 2)
@given(views(overlapping=True), targets)
def test_overlapping_destinations(case, target):
    case.check(target, template="overlap")
    assert_same_bits(tw.view_copy(*case.arguments(), target="cpu"), case.expected())


@settings(max_examples=EXAMPLES)
@given(views() | views(overlapping=True), st.sampled_from(SMALL_CHIPS + ROOMY_CHIPS))
def test_random_views_from_device_metadata(case, target):
    assert case.check(target, device_metadata=True).tiling["metadata_ready"] == 0


@settings(max_examples=EXAMPLES // 2)
@given(st.data(), targets, st.sampled_from(DTYPES), st.sampled_from([None, "general"]))
def test_random_broadcasts(data, target, dtype, template):
    shapes = st.lists(st.sampled_from([1, 2, 3, 7, 33, 1100, 4200]), max_size=6)
    shape = data.draw(shapes.filter(lambda shape: math.prod(shape) <= 20_000))
    x = noise([data.draw(st.sampled_from([1, extent])) for extent in shape], dtype)
    plan = tw.plan(tw.broadcast_to, x, shape, target=target, template=template)
    assert_same_bits(plan(x, shape), np.broadcast_to(x, shape))


@both_chips
@on_outside_cases("broadcast_to")
def test_outside_broadcasts(row, target):
    x = noise(row["x_shape"], row["dtype"])
    if row.get("error"):
        with pytest.raises(tw.ArgumentError):
            tw.broadcast_to(x, row["shape"], target=target)
    else:
        kept = [1] * (len(row["shape"]) - x.ndim) + row["x_shape"]
        shape = [own if extent == -1 else extent for extent, own in zip(row["shape"], kept, strict=True)]
        assert_same_bits(tw.broadcast_to(x, row["shape"], target=target), np.broadcast_to(x, shape))


@both_chips
@pytest.mark.parametrize("device_metadata", [False, True])
@on_outside_cases("view_copy")
def test_outside_view_copies(row, target, device_metadata):
    dst, src = (
        [row[f"{side}_{field}"] for field in ("stride", "offset", "storage")] for side in ("dst", "src")
    )
    Views(row["size"], dst, src, row["dtype"]).check(target, device_metadata=device_metadata)


@both_chips
@pytest.mark.parametrize(
    "row", [row for row in outside_cases("tiling") if row["op"] == "broadcast_to"], ids=lambda row: row["id"]
)
def test_outside_tilings(row, target):
    chip = asc.chip(target).derive(**row["hardware"])
    plan = tw.plan(tw.broadcast_to, tw.spec(row["x_shape"], row["dtype"]), row["shape"], target=chip)
    found = {
        "template": plan.template,
        "tiling_key": plan.tiling["tiling_key"],
        "workspace_bytes": plan.workspace_bytes,
    }
    assert found == row["expect"]


@both_chips
@pytest.mark.parametrize(
    ("size", "dst_stride", "src_stride", "template", "method"),
    [
        ([5000], [1], [1], "single_axis_copy", None),
        ([5000], [1], [0], "single_axis_broadcast", None),
        ([3, 125], [125, 1], [125, 1], "single_axis_copy", None),
        ([5, 64], [64, 1], [1, 0], "general", "gather"),
        ([3, 5000], [5000, 1], [1, 0], "general", "fill"),
        ([3, 5000], [5000, 1], [0, 1], "general", "direct"),
        ([3, 125], [130, 1], [125, 1], "slice", "direct"),
        ([20000, 3], [3, 1], [4, 1], "slice", "gather"),
        ([90, 70], [70, 1], [1, 90], "transpose", "gather"),
        ([9, 50, 2], [100, 1, 50], [100, 2, 1], "transpose", "gather"),
        ([5000], [1], [-1], "linear", "gather"),
        ([5], [7], [1], "linear", "gather"),
        ([50, 4], [2, 1], [4, 1], "overlap", None),
    ],
)
def test_the_template_follows_from_the_strides(size, dst_stride, src_stride, template, method, target):
    plan = Views(size, placed(size, dst_stride, 3, 3), placed(size, src_stride), "float32").check(target)
    assert (plan.template, plan.tiling.get("method")) == (template, method)
    assert len(plan.kernels[0].declined) == 6


@both_chips
@pytest.mark.parametrize("device_metadata", [False, True])
@pytest.mark.parametrize(
    ("size", "dst_stride", "src_stride", "expected"),
    [
        ([3, 2], [1, 2], [2, 1], [0, 2, 1, 3, 5]),
        ([2, 3], [1, 1], [3, 1], [0, 1, 2, 5]),
        ([3, 2], [1, 1], [2, 1], [0, 2, 4, 5]),
        ([3, 2], [1, 1], [1, 3], [0, 3, 4, 5]),
    ],
)
def test_the_last_write_wins_as_on_the_cpu(size, dst_stride, src_stride, expected, device_metadata, target):
    def run(**options):
        dst, src = np.zeros(len(expected), np.int32), np.arange(6, dtype=np.int32)
        return list(tw.view_copy(dst, size, dst_stride, 0, src, size, src_stride, 0, **options))

    assert run(target=target, device_metadata=device_metadata) == expected


def test_overlap_costs_follow_the_elements_when_addresses_are_sparse():
    size = [2, 2, 3]
    plan = Views(size, placed(size, [10**6, 10**6, 1]), placed(size, [6, 3, 1]), "uint8").check("ascend910b")
    assert plan.profile().pipes["S"] < 1


@both_chips
def test_views_of_numpy_arrays(target):
    assert list(tw.contiguous(np.arange(3)[::-1], target=target)) == [2, 1, 0]
    x = np.arange(8, dtype=np.float32).reshape(2, 4)
    tw.copy(x[:, 1:], x[:, :3], target=target)
    assert x.tolist() == [[0, 0, 1, 2], [4, 4, 5, 6]]
    assert_same_bits(tw.tile(x, (2, 1, 3), target=target), np.tile(x, (2, 1, 3)))
    records = noise([40], [("tag", "u1"), ("value", "f4")])
    assert_same_bits(tw.contiguous(records["value"][::-1], target=target), records["value"][::-1].copy())
    assert tw.broadcast_to(x[:0], (3, 0, 4), target=target).shape == (3, 0, 4)
    assert tw.contiguous(np.float32(3), target=target) == 3


@both_chips
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({1: [2, 4]}, "must be equal"),
        ({1: [-2, 3], 5: [-2, 3]}, "negative"),
        ({3: 1}, "dst view reaches outside"),
        ({2: [3, -1]}, "dst view reaches outside"),
        ({6: [-(2**63), 1]}, "src view reaches outside"),
        ({7: 2**63 - 1}, "src view reaches outside"),
    ],
)
def test_bad_device_metadata_write_nothing(changes, message, target):
    arguments = [np.zeros(6, "f4"), [2, 3], [3, 1], 0, np.ones(6, "f4"), [2, 3], [3, 1], 0]
    arguments = [changes.get(position, argument) for position, argument in enumerate(arguments)]
    with pytest.raises(tw.ArgumentError, match=message):
        tw.view_copy(*arguments, device_metadata=True, target=target)
    assert not arguments[0].any()


@pytest.mark.parametrize("target", CHIPS)
@pytest.mark.parametrize(
    ("size", "src_stride", "dtype"),
    [
        ([1024, 1024], [1, 1024], "float32"),
        ([8, 3, 50176], [150528, 1, 3], "uint8"),
        ([128, 512, 8], [8, 1024, 1], "uint8"),
        ([2**20], [1], "float16"),
    ],
)
def test_device_metadata_cost_under_twice_the_hosts_plan(size, src_stride, dtype, target):
    dst_stride = [math.prod(size[axis + 1 :]) for axis in range(len(size))]
    storage = tw.spec([math.prod(size)], dtype)
    dst, src = ([np.array(part) for part in (size, stride, [0])] for stride in (dst_stride, src_stride))
    plan = partial(tw.plan, tw.view_copy, storage, *dst, storage, *src, target=target)
    data = dict(zip(METADATA_NAMES, dst + src, strict=True))
    assert plan(device_metadata=True).profile(data=data).time_us < 2 * plan().profile().time_us


def test_one_plan_takes_any_device_metadata():
    def metadata(size, stride):
        return [np.array(part, np.int32) for part in (size, stride, [0])]

    src = np.arange(6, dtype=np.int16)
    dense = metadata([2, 3], [3, 1])
    plan = tw.plan(tw.view_copy, src, *dense, src, *dense, device_metadata=True, target="ascend910b")
    turned = plan(np.zeros_like(src), *dense, src, *metadata([2, 3], [1, 2]))
    assert list(turned) == [0, 2, 4, 1, 3, 5]
    empty = metadata([0, 3], [99, 1])
    assert not plan(np.zeros_like(src), *empty, src, *empty).any()
    assert plan.profile().traffic["ub_to_gm"] == 12
    assert plan.profile(data={"dst_size": [1, 2], "src_size": [1, 2]}).traffic["ub_to_gm"] == 4
    with pytest.raises(tw.ArgumentError, match="dst_sizes"):
        plan.profile(data={"dst_sizes": [1, 2]})


@both_chips
@pytest.mark.parametrize(
    ("shape", "dtype"), [([2] * 9, "uint8"), ([3, 2] * 6, "complex64"), ([2] * 17, "float16")], ids=str
)
def test_a_copy_may_have_any_number_of_axes(shape, dtype, target):
    x = noise(shape, dtype)
    for view in (x.T, np.flip(x, range(0, len(shape), 2))):
        assert_same_bits(tw.contiguous(view, target=target), view.copy())


def test_thirty_axes_are_one_kernel():
    turned = tw.spec([2] * 30, "uint8", [2**axis for axis in range(30)])
    assert len(tw.plan(tw.contiguous, turned, target="ascend910b").kernels) == 1


@pytest.mark.parametrize(("rank", "launches"), [(10, 1), (17, 2)])
def test_an_overlapping_copy_of_many_axes_is_split_in_order(rank, launches):
    size, dst_stride, src_stride = [2] * rank, [1] * rank, [2 * axis + 1 for axis in range(rank)]
    case = Views(size, placed(size, dst_stride), placed(size, src_stride), "float32")
    assert len(case.check("ascend950").kernels) == launches
    with pytest.raises(tw.UnsupportedError, match="over 4096 launches"):
        tw.plan(tw.copy, tw.spec([2] * 30, "u1", [1] * 30), tw.spec([2] * 30, "u1"), target="ascend950")


def test_a_forced_template_must_be_eligible():
    with pytest.raises(tw.ArgumentError, match="2 axes remain"):
        tw.plan(
            tw.broadcast_to,
            tw.spec([1, 5], "f4"),
            [3, 5],
            target="Ascend950",
            template="single_axis_broadcast",
        )
    windows = as_strided(np.zeros(4, "f4"), (3, 2), (4, 4))
    with pytest.raises(tw.ArgumentError, match="may overlap"):
        tw.plan(tw.copy, windows, np.zeros((3, 2), "f4"), target="ascend950", template="linear")
    with pytest.raises(tw.ArgumentError, match="no room"):
        tw.plan(tw.copy, windows[0], windows[1], target=asc.ASCEND950.derive(ub_bytes=32), template="slice")


def test_a_million_floats_make_one_tile_a_core():
    plan = tw.plan(tw.broadcast_to, tw.spec([1], "f4"), [10**6], target="ascend950")
    expected = {
        "tiling_key": 11007,
        "shape_size": 10**6,
        "tile_size": 15648,
        "block_num": 64,
        "block_factor": 1,
    }
    assert plan.tiling == expected
    assert plan.profile().pipe_instructions["MTE3"] == 64


@both_chips
def test_the_single_axis_path_doubles_the_tile_and_halves_the_stores(target):
    single, general = (
        tw.plan(tw.broadcast_to, tw.spec([1, 1, 1], "f4"), [535, 535, 536], target=target, template=template)
        for template in (None, "general")
    )
    fast, slow = single.profile(), general.profile()
    assert single.tiling["tile_size"] >= 2 * general.tiling["tile_size"]
    assert single.tiling["tile_size"] * 4 + 32 <= asc.chip(target).ub_bytes
    assert fast.pipe_instructions["MTE3"] <= math.ceil(slow.pipe_instructions["MTE3"] / 2)
    assert fast.instructions["Duplicate"] == single.tiling["block_num"]
    assert fast.traffic["ub_to_gm"] == slow.traffic["ub_to_gm"] == 535 * 535 * 536 * 4
    assert fast.time_us <= 1.002 * slow.time_us


@both_chips
def test_offsets_are_64_bit(target):
    size = 2**31 + 5
    plan = tw.plan(tw.broadcast_to, tw.spec([1], "int8"), [size], target=target)
    assert plan.profile().traffic["ub_to_gm"] == size
    far_apart = tw.spec([3, 100], "int8", strides=[2**33, 1])
    assert tw.plan(tw.contiguous, far_apart, target=target).profile().traffic["ub_to_gm"] == 300
    if EXHAUSTIVE:
        result = plan(np.array([7], np.int8), [size])
        assert result.min() == result.max() == 7
