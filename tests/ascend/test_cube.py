"""The cube's instructions, one product at a time: their layouts, their limits and their spelling."""

import numpy as np
import pytest
from support import BFLOAT16, assert_close, random_floats

import tilewright.ascend as asc

CHIPS = ["ascend950", "ascend910b"]
M, N, K = 30, 40, 36  # no multiples of 16, and an odd number of float32 blocks along k
PADDED = 48


class Kernel:
    """A cube kernel with a tensor and a buffer for everything, large enough for any matrix here."""

    def __init__(self, target, dtype="float16", out_dtype="float32"):
        self.k = k = asc.Builder("product", target, core="cube")
        self.dtype, self.out_dtype, self.width = dtype, out_dtype, 32 // np.dtype(dtype).itemsize
        self.a, self.b, self.bias = (k.input(name, dtype, PADDED**2) for name in ("a", "b", "bias"))
        self.out = k.output("out", out_dtype, M * N)
        self.a1, self.b1, self.bias1 = (k.buffer("l1", dtype, PADDED**2, memory="L1") for _ in range(3))
        self.a0, self.b0 = (k.buffer("l0", dtype, PADDED**2, memory=memory) for memory in ("L0A", "L0B"))
        self.sums = k.buffer("sums", "float32", PADDED**2, memory="L0C")
        self.table = k.buffer("table", "float32", 64, memory="BT")

    def load(self, l0, l1, gm, extent, transposed):
        """A factor of `extent` x K, or of K x `extent` if it is transposed."""
        rows, columns = (K, extent) if transposed else (extent, K)
        asc.nd2nz(l1, gm, rows, columns, src_row_pitch=columns, dst_rows=PADDED)
        down, across = (
            -(-rows // 16),
            -(-columns // 16) * 16 // self.width if transposed else -(-K // self.width),
        )
        if self.k.chip.has_matrix_loads:
            pitch = -(-extent // 16)
            asc.load_data_2d_v2(l0, l1, down, across, src_pitch=3, dst_pitch=pitch, transpose=transposed)
        elif transposed or l0 is self.a0:
            asc.load_data_3d(l0, l1, 16 * down, across * self.width, src_rows=PADDED, transpose=transposed)
        else:
            asc.load_data_2d(l0, l1, down * across)

    def load_both(self, a_transposed=False, b_transposed=False):
        self.load(self.a0, self.a1, self.a, M, a_transposed)
        self.load(self.b0, self.b1, self.b, N, b_transposed)

    def multiply(self, m=M, k=K, **options):
        asc.mmad(self.sums, self.a0, self.b0, m, N, k, **options)

    def store(self, rows=M):
        asc.fixpipe(self.out, self.sums, rows, N, src_rows=-(-rows // 16) * 16, dst_row_pitch=N)

    def run(self, *inputs):
        arrays = np.zeros((3, PADDED**2), self.dtype)
        for array, given in zip(arrays, inputs, strict=False):
            array[: given.size] = given.ravel()
        out = np.zeros((M, N), self.out_dtype)
        asc.Launch(self.k.build(), 1).run(*arrays, out)
        return out


def factors(dtype):
    a, b = random_floats((M, K), dtype, 1), random_floats((N, K), dtype, 2)
    return a, b, a.astype(np.float64) @ b.astype(np.float64).T


@pytest.mark.parametrize("target", CHIPS)
@pytest.mark.parametrize("dtype", ["float16", BFLOAT16, "float32"])
@pytest.mark.parametrize("a_transposed", [False, True])
@pytest.mark.parametrize("b_transposed", [False, True])
def test_a_product_through_each_kind_of_load(target, dtype, a_transposed, b_transposed):
    kernel, (a, b, expected) = Kernel(target, dtype, dtype), factors(dtype)
    with kernel.k:
        kernel.load_both(a_transposed, b_transposed)
        kernel.multiply(align_k=a_transposed and target == "ascend910b")
        kernel.store()
    assert_close(kernel.run(a.T if a_transposed else a, b.T if b_transposed else b), expected)


@pytest.mark.parametrize("target", CHIPS)
def test_l0a_has_the_layout_of_its_chip(target):
    """Fractals moved in their order in L1 are NZ, which is right on the 950 only."""
    kernel, (a, b, expected) = Kernel(target), factors("float16")
    with kernel.k:
        asc.nd2nz(kernel.a1, kernel.a, 32, K, src_row_pitch=K, dst_rows=32)
        asc.load_data_2d(kernel.a0, kernel.a1, 6)
        kernel.load(kernel.b0, kernel.b1, kernel.b, N, False)
        kernel.multiply()
        kernel.store()
    assert np.allclose(kernel.run(a, b), expected, atol=1e-3) == (target == "ascend950")


def test_flipped_fractals_with_gaps_turn_nz_into_zn():
    kernel, (a, b, expected) = Kernel("ascend910b"), factors("float16")
    with kernel.k:
        kernel.load(kernel.a0, kernel.a1, kernel.a, M, False)
        asc.nd2nz(kernel.b1, kernel.b, K, N, src_row_pitch=N, dst_rows=PADDED)
        for column in range(3):
            asc.load_data_2d(kernel.b0[256 * column], kernel.b1[768 * column], 3, dst_gap=2, transpose=True)
        kernel.multiply()
        kernel.store()
    assert_close(kernel.run(a, b.T), expected)


def test_a_transposed_float32_a_needs_aligned_rows_in_zz():
    kernel, (a, b, _) = Kernel("ascend910b", "float32"), factors("float32")
    with kernel.k:
        kernel.load_both(a_transposed=True)
        kernel.multiply()
        kernel.store()
    with pytest.raises(asc.UninitializedError, match="padding"):
        kernel.run(a.T, b)


@pytest.mark.parametrize("target", CHIPS)
def test_one_row_is_read_as_a_plain_vector(target):
    kernel, (a, b, expected) = Kernel(target), factors("float16")
    with kernel.k:
        asc.nd2nz(kernel.a1, kernel.a, 1, K, src_row_pitch=K, dst_rows=1)
        asc.load_data_2d(kernel.a0, kernel.a1, 1)
        kernel.load(kernel.b0, kernel.b1, kernel.b, N, False)
        kernel.multiply(m=1)
        kernel.store(rows=1)
    assert_close(kernel.run(a, b)[0], expected[0])


@pytest.mark.parametrize("target", CHIPS)
@pytest.mark.parametrize("barrier", [True, False])
def test_sums_start_from_the_bias_and_a_small_accumulation_needs_a_barrier(target, barrier):
    kernel, (a, b, expected), bias = Kernel(target), factors("float16"), random_floats(N, "float16")
    with kernel.k:
        kernel.load_both()
        asc.nd2nz(kernel.bias1, kernel.bias, 1, N, src_row_pitch=N, dst_rows=1)
        asc.load_bias(kernel.table, kernel.bias1, 64)
        kernel.multiply(bias=kernel.table)
        if barrier:
            asc.pipe_barrier(asc.Pipe.M)
        kernel.multiply(accumulate=True)
        kernel.store()
    if barrier:
        assert_close(kernel.run(a, b, bias), 2 * expected + bias)
    else:
        with pytest.raises(asc.RaceError, match=r"pipe_barrier\(Pipe.M\)"):
            kernel.run(a, b, bias)


@pytest.mark.parametrize("target", CHIPS)
def test_rows_that_were_never_loaded_can_be_multiplied_but_not_stored(target):
    kernel = Kernel(target)
    with kernel.k:
        kernel.load_both()
        kernel.multiply(m=32)
        asc.fixpipe(kernel.out, kernel.sums, M + 1, 8, src_rows=32, dst_row_pitch=8)
    with pytest.raises(asc.UninitializedError, match="Fixpipe"):
        kernel.run()


def load(t, **fields):
    asc.nd2nz(t.a1, t.a, 16, 32, **{"src_row_pitch": 32, "dst_rows": 16, **fields})


def store(t, **fields):
    asc.fixpipe(t.out, t.sums, 16, 16, **{"src_rows": 16, "dst_row_pitch": 16, **fields})


@pytest.mark.parametrize(
    ("target", "dtype", "emit", "message"),
    [
        ("ascend950", "float16", lambda t: load(t, src_row_pitch=65536), "src_row_pitch is 65536"),
        ("ascend950", "float16", lambda t: load(t, src_row_pitch=0), "src_row_pitch is 0"),
        ("ascend950", "float16", lambda t: load(t, dst_matrix_pitch=16400), "dst_matrix_pitch is 16400"),
        ("ascend950", "float16", lambda t: load(t, dst_rows=8), "overlaps itself"),
        ("ascend950", "float16", lambda t: load(t, matrices=2, dst_matrix_pitch=520), "multiple of 32"),
        ("ascend950", "float16", lambda t: store(t, dst_row_pitch=8), "overlaps itself"),
        ("ascend950", "float16", lambda t: store(t, src_matrix_pitch=513), "src_matrix_pitch is 513"),
        ("ascend950", "float16", lambda t: asc.load_data_2d(t.a0[16], t.a1, 1), "multiple of 512"),
        ("ascend950", "float16", lambda t: asc.load_data_2d(t.a0, t.a1, 256), "repeats is 256"),
        ("ascend950", "float16", lambda t: asc.load_data_2d(t.a0, t.a1, 2, dst_gap=1), "dst_gap is 1"),
        ("ascend950", "float16", lambda t: asc.load_data_2d(t.sums, t.a1, 1), "must be a tensor in L0A"),
        ("ascend910b", "float32", lambda t: asc.load_data_2d(t.a0, t.a1, 1, transpose=True), "flips float32"),
        (
            "ascend950",
            "float32",
            lambda t: asc.load_data_2d_v2(t.a0, t.a1, 1, 3, src_pitch=1, dst_pitch=2, transpose=True),
            "k_step is 3",
        ),
        (
            "ascend910b",
            "float16",
            lambda t: asc.load_data_2d_v2(t.a0, t.a1, 1, 1, src_pitch=1, dst_pitch=1),
            "no LoadData with LoadData2DParamsV2",
        ),
        ("ascend910b", "float16", lambda t: asc.load_data_3d(t.b0, t.b1, 16, 16, src_rows=16), "transpose"),
        ("ascend910b", "float16", lambda t: asc.load_data_3d(t.a0, t.a1, 32, 16, src_rows=16), "rows is 32"),
        ("ascend910b", BFLOAT16, lambda t: asc.load_bias(t.table, t.bias1, 32), "from bfloat16"),
        ("ascend950", BFLOAT16, lambda t: asc.load_bias(t.table, t.bias1, 16), "multiple of 64 B"),
        ("ascend950", "float16", lambda t: t.multiply(k=4096), "k is 4096"),
        ("ascend950", "float16", lambda t: t.multiply(), "nothing has written"),
        ("ascend950", "float32", lambda t: t.multiply(align_k=True), "kDirectionAlign"),
        ("ascend950", "float16", lambda t: t.multiply(bias=t.table, accumulate=True), "not both"),
        ("ascend950", "float16", lambda t: asc.mmad(t.sums[128], t.a0, t.b0, 2, 2, 2), "multiple of 1024"),
        ("ascend950", "float16", lambda t: asc.set_flag(asc.Pipe.S, asc.Pipe.M), "no flag S_M"),
    ],
)
def test_a_broken_rule_is_named(target, dtype, emit, message):
    kernel = Kernel(target, dtype)
    with pytest.raises(asc.KernelError, match=message), kernel.k:
        emit(kernel)
        kernel.run()


@pytest.mark.parametrize(
    ("target", "lines"),
    [
        (
            "ascend950",
            [
                "LoadData2DParamsV2{0, 0, 2, 3, 3, 2, false, 0}",
                "DataCopyParams{1, 4, 0, 0}",
                "FixpipeParamsArch3510<CO2Layout::ROW_MAJOR> callParams;",
            ],
        ),
        (
            "ascend910b",
            [
                "callParams.l1W = 48;",
                "LoadData2DParams{0, 9, 1, 0, 0, false, 0}",
                "DataCopyParams{1, 2, 0, 0}",
                "FixpipeParamsV220{40, 30, 32, 40, false, QuantMode_t::F322F16, 0, 1, 0, 0, 0});",
            ],
        ),
    ],
)
def test_spelling_follows_the_order_of_the_vendors_constructors(target, lines):
    kernel = Kernel(target, out_dtype="float16")
    with kernel.k:
        kernel.load_both()
        asc.load_bias(kernel.table, kernel.bias1, 64)
        kernel.multiply(bias=kernel.table)
        kernel.store()
    for line in (
        *lines,
        "DataCopy(l1, a, Nd2NzParams{1, 30, 36, 0, 36, 48, 1, 0});",
        "Mmad(sums, l0, l0_2, table, MmadParams{30, 40, 36, 0, false, false});",
        "Fixpipe<half, float, CFG_ROW_MAJOR>(out, sums, ",
    ):
        assert line in str(kernel.k.build())
