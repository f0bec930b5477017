"""Large float16 products, `a @ b.T`.

From cannmirror/asc-devkit: matmul_high_performance, matmul_basic_api_high_performance, and
matmul_gelu_high_performance. From hw-native-sys/pto-isa: gemm_performance, measured on an A3 of 24
cores. The library's Matmul object is rebuilt as the pipeline that it runs, without its own scalar work.
"""

from functools import partial

import numpy as np

import tilewright.ascend as asc
from benchmarks.ascend.published import functions
from benchmarks.ascend.published.run import Run, describe

BASE_K = 64


def multiply(
    chip: asc.Chip,
    base: tuple[int, int],
    block: tuple[int, int],
    *,
    side: int = 8192,
    steps: tuple[int, int] = (1, 1),
    rounds: int = 1,
    out: str = "float16",
    by_rows: bool = False,
    unit_flag: bool = False,
    gelu_via: str = "",
) -> asc.Launch:
    """Each core takes a `block` of the result in each of some `rounds` over m, in `base` tiles.

    One load into L1 holds `steps` tiles of a and of b along k. If it is just one, L1 is not double-buffered,
    and the two are filled and freed as one: the published times of MTE2 and MTE1 add up to the whole.
    With `gelu_via` "GM" or "UB", each tile goes that way to the block's vector cores, which apply GELU.
    """
    (base_m, base_n), (block_m, block_n), (a_steps, b_steps) = base, block, steps
    down = side // rounds // block_m
    # The 950 sample reaches into the 8 KiB of UB that are kept for register spills.
    with asc.Builder("multiply", chip.derive(ub_bytes=256 * 1024), core="mixed" if gelu_via else "cube") as k:
        a, b = (k.input(name, np.float16, side * side) for name in "ab")
        c = k.output("c", out, side * side)
        if a_steps == 1:
            a1 = k.buffer("both", np.float16, (base_m + base_n) * BASE_K, memory="L1")
            b1 = a1[base_m * BASE_K]
        else:
            a1 = k.buffer("a1", np.float16, base_m * BASE_K * a_steps, memory="L1", slots=2)
            b1 = k.buffer("b1", np.float16, base_n * BASE_K * b_steps, memory="L1", slots=2)
        a0 = k.buffer("a0", np.float16, base_m * BASE_K, memory="L0A", slots=2)
        b0 = k.buffer("b0", np.float16, base_n * BASE_K, memory="L0B", slots=2)
        sums = k.buffer("sums", np.float32, base_m * base_n, memory="L0C")

        half = base_m // 2
        x, y = (k.buffer(name, np.float32, half * base_n) for name in "xy") if gelu_via else (None, None)

        def fetch(l1: asc.Tensor, band: asc.Tensor, rows: int, load: asc.Expr, steps: int) -> None:
            depth = steps * BASE_K
            asc.nd2nz(l1.slot(load), band[load * depth], rows, depth, src_row_pitch=side, dst_rows=rows)

        def tile(row: asc.Expr, column: asc.Expr, width: asc.Expr) -> None:
            with k.loop("a_load", side // (BASE_K * a_steps)) as a_load:
                fetch(a1, a[row * side], base_m, a_load, a_steps)
                with k.loop("b_part", a_steps // b_steps) as b_part:
                    b_load = k.let("b_load", a_load * (a_steps // b_steps) + b_part)
                    fetch(b1, b[column * side], width, b_load, b_steps)
                    with k.loop("step", b_steps) as step:
                        done = k.let("done", b_load * b_steps + step)
                        stage(chip, a0.slot(done), a1.slot(a_load), base_m, b_part * b_steps + step)
                        stage(chip, b0.slot(done), b1.slot(b_load), width, step)
                        flag = 2 + (done == side // BASE_K - 1) if unit_flag else 0
                        operands = sums, a0.slot(done), b0.slot(done), base_m, width, BASE_K
                        asc.mmad(*operands, accumulate=done, unit_flag=flag)
            dst, pitch = (x, base_n) if gelu_via == "UB" else (c[row * side + column], side)
            asc.fixpipe(
                dst, sums, base_m, width, src_rows=base_m, dst_row_pitch=pitch, unit_flag=3 * unit_flag
            )

        def tile_with_gelu(row: asc.Expr, column: asc.Expr, width: asc.Expr) -> None:
            with k.on("cube"):
                tile(row, column, width)
                asc.cross_core_set_flag(asc.Pipe.FIX)
            with k.on("vector"):
                asc.cross_core_wait_flag(asc.Pipe.S)
                mine, gap_bytes = c[(row + k.sub_block_index * half) * side + column], 4 * (side - base_n)
                if gelu_via == "GM":
                    asc.data_copy_pad(x, mine, 4 * base_n, block_count=half, src_stride=gap_bytes)
                gelu = (
                    functions.in_vf([functions.gelu])
                    if chip.has_vector_registers
                    else functions.gelu_in_calls
                )
                gelu(y, x, half * base_n)
                asc.data_copy_pad(mine, y, 4 * base_n, block_count=half, dst_stride=gap_bytes)

        left = k.let("left", k.block_index // down * block_n)
        right = k.let("right", asc.minimum(left + block_n, side))
        with k.loop("top", k.block_index % down * block_m, side, down * block_m) as top:
            rows = partial(k.loop, "row", top, top + block_m, base_m)
            columns = partial(k.loop, "column", left, right, base_n)
            with (rows if by_rows else columns)() as outer, (columns if by_rows else rows)() as inner:
                row, column = (outer, inner) if by_rows else (inner, outer)
                width = k.let("width", asc.align_up(asc.minimum(base_n, right - column), 16))
                (tile_with_gelu if gelu_via else tile)(row, column, width)
    return asc.Launch(k.build(), down * -(-side // block_n))


def stage(chip: asc.Chip, l0: asc.Tensor, l1: asc.Tensor, rows: int, step: asc.Expr) -> None:
    tile, down, across = l1[step * (rows * BASE_K)], rows // 16, BASE_K // 16
    if chip.has_matrix_loads:
        asc.load_data_2d_v2(l0, tile, down, across, src_pitch=down, dst_pitch=down)
    elif l0.memory is asc.Memory.L0A:
        asc.load_data_3d(l0, tile, rows, BASE_K, src_rows=rows)
    else:
        asc.load_data_2d(l0, tile, down * across)


def _run(
    name: str, block: tuple[int, int], time_us: float, pipes_us: tuple[float, ...] = (), **options: object
) -> Run:
    """The pipes' times are means over the cores, so they are given only where all have equal work."""
    options = {"base": (128, 256) if "-a2-" in name else (256, 256), "block": block, **options}
    pipes = dict(zip(("M", "MTE1", "MTE2"), pipes_us, strict=False))
    return Run(name, describe("", options)[2:], partial(multiply, **options), time_us, pipes)


def _gemm(side: int, time_us: float, *shares: float) -> Run:
    options = {"side": side, "steps": (4, 4), "out": "float32", "by_rows": True}
    pipes_us = tuple(share * time_us for share in shares)
    return _run(f"gemm-a2-{side}", (side // 4, side // 6), time_us, pipes_us, **options)


_WHOLE = (8192, 8192)
_A2, _950 = {"steps": (8, 4)}, {"steps": (4, 4)}
_FUSED = {"unit_flag": True, "out": "float32"}

RUNS = (
    _run("matmul-a2-c0", _WHOLE, 759363.98, (141699.459, 162104.184, 582515.828), base=(64, 64)),
    _run("matmul-a2-c1", _WHOLE, 249467.08, (81477.188, 52003.703, 195613.432)),
    _run("matmul-a2-c2", (4096, 683), 12541.22, (3462.802, 2260.551, 10177.798)),
    _run("matmul-a2-c4", (2048, 1536), 5039.86, steps=(2, 2)),
    _run("matmul-a2-c6", (1024, 1536), 4088.36, **_A2, rounds=2),
    _run("matmul-a2-c7", (1024, 1536), 4053.44, **_A2, rounds=2),
    _run("matmul-a2-c8", (1024, 1536), 4012.44, **_A2, rounds=2, unit_flag=True),
    _run("matmul-950-c0", _WHOLE, 1096626.431, (198351.65, 115705.132, 960571.993), base=(64, 64)),
    _run("matmul-950-c2", (4096, 512), 4294.619, (2788.781, 707.592, 3540.645)),
    _run("matmul-950-c3", (2048, 1024), 4332.557, (2774.213, 703.896, 3582.246)),
    _run("matmul-950-c5", (2048, 1024), 2591.366, (2547.046, 834.311, 1926.358), **_950),
    _run("matmul-950-c6", (1024, 1024), 2589.888, (2547.518, 826.429, 1879.029), **_950, rounds=2),
    _run(
        "matmul-950-c8",
        (1024, 1024),
        2558.155,
        (2549.657, 835.579, 1900.322),
        **_950,
        rounds=2,
        unit_flag=True,
    ),
    _run("mmad-a2-s1", (2048, 1536), 4121.16, **_A2, unit_flag=True),
    _run("mmad-a2-apart", (2048, 1536), 4227.605, **_A2, unit_flag=True, out="float32"),
    _run(
        "mmad-950-s2", (1024, 1024), 2574.492, (2564.147, 819.207, 1892.742), **_950, rounds=2, unit_flag=True
    ),
    _run("mmad-950-apart", (2048, 1024), 2601.311, **_950, unit_flag=True, out="float32"),
    _run("fused-a2-s1", (2048, 1536), 4236.944, **_A2, **_FUSED, gelu_via="GM"),
    _run("fused-950-s1", (2048, 1024), 2606.91, **_950, **_FUSED, gelu_via="GM"),
    _run("fused-950-s2", (2048, 1024), 2573.584, **_950, **_FUSED, gelu_via="UB"),
    _gemm(1536, 38.8, 0.545, 0.422, 0.722),
    _gemm(3072, 206.7, 0.790, 0.620, 0.909),
    _gemm(6144, 1506, 0.867, 0.681, 0.952),
    _gemm(7680, 3168, 0.806, 0.630, 0.984),
)
