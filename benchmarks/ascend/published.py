"""Device timings that Huawei has published, each with its kernel rebuilt in the tile language.

The figures are single profiler readings from the READMEs of cannmirror/asc-devkit, under
examples/01_simd_cpp_api/05_best_practices (data_copy and add_high_performance) and
examples/05_simd_simt_hybrid/02_best_practices (simd_simt_grid_dim_config). Names end in the README's
number for the scenario or case.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import tilewright.ascend as asc
from tilewright.ascend import ASCEND910B, ASCEND950
from tilewright.ir.integers import ceil_div, round_up

HALF_BYTES = 2


class Run(NamedTuple):
    name: str
    chip: asc.Chip
    description: str
    launch: Callable[[asc.Chip], asc.Launch]
    time_us: float
    pipes_us: Mapping[str, float] = {}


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


def read_run(
    name: str, chip: asc.Chip, tile: tuple[int, int], time_us: float, mte2_us: float = 0, **options: Any
) -> Run:
    pipes = {"MTE2": mte2_us} if mte2_us else {}
    return Run(
        name,
        chip,
        _describe(f"read, tile {tile[0]}x{tile[1]}", options),
        partial(read_matrix, tile=tile, **options),
        time_us,
        pipes,
    )


def _add(
    name: str, chip: asc.Chip, tile: int, time_us: float, pipes_us: Mapping[str, float], **options: Any
) -> Run:
    return Run(
        name,
        chip,
        _describe(f"add, tile {tile}", options),
        partial(add, tile=tile, **options),
        time_us,
        pipes_us,
    )


def _describe(head: str, options: Mapping[str, Any]) -> str:
    return ", ".join(
        [head, *(name if value is True else f"{name} {value}" for name, value in options.items())]
    )


FITTED = (
    read_run("ub-a2-s1", ASCEND910B, (1, 64), 564.84, 548.161),
    read_run("ub-a2-s3", ASCEND910B, (64, 1024), 215.82, 202.657),
    read_run("ub-a2-s4", ASCEND910B, (64, 1024), 275.3, 259.047, shape=(12288, 12287)),
    read_run("ub-a2-s5", ASCEND910B, (64, 1024), 828.06, passes=4),
    read_run("ub-a2-s7", ASCEND910B, (128, 64), 539.42, 474.717, shape=(6144, 512), shared=True),
    read_run("ub-950-s1", ASCEND950, (1, 64), 884.06, 881.13),
    read_run("ub-950-s2", ASCEND950, (64, 64), 208.64, 205.99),
    read_run("ub-950-s3", ASCEND950, (64, 1024), 188.52, 185.66),
    read_run("ub-950-s6", ASCEND950, (64, 1024), 354.95, slabs=4, passes=4),
    read_run("ub-950-s7", ASCEND950, (128, 64), 342.29, 339.38, shape=(8192, 512), shared=True),
    read_run("ub-950-s8", ASCEND950, (128, 64), 335.64, 333.08, shape=(8192, 512), shared=True, rotated=True),
    _add("add-a2-c0", ASCEND910B, 4096, 1239689.1, {"S": 1233742.494}, cores=1, scalar=True),
    _add("add-a2-c1", ASCEND910B, 4096, 6909.6, {"V": 761.65, "MTE2": 6208.762, "MTE3": 2613.205}, cores=1),
    _add("add-a2-c3", ASCEND910B, 16384, 268.5, {"V": 12.845, "MTE2": 184.369, "MTE3": 57.354}),
    _add("add-a2-c4", ASCEND910B, 16384, 264.02, {"V": 12.846, "MTE2": 250.528, "MTE3": 84.988}, slots=2),
    _add(
        "add-a2-c6",
        ASCEND910B,
        16256,
        184.52,
        {"V": 6.954, "MTE2": 171.611, "MTE3": 121.442},
        slots=2,
        bypass_l2=True,
        stagger_bytes=256,
    ),
    _add("add-950-c1", ASCEND950, 4096, 8924.021, {"V": 943.362}, cores=1),
    _add("add-950-c2", ASCEND950, 4096, 310.489, {"V": 15.465}),
    _add("add-950-c3", ASCEND950, 21760, 251.684, {"V": 11.121}),
    _add("add-950-c5", ASCEND950, 21760, 182.04, {"V": 10.997}, slots=2, bypass_l2=True),
)
"""The runs that the parameters are fitted to."""

LAUNCH_BOUNDS = tuple(
    Run(f"empty-950-{name}", ASCEND950, f"empty, {blocks} blocks", partial(empty, blocks=blocks), time_us)
    for name, blocks, time_us in (
        ("s1", 1, 3.933),
        ("s3", 64, 4.602),
        ("s4", 128, 5.269),
        ("s5", 1024, 13.687),
    )
)
"""These kernels also call an empty SIMT function, so they bound a plain launch from above."""
HELD_OUT = (
    read_run("ub-a2-s2", ASCEND910B, (64, 64), 233.54),
    read_run("ub-a2-s6", ASCEND910B, (64, 1024), 365.74, slabs=4, passes=4),
    read_run("ub-a2-s8", ASCEND910B, (128, 64), 328.88, shape=(6144, 512), shared=True, rotated=True),
    read_run("ub-950-s4", ASCEND950, (64, 1024), 192.07, shape=(12288, 12287)),
    read_run("ub-950-s5", ASCEND950, (64, 1024), 741.58, passes=4),
    _add("add-a2-c2", ASCEND910B, 4096, 306.58, {}),
    _add("add-a2-c5", ASCEND910B, 16384, 187.68, {}, slots=2, bypass_l2=True),
    _add("add-950-c0", ASCEND950, 4096, 1228475.435, {}, cores=1, scalar=True),
    _add("add-950-c4", ASCEND950, 21760, 247.665, {}, slots=2),
)
"""The other runs of the same two samples. No parameter is fitted to them."""
