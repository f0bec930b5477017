"""Kernels that do little but move data.

From cannmirror/asc-devkit: data_copy, add_high_performance, 00_set_l2_cache_mode and
simd_simt_grid_dim_config.
"""

from collections.abc import Mapping
from functools import partial

import numpy as np

import tilewright.ascend as asc
from benchmarks.ascend.published.run import Run, describe
from tilewright.ir.integers import ceil_div, round_up

HALF_BYTES = 2


def read_matrix(
    chip: asc.Chip,
    tile: tuple[int, int],
    *,
    shape: tuple[int, int] = (12288, 12288),
    slabs: int = 1,
    passes: int = 1,
    shared: bool = False,
    rotated: bool = False,
    core: asc.Core = asc.Core.VECTOR,
) -> asc.Launch:
    """Load a float16 matrix into one buffer, tile by tile, with no wait between the loads.

    The cores split the rows, and read each of `slabs` column slabs `passes` times. If the matrix is `shared`,
    every core reads all of it past L2, starting at a band of its own if `rotated`.
    """
    (rows, columns), (tile_rows, tile_columns), cores = shape, tile, chip.cores(core)
    bands = rows // tile_rows // (1 if shared else cores)
    slab_columns = ceil_div(columns, slabs)
    with asc.Builder("read_matrix", chip, core=core) as k:
        x = k.input("x", np.float16, rows * columns, bypass_l2=shared)
        buffer = k.buffer("buffer", np.float16, tile_rows * tile_columns, memory=core.memories[0])
        with (
            k.loop("slab", 0, columns, slab_columns) as slab,
            k.loop("sweep", passes),
            k.loop("band", bands) as band,
        ):
            if not shared:
                band = k.block_index * bands + band
            elif rotated:
                band = (band + k.block_index) % bands
            row = x[k.let("row_start", band * (tile_rows * columns))]
            with k.loop("column", slab, slab + slab_columns, tile_columns) as column:
                width = asc.minimum(tile_columns, columns - column)
                if core is asc.Core.CUBE:
                    asc.nd2nz(
                        buffer, row[column], tile_rows, width, src_row_pitch=columns, dst_rows=tile_rows
                    )
                else:
                    row_bytes = k.let("row_bytes", width * HALF_BYTES)
                    gap = columns * HALF_BYTES - row_bytes
                    asc.data_copy_pad(buffer, row[column], row_bytes, block_count=tile_rows, src_stride=gap)
    return asc.Launch(k.build(sync=False), cores)


def add(
    chip: asc.Chip,
    tile: int,
    *,
    cores: int | None = None,
    slots: int = 1,
    bypass_l2: bool = False,
    stagger_bytes: int = 0,
    scalar: bool = False,
) -> asc.Launch:
    """z = x + y on 8192 x 8192 float16. Unless they are staggered, the buffers start in one UB bank."""
    size, cores = 8192 * 8192, cores or chip.vector_cores
    share = round_up(ceil_div(size, cores), 256)
    # The 950 sample reaches into the 8 KiB of UB that are kept for register spills.
    with asc.Builder("add", chip.derive(ub_bytes=256 * 1024)) as k:
        x, y = (k.input(name, np.float16, size, bypass_l2=bypass_l2) for name in "xy")
        z = k.output("z", np.float16, size)
        pitch_bytes = round_up(slots * tile * HALF_BYTES, 512) + stagger_bytes
        xs, ys, zs = (
            k.buffer(name, np.float16, tile, slots=slots, address=position * pitch_bytes)
            for position, name in enumerate(("xs", "ys", "zs"))
        )
        first = k.let("first", k.block_index * share)
        stop = k.let("stop", asc.minimum(first + share, size))
        with k.loop("turn", asc.ceil_div(stop - first, tile)) as turn:
            start = k.let("start", first + turn * tile)
            count = k.let("count", asc.minimum(tile, stop - start))
            a, b, c = (buffer.slot(turn) for buffer in (xs, ys, zs))
            asc.data_copy(a, x[start], count)
            asc.data_copy(b, y[start], count)
            if scalar:
                with k.loop("i", count) as i:
                    asc.set_value(c[i], asc.get_value(a[i]) + asc.get_value(b[i]))
            else:
                asc.add(c, a, b, count)
            asc.data_copy(z[start], c, count)
    return asc.Launch(k.build(), cores)


def empty(chip: asc.Chip, blocks: int) -> asc.Launch:
    return asc.Launch(asc.Builder("empty", chip).build(), blocks)


def _read(name: str, tile: tuple[int, int], time_us: float, mte2_us: float = 0, **options: object) -> Run:
    launch = partial(
        read_matrix, tile=tile, core=asc.Core.CUBE if "l1" in name else asc.Core.VECTOR, **options
    )
    pipes_us = {"MTE2": mte2_us} if mte2_us else {}
    return Run(name, describe(f"tile {tile[0]}x{tile[1]}", options), launch, time_us, pipes_us)


def _add(name: str, tile: int, time_us: float, pipes_us: Mapping[str, float], **options: object) -> Run:
    return Run(name, describe(f"tile {tile}", options), partial(add, tile=tile, **options), time_us, pipes_us)


_ODD = {"shape": (12288, 12287)}
_SHARED_A2, _SHARED_950 = ({"shape": (rows, 512), "shared": True} for rows in (6144, 8192))
_STREAMED = {"slots": 2, "bypass_l2": True}

RUNS = (
    _read("ub-a2-s1", (1, 64), 564.84, 548.161),
    _read("ub-a2-s2", (64, 64), 233.54),
    _read("ub-a2-s3", (64, 1024), 215.82, 202.657),
    _read("ub-a2-s4", (64, 1024), 275.3, 259.047, **_ODD),
    _read("ub-a2-s5", (64, 1024), 828.06, passes=4),
    _read("ub-a2-s6", (64, 1024), 365.74, slabs=4, passes=4),
    _read("ub-a2-s7", (128, 64), 539.42, 474.717, **_SHARED_A2),
    _read("ub-a2-s8", (128, 64), 328.88, **_SHARED_A2, rotated=True),
    _read("ub-950-s1", (1, 64), 884.06, 881.13),
    _read("ub-950-s2", (64, 64), 208.64, 205.99),
    _read("ub-950-s3", (64, 1024), 188.52, 185.66),
    _read("ub-950-s4", (64, 1024), 192.07, **_ODD),
    _read("ub-950-s5", (64, 1024), 741.58, passes=4),
    _read("ub-950-s6", (64, 1024), 354.95, slabs=4, passes=4),
    _read("ub-950-s7", (128, 64), 342.29, 339.38, **_SHARED_950),
    _read("ub-950-s8", (128, 64), 335.64, 333.08, **_SHARED_950, rotated=True),
    _read("l1-a2-s2", (64, 256), 230.24, 214.519),
    _read("l1-a2-s3", (64, 256), 438.76, 422.515, **_ODD),
    _read("l1-a2-s5", (64, 1024), 414.96, slabs=4, passes=4),
    _read("l1-a2-s6", (256, 64), 278.56, 240.198, **_SHARED_A2),
    _read("l1-a2-s7", (256, 64), 221.34, 209.8, **_SHARED_A2, rotated=True),
    _read("l1-950-s1", (64, 64), 245.1, 241.56),
    _read("l1-950-s2", (64, 256), 190.52, 187.19),
    _read("l1-950-s4", (64, 1024), 732.809, passes=4),
    _read("l1-950-s6", (256, 64), 369.99, 366.24, **_SHARED_950),
    _read("l1-950-s7", (256, 64), 187.35, 185.03, **_SHARED_950, rotated=True),
    _read("cache-950-c1", (64, 1024), 690.38, passes=4),
    _read("cache-950-c2", (64, 1024), 350.95, slabs=4, passes=4),
    _add("add-a2-c0", 4096, 1239689.1, {"S": 1233742.494}, cores=1, scalar=True),
    _add("add-a2-c1", 4096, 6909.6, {"V": 761.65, "MTE2": 6208.762, "MTE3": 2613.205}, cores=1),
    _add("add-a2-c2", 4096, 306.58, {}),
    _add("add-a2-c3", 16384, 268.5, {"V": 12.845, "MTE2": 184.369}),
    _add("add-a2-c4", 16384, 264.02, {"V": 12.846, "MTE2": 250.528}, slots=2),
    _add("add-a2-c5", 16384, 187.68, {}, **_STREAMED),
    _add("add-a2-c6", 16256, 184.52, {"V": 6.954, "MTE2": 171.611}, **_STREAMED, stagger_bytes=256),
    _add("add-950-c0", 4096, 1228475.435, {}, cores=1, scalar=True),
    _add("add-950-c1", 4096, 8924.021, {"V": 943.362}, cores=1),
    _add("add-950-c2", 4096, 310.489, {"V": 15.465}),
    _add("add-950-c3", 21760, 251.684, {"V": 11.121}),
    _add("add-950-c4", 21760, 247.665, {}, slots=2),
    _add("add-950-c5", 21760, 182.04, {"V": 10.997}, **_STREAMED),
)

LAUNCH_BOUNDS = tuple(
    Run(f"empty-950-{case}", f"blocks {blocks}, SIMT calls {calls}", partial(empty, blocks=blocks), time_us)
    for case, blocks, calls, time_us in (
        ("s1", 1, 1, 3.933),
        ("s3", 64, 1, 4.602),
        ("s4", 128, 1, 5.269),
        ("s5", 1024, 1, 13.687),
        ("s6", 32, 2, 4.503),
        ("s8", 1024, 2, 14.982),
    )
)
"""These kernels call an empty SIMT function, which ours cannot, so they bound a plain launch from above."""
