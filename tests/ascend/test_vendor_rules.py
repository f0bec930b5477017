"""Where CANN's code or its debug checks differ from its reference pages, and we follow them.

Each rule is put to the simulator, and to the host model as a kernel that the simulator never saw.
"""

import re

import host_model
import numpy as np
import pytest
from support import random_floats

import tilewright as tw
import tilewright.ascend as asc
from tilewright.ascend.language.isa.rearrange import Gather
from tilewright.ascend.language.isa.sync import Flag

both_chips = pytest.mark.parametrize("target", ["ascend950", "ascend910b"])
L1, L0A, L0B, L0C, BT = (asc.Memory[name] for name in ("L1", "L0A", "L0B", "L0C", "BT"))


def launch(target, body, core=asc.Core.VECTOR):
    with asc.Builder("rule", target, core=core) as k:
        out = k.output("out", "float32", 256)
        body(k, out)
    return asc.Launch(k.build(sync=False), 1)


def zeros(k, dtype, count):
    buffer = k.buffer("zeros", dtype, count)
    asc.duplicate(buffer.view("int16"), 0, count * np.dtype(dtype).itemsize // 2)
    asc.pipe_barrier()
    return buffer


def gather(dtype, count, source_count):
    def body(k, out):
        offsets, source = zeros(k, "uint32", count), zeros(k, dtype, source_count)
        asc.gather(k.buffer("result", dtype, count), source, offsets, count)

    return body


def reduce_to(kind, position):
    return lambda k, out: asc.reduce_repeat(zeros(k, "f4", 8)[position], zeros(k, "f4", 64), kind, 64, 1)


def accumulate(dtype):
    def body(k, out):
        total = zeros(k, dtype, 128)
        asc.add(total, zeros(k, dtype, 256), total, asc.Repeats(64, 2, (0, 8, 0)))

    return body


def overwrite(*, with_its_own=False, after_a_barrier=False):
    def body(k, out):
        tile, other = zeros(k, "f4", 64), zeros(k, "f4", 64)
        with asc.vector_function("overwrite") as f:
            loaded = f.load(tile)
            if after_a_barrier:
                f.barrier()
            f.store(tile, f.add(loaded if with_its_own else f.duplicate(1.0), 1.0))
            f.store(other, loaded)

    return body


def bias_at(position):
    def body(k, out):
        l1, table = k.buffer("l1", "f4", 256, memory=L1), k.buffer("table", "f4", 64, memory=BT)
        a, b, c = (k.buffer("l0", "f4", 256, memory=memory) for memory in (L0A, L0B, L0C))
        asc.nd2nz(l1, out, 16, 8, src_row_pitch=8, dst_rows=16)
        asc.pipe_barrier()
        asc.load_data_2d(a, l1, 1)
        asc.load_data_2d(b, l1, 1)
        asc.load_bias(table[position], l1, 16)
        asc.pipe_barrier()
        asc.mmad(c, a, b, 16, 16, 8, bias=table[position])

    return body


def flag(source, destination):
    def body(k, out):
        k.buffer("l1", "f4", 8, memory=L1)
        asc.set_flag(source, destination)
        asc.wait_flag(source, destination)

    return body


def gap(size_bytes):
    return lambda k, out: asc.data_copy_pad(k.buffer("tile", "f4", 8), out, 4, src_stride=size_bytes)


def fixpipe_of(rows):
    return lambda k, out: asc.fixpipe(
        out, k.buffer("sums", "f4", 256, memory=L0C), rows, 16, src_rows=16, dst_row_pitch=16
    )


def fractal_pitch(pitch):
    return lambda k, out: asc.load_data_2d(
        k.buffer("a", "f2", 256, memory=L0A), k.buffer("l1", "f2", 256, memory=L1), 1, src_pitch=pitch
    )


def rows_from(first):
    return lambda k, out: asc.load_data_3d(
        k.buffer("a", "f2", 256, memory=L0A),
        k.buffer("l1", "f2", 512, memory=L1),
        16,
        16,
        src_rows=32,
        first_row=first,
    )


A2, A5, CUBE, VECTOR, S = "ascend910b", "ascend950", asc.Core.CUBE, asc.Core.VECTOR, asc.Pipe.S
# The chip and core, a kernel that keeps the rule, one that breaks it, and what each checker then says.
RULES = {
    "gather's repeats": (
        *(A2, VECTOR, gather("f4", 16383, 4096), gather("f4", 16384, 4096)),
        *("count is 16384", "UINT8_MAX"),
    ),
    "gather's source": (
        A2,
        VECTOR,
        gather("f2", 1280, 272),
        gather("f2", 1280, 256),
        "544 B",
        "source_bytes",
    ),
    "gather's width": (A5, VECTOR, gather("u4", 8, 8), gather("u8", 8, 8), "8-byte", "e <= 4"),
    "a maximum's place": (A2, VECTOR, reduce_to("sum", 1), reduce_to("max", 1), "multiple of 8", "4 : 8"),
    "a minimum's place": (A5, VECTOR, reduce_to("min", 2), reduce_to("min", 3), "multiple of 8", "4 : 8"),
    "accumulating": (A2, VECTOR, accumulate("i4"), accumulate("i2"), "does not accumulate", "accumulates"),
    "a store in place": (A5, VECTOR, overwrite(with_its_own=True), overwrite(), "race", "overtakes_a_load"),
    "a barrier": (A5, VECTOR, overwrite(after_a_barrier=True), overwrite(), "race", "overtakes_a_load"),
    "a bias's place": (A5, CUBE, bias_at(32), bias_at(16), "multiple of 128", "C2, 128"),
    "scalar flags": (
        *(A2, CUBE, flag(asc.Pipe.M, asc.Pipe.FIX), flag(asc.Pipe.FIX, S)),
        *("no flag FIX_S", "IsCubeCore"),
    ),
    "a gap in GM": (A5, VECTOR, gap(2**39), gap(2**39 + 4), "src_stride", "gm_gap"),
    "an empty fixpipe": (A5, CUBE, lambda k, out: None, fixpipe_of(0), "rows is 0", "p.mSize"),
    "a pitch of fractals": (A5, CUBE, fractal_pitch(32767), fractal_pitch(32768), "src_pitch", "INT16_MAX"),
    "a first row": (A2, CUBE, rows_from(16), rows_from(8), "first_row", "mStartPt"),
}


@pytest.mark.parametrize("rule", RULES)
def test_the_simulator_keeps_a_rule(rule):
    target, core, keeps, breaks, message, _ = RULES[rule]
    launch(target, keeps, core).run(np.zeros(256, "f4"))
    with pytest.raises(asc.KernelError, match=message):
        launch(target, breaks, core).run(np.zeros(256, "f4"))


@pytest.mark.parametrize("rule", RULES)
def test_the_host_model_keeps_a_rule(rule, tmp_path, monkeypatch):
    target, core, _, breaks, _, message = RULES[rule]
    for instruction in (Flag, Gather):
        monkeypatch.setattr(instruction, "validate", lambda self, chip: None)
    out = np.zeros(256, "f4")
    project = launch(target, breaks, core).export(tmp_path, [out], expected=out)
    host_model.build(project)
    assert message in host_model.run(project).stderr


@pytest.mark.parametrize("shape", [(32, 64, 32), (96, 16, 112)], ids=["4 fractals", "42 fractals"])
def test_the_950_steps_between_a_fixpipes_matrices_in_rows_of_64_bytes(shape, tmp_path):
    m, k, n = shape
    a, b = random_floats((8, m, k), "f2", 1), random_floats((8, k, n), "f2", 2)
    plan = tw.plan(tw.matmul, a, b, target=asc.ASCEND950.derive(cube_cores=2), template="iter_batch")
    assert plan.tiling["iter_batch_l0"] > 1
    project = host_model.check_arithmetic(plan, tmp_path, (a, b), a.astype("f8") @ b)
    source = project / "op_kernels.asc"
    in_fractals, changes = re.subn(r"(srcNdStride = .*);", r"\1 / 16;", source.read_text())
    source.write_text(in_fractals)
    host_model.build(project)
    assert changes
    assert host_model.run(project).returncode == 1


@pytest.mark.parametrize(
    ("target", "source", "shape"),
    [(A5, (1, 40), (2048, 40)), (A2, (4096, 1), (4096, 33)), (A2, (50, 1, 3), (50, 7, 3))],
)
def test_a_broadcast_gathers_as_the_debug_checks_want(target, source, shape, tmp_path):
    x = random_floats(source, "f2")
    plan = tw.plan(tw.broadcast_to, x, shape, target=target)
    assert plan.tiling["method"] == "gather"
    host_model.passes(plan.export(tmp_path, (x, shape), expected=np.broadcast_to(x, shape)))


def test_a_reversal_leaves_the_base_of_its_gather_alone():
    x = random_floats(70_001, "f2")[::-1]
    plan = tw.plan(tw.contiguous, x, target=A5)
    np.testing.assert_array_equal(plan(x), x)
    assert re.findall(r"Gather\([^;]*offsets,\s+(.*?),", plan.source()) == ["0"]


def test_an_a2_reduction_has_the_names_of_cann_8_5():
    source = tw.plan(tw.softmax, tw.spec((64, 100), "float32"), target=A2).source()
    assert set(re.findall(r"\w*Reduce\w*(?=[<(])", source)) == {"WholeReduceMax", "WholeReduceSum"}


TINY = 2.0**-130
# A call, its register form, its operands, and its result on the 950 and on A2.
EDGES = [
    (asc.max_, "max", (-0.0, 0.0), 0.0, 0.0),
    (asc.max_, "max", (0.0, -0.0), 0.0, 0.0),
    (asc.max_, "max", (-0.0, -0.0), -0.0, -0.0),
    (asc.min_, "min", (-0.0, 0.0), -0.0, -0.0),
    (asc.min_, "min", (0.0, -0.0), -0.0, -0.0),
    (asc.floor, "floor", (-0.0,), 0.0, 0.0),
    (asc.rint, "rint", (-0.0,), 0.0, 0.0),
    (asc.exp, "exp", (-100.0,), 0.0, np.exp(-100.0)),
    (asc.ln, "ln", (TINY,), -np.inf, np.log(TINY)),
    (asc.sqrt, "sqrt", (TINY,), 0.0, 2.0**-65),
    (asc.div, "div", (-TINY, 0.25), -0.0, -4 * TINY),
    (asc.div, "div", (2.0**-100, 2.0**30), 0.0, TINY),
]


@pytest.mark.parametrize(("target", "in_registers"), [(A5, True), (A5, False), (A2, False)])
def test_signed_zeros_and_subnormals(target, in_registers, tmp_path):
    given = np.zeros((len(EDGES), 2, 64), "f4")
    with asc.Builder("edges", target) as k:
        x, y = k.input("x", "f4", given.size), k.output("y", "f4", 64 * len(EDGES))
        operands, results = k.buffer("operands", "f4", given.size), k.buffer("results", "f4", 64 * len(EDGES))
        asc.data_copy(operands, x, given.size)
        for row, (call, method, values, *_) in enumerate(EDGES):
            given[row, : len(values)] = np.array(values)[:, None]
            sources = [operands[128 * row + 64 * n] for n in range(len(values))]
            if in_registers:
                with asc.vector_function(method) as f:
                    f.store(results[64 * row], getattr(f, method)(*map(f.load, sources)))
            else:
                call(results[64 * row], *sources, 64)
        asc.data_copy(y, results, 64 * len(EDGES))
    edges = asc.Launch(k.build(), 1)
    expected = np.repeat(np.array([edge[3 if target == A5 else 4] for edge in EDGES], "f4"), 64)
    simulated = np.ones_like(expected)
    edges.run(given, simulated)
    project = host_model.passes(edges.export(tmp_path, [given, np.ones_like(expected)], expected=expected))
    for actual in (simulated, host_model.output(project, "y_gm", "f4")):
        np.testing.assert_allclose(actual, expected, rtol=1e-6)
        np.testing.assert_array_equal(np.signbit(actual), np.signbit(expected))
