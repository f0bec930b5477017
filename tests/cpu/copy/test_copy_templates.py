"""Every template, on every instruction set, against a byte-by-byte statement of the copy."""

import math
import re

import numpy as np
import pytest
from copy_support import disjoint_strides, fenced_view, view_of
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support import EXHAUSTIVE

import tilewright as tw
from tilewright.cpu.host import Caches
from tilewright.cpu.isa import AVX2, AVX512, NEON, host_isa, runnable_isas
from tilewright.cpu.kernels.copy import job
from tilewright.cpu.kernels.copy.planner import plan_copy
from tilewright.cpu.machine import Machine
from tilewright.ir.backend import Options
from tilewright.ir.copy import Copy
from tilewright.ir.view import View
from tilewright.runtime.arrays import layout_of

# With next to no cache, small copies take the paths that stream.
CACHES = {"cached": Caches(), "streamed": Caches(l1_bytes=1024, l2_bytes=1024, l3_bytes=1024)}


def array(shape, dtype):
    return np.empty(shape, dtype)


def broadcast(shape, to, dtype):
    return np.broadcast_to(array(shape, dtype), to)


# Source views, to be made dense. Their data is never read.
SOURCES = {
    "expand": [broadcast((700, 1), (700, 3), "u1"), broadcast((2, 70, 1), (2, 70, 5), "u4")],
    "fill": [
        broadcast((1,), (40_001,), "u4"),
        broadcast((3, 1), (3, 150), "V16"),
        broadcast((90, 1), (90, 27), "u2"),
        broadcast((5,), (4000, 5), "u4"),
        broadcast((7, 1, 3), (2, 7, 400, 3), "u1"),
        broadcast((40, 1, 3), (40, 7, 3), "u4"),
    ],
    "repeat": [broadcast((50,), (400, 50), "u4"), broadcast((7, 1, 11), (2, 7, 100, 11), "u1")],
    "interleave": [array((2, 3, 333), "u1").transpose(0, 2, 1), array((500, 3), "u2")[:, ::-1]],
    "deinterleave": [array((2, 320, 3), "u1").transpose(0, 2, 1), array((99, 4), "u4")[::-1, 2::-1].T],
    "transpose": [
        array((320, 100), "u1").T,
        array((2, 288, 45), "u2").transpose(0, 2, 1),
        array((11, 16, 5, 7), "u4").T,
        array((401, 530), "u4")[:, ::-1].T,
        array((3, 32, 40), "u4").transpose(0, 2, 1),
        array((41, 9), "u8").T,
        array((400, 70), "u4").T,
        array((150, 20, 3), "u1").transpose(1, 0, 2),
    ],
    "pick": [array(3001, "u2")[::2], array((3, 999), "u1")[:, ::-1]],
    "runs": [
        array(70_001, "u1"),
        broadcast((2, 1, 9000), (2, 3, 9000), "u4"),
        array((9, 400), "u4")[::-1, 3:],
    ],
    "strided": [array((50, 90), "u4")[:, ::9], array((300, 9), "u1")[:, :7], array((99, 3, 3), "u4").mT],
}
CASES = [
    pytest.param(template, source, id=f"{template}{index}")
    for template, sources in SOURCES.items()
    for index, source in enumerate(sources)
]


@pytest.fixture(autouse=True)
def share_small_copies(monkeypatch, set_threads):
    """Have several threads cut up even these copies, so that chunks begin and end everywhere."""
    monkeypatch.setattr(job, "_GRAIN_BYTES", 4096)
    set_threads(3)


def plan(dst, src, isa, caches):
    return plan_copy(
        Copy.between(View(0, *layout_of(dst)), View(1, *layout_of(src))), Machine(isa, caches, 3), Options()
    )


def assert_copies(shape, dst_strides, src_strides, itemsize, isa, caches):
    """Both views touch a protected page, at either end; and then the destination is off its cache lines."""
    for side, guard_bytes in (("start", 0), ("end", 0), ("start", 16), ("start", 67)):
        dst_storage, dst = fenced_view(shape, dst_strides, itemsize, side, 1, guard_bytes)
        _, src = fenced_view(shape, src_strides, itemsize, side, 2)
        expected = dst_storage.copy()
        view_of(expected, shape, dst_strides, itemsize, guard_bytes)[...] = src
        kernel = plan(dst, src, isa, caches)
        kernel.load()(dst, src)
        np.testing.assert_array_equal(dst_storage, expected)
    return kernel


@pytest.mark.parametrize("isa", runnable_isas(), ids=lambda isa: isa.name)
@pytest.mark.parametrize("caches", CACHES)
@pytest.mark.parametrize(("template", "source"), CASES)
def test_each_template_takes_its_layouts_and_copies_exactly(template, source, caches, isa):
    dense = array(source.shape, source.dtype).strides
    kernel = assert_copies(source.shape, dense, source.strides, source.itemsize, isa, CACHES[caches])
    assert kernel.template == template
    if caches == "cached":
        assert not kernel.tiling.get("streaming")


@pytest.mark.parametrize("run_elems", [16, 32, 25, 48, 100])
def test_large_copies_of_permuted_runs_go_in_streamed_blocks(run_elems):
    source = array((37, 2, 21, run_elems), "u4").transpose(2, 1, 0, 3)
    dense = array(source.shape, "u4").strides
    kernel = assert_copies(source.shape, dense, source.strides, 4, host_isa(), CACHES["streamed"])
    assert (kernel.template, kernel.tiling["streaming"]) == ("transpose", True)


@settings(max_examples=2000 if EXHAUSTIVE else 150)
@given(st.data())
def test_random_layouts(data):
    extents = st.sampled_from([1, 2, 3, 4, 5, 16, 17, 48, 70, 130, 1100])
    shape = data.draw(st.lists(extents, max_size=4))
    itemsize = data.draw(st.sampled_from([4, 1, 2, 8, 16, 3]))
    assume(math.prod(shape) * itemsize < 200_000)
    dst_strides = data.draw(disjoint_strides(shape, itemsize))
    src_strides = data.draw(disjoint_strides(shape, itemsize, broadcasts=True))
    caches = data.draw(st.sampled_from(list(CACHES.values())))
    assert_copies(shape, dst_strides, src_strides, itemsize, host_isa(), caches)


@pytest.mark.parametrize(
    ("isa", "register"),
    [(AVX512, r"%zmm\d"), (AVX2, r"%ymm\d"), (NEON, r"\bq\d|\bv\d+\.(16b|8h|4s|2d)")],
    ids=["avx512", "avx2", "neon"],
)
@pytest.mark.parametrize("template", [name for name in SOURCES if name != "strided"])
def test_templates_compile_to_the_widest_vectors_of_any_processor(template, isa, register):
    source = SOURCES[template][0]
    assembly = plan(array(source.shape, source.dtype), source, isa, CACHES["streamed"]).assembly()
    assert re.search(register, assembly)
    assert not re.search("memcpy|memset", assembly)


def test_shapes_share_their_code():
    before = tw.cache_info().compilations
    for n in range(64, 264):
        x = np.zeros((n, n + 3), np.float32)
        tw.contiguous(x.T)
        tw.broadcast_to(x[0], x.shape)
        tw.broadcast_to(x[:, :1], x.shape)
    assert tw.cache_info().compilations - before <= 6


@pytest.mark.parametrize("dtype", ["u1", "u4", "V16"])
@pytest.mark.parametrize("side", [1 << 12, 100_003, 1 << 24])
def test_scratch_does_not_grow_with_the_copy(side, dtype):
    itemsize = np.dtype(dtype).itemsize
    plan = tw.plan(tw.contiguous, tw.spec((side, side), dtype, (itemsize, side * itemsize)))
    assert plan.template == "transpose"
    assert plan.workspace_bytes <= tw.get_num_threads() * 256 << 10


def test_a_plan_says_what_it_chose_and_why_not_the_rest():
    text = str(tw.plan(tw.contiguous, array((300, 200), "f4").T))
    assert "template transpose" in text
    assert "1 x 300 x 200 runs of 4 B" in text
    assert "not fill: the source is not broadcast" in text


def test_a_forced_template_runs_or_is_refused_with_the_reason():
    x = np.arange(6000).reshape(60, 100).T
    np.testing.assert_array_equal(tw.plan(tw.contiguous, x, template="strided")(x), x)
    with pytest.raises(tw.ArgumentError, match="only 8 B at a time are contiguous"):
        tw.plan(tw.contiguous, x, template="runs")
