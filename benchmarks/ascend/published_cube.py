"""Published timings of the cube path, each with its kernel rebuilt in the tile language.

The figures are single profiler readings from the READMEs of cannmirror/asc-devkit, under
examples/01_simd_cpp_api/05_best_practices (data_copy and matmul_basic_api_high_performance).

    python -m benchmarks.ascend.published_cube    the error on each, as docs/ascend-matmul.md lists it
"""

from functools import partial
from typing import Any

import numpy as np

import tilewright.ascend as asc
from benchmarks.ascend.fit import table
from benchmarks.ascend.published import Run, read_matrix, read_run
from tilewright.ascend import ASCEND910B, ASCEND950

SIDE, BASE_K = 8192, 64


def multiply(
    chip: asc.Chip, base: tuple[int, int], block: tuple[int, int], a_steps: int, b_steps: int
) -> asc.Launch:
    """a @ b.T on float16 squares. Cores take `block`s of the result, and go through them in `base` tiles.

    One load into L1 holds `a_steps` tiles of a along k, or `b_steps` of b. The sample drains L0C during its
    last Mmad (`unitFlag`), which the language cannot; that hides one Fixpipe in 128 Mmads.
    """
    (base_m, base_n), (block_m, block_n) = base, block
    blocks_n = asc.ceil_div(SIDE, block_n)
    with asc.Builder("multiply", chip, core="cube") as k:
        a, b = (k.input(name, np.float16, SIDE * SIDE) for name in "ab")
        c = k.output("c", np.float16, SIDE * SIDE)
        a1 = k.buffer("a1", np.float16, base_m * BASE_K * a_steps, memory="L1", slots=2)
        b1 = k.buffer("b1", np.float16, base_n * BASE_K * b_steps, memory="L1", slots=2)
        a0 = k.buffer("a0", np.float16, base_m * BASE_K, memory="L0A", slots=2)
        b0 = k.buffer("b0", np.float16, base_n * BASE_K, memory="L0B", slots=2)
        sums = k.buffer("sums", np.float32, base_m * base_n, memory="L0C")
        with k.loop("block", k.block_index, SIDE // block_m * blocks_n, k.block_count) as index:
            top, left = k.let("top", index // blocks_n * block_m), k.let("left", index % blocks_n * block_n)
            with (
                k.loop("column", left, asc.minimum(left + block_n, SIDE), base_n) as column,
                k.loop("row", top, top + block_m, base_m) as row,
            ):
                with k.loop("a_load", SIDE // (BASE_K * a_steps)) as a_load:
                    fetch(a1.slot(a_load), a[row * SIDE], base_m, a_load, a_steps)
                    with k.loop("b_part", a_steps // b_steps) as b_part:
                        b_load = k.let("b_load", a_load * (a_steps // b_steps) + b_part)
                        fetch(b1.slot(b_load), b[column * SIDE], base_n, b_load, b_steps)
                        with k.loop("step", b_steps) as step:
                            stage(chip, a0.slot(step), a1.slot(a_load), base_m, b_part * b_steps + step)
                            stage(chip, b0.slot(step), b1.slot(b_load), base_n, step)
                            factors = a0.slot(step), b0.slot(step)
                            asc.mmad(sums, *factors, base_m, base_n, BASE_K, accumulate=b_load + step)
                asc.fixpipe(c[row * SIDE + column], sums, base_m, base_n, src_rows=base_m, dst_row_pitch=SIDE)
    return asc.Launch(k.build(), chip.cube_cores)


def fetch(l1: asc.Tensor, band: asc.Tensor, rows: int, load: asc.Expr, steps: int) -> None:
    asc.nd2nz(l1, band[load * (steps * BASE_K)], rows, steps * BASE_K, src_row_pitch=SIDE, dst_rows=rows)


def stage(chip: asc.Chip, l0: asc.Tensor, l1: asc.Tensor, rows: int, step: asc.Expr) -> None:
    tile, down, across = l1[step * (rows * BASE_K)], rows // 16, BASE_K // 16
    if chip.has_matrix_loads:
        asc.load_data_2d_v2(l0, tile, down, across, src_pitch=down, dst_pitch=down)
    elif l0.memory is asc.Memory.L0A:
        asc.load_data_3d(l0, tile, rows, BASE_K, src_rows=rows)
    else:
        asc.load_data_2d(l0, tile, down * across)


def _read(name: str, chip: asc.Chip, tile: tuple[int, int], time_us: float, **options: Any) -> Run:
    run = read_run(name, chip, tile, time_us, **options)
    return run._replace(launch=partial(read_matrix, tile=tile, core=asc.Core.CUBE, **options))


def _multiply(
    name: str,
    chip: asc.Chip,
    base: tuple[int, int],
    time_us: float,
    pipes_us: dict[str, float],
    **options: Any,
) -> Run:
    description = f"{SIDE}^3, base tile {base[0]}x{base[1]}x{BASE_K}"
    return Run(name, chip, description, partial(multiply, base=base, **options), time_us, pipes_us)


READS = (
    _read("l1-a2-s2", ASCEND910B, (64, 256), 230.24),
    _read("l1-a2-s3", ASCEND910B, (64, 256), 438.76, shape=(12288, 12287)),
    _read("l1-a2-s5", ASCEND910B, (64, 1024), 414.96, slabs=4, passes=4),
    _read("l1-a2-s6", ASCEND910B, (256, 64), 278.56, shape=(6144, 512), shared=True),
    _read("l1-a2-s7", ASCEND910B, (256, 64), 221.34, shape=(6144, 512), shared=True, rotated=True),
    _read("l1-950-s1", ASCEND950, (64, 64), 245.1),
    _read("l1-950-s2", ASCEND950, (64, 256), 190.52),
    _read("l1-950-s4", ASCEND950, (64, 1024), 732.809, passes=4),
    _read("l1-950-s6", ASCEND950, (256, 64), 369.99, shape=(8192, 512), shared=True),
    _read("l1-950-s7", ASCEND950, (256, 64), 187.35, shape=(8192, 512), shared=True, rotated=True),
)
PRODUCTS = (
    _multiply(
        "mmad-a2-s1",
        ASCEND910B,
        (128, 256),
        4121.16,
        {"M": 3081.664, "MTE1": 2538.348, "MTE2": 3552.248},
        block=(2048, 1536),
        a_steps=8,
        b_steps=4,
    ),
    _multiply(
        "mmad-950-s2",
        ASCEND950,
        (256, 256),
        2574.492,
        {"M": 2564.147, "MTE1": 819.207, "MTE2": 1892.742},
        block=(1024, 1024),
        a_steps=4,
        b_steps=4,
    ),
)


def main() -> None:
    print(table(READS + PRODUCTS))
    print("\n| Run | Pipe | Published µs | Modelled µs |\n|---|---|---:|---:|")
    for run in PRODUCTS:
        profile = run.launch(run.chip).profile()
        for pipe, busy_us in run.pipes_us.items():
            print(f"| `{run.name}` | {pipe} | {busy_us:.0f} | {profile.pipes[pipe]:.0f} |")


if __name__ == "__main__":
    main()
