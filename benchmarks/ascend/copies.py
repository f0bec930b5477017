"""BroadcastTo and ViewCopy on the Ascend targets: python -m benchmarks.ascend.copies

The first four tables are modelled. The last is how long the simulator itself takes on this machine.
"""

import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

import tilewright as tw
import tilewright.ascend as asc
from tilewright.ir.copy import METADATA_NAMES

CHIPS = (asc.ASCEND950, asc.ASCEND910B)
FILL_SHAPE = (535, 535, 536)


def show(title: str, header: str, rows: Iterable[Iterable[Any]]) -> None:
    print(f"\n{title}\n\n| {header} |\n|{'---|' * (header.count('|') + 1)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |")


def single_axis_against_general(chip: asc.Chip, template: str) -> list[Any]:
    plan = tw.plan(tw.broadcast_to, tw.spec([1, 1, 1], "float32"), FILL_SHAPE, target=chip, template=template)
    profile = plan.profile()
    return [
        chip,
        f"`{template}`",
        plan.tiling["tile_size"],
        profile.pipe_instructions["MTE3"],
        f"{profile.time_us:.1f}",
    ]


def overlap_of_a_pure_copy(chip: asc.Chip, cores: int) -> list[Any]:
    """The two pipes' busy times can add up to more than the whole only by overlapping."""
    profile = tw.plan(
        tw.contiguous, tw.spec([2**26], "float32"), target=chip.derive(vector_cores=cores)
    ).profile()
    return [
        chip,
        cores,
        *(f"{us:.0f}" for us in (profile.pipes["MTE2"], profile.pipes["MTE3"], profile.time_us)),
    ]


def view(shape: tuple[int, ...], dtype: str, select: Callable[[np.ndarray], np.ndarray]) -> Any:
    array = select(np.empty(shape, dtype))
    return tw.spec(array.shape, dtype, array.strides)


VIEWS = {
    "float32 `[64,64].T`": view((64, 64), "float32", np.transpose),
    "float32 `[4096,4096].T`": view((4096, 4096), "float32", np.transpose),
    "float16 `[4096,4096].T`": view((4096, 4096), "float16", np.transpose),
    "uint8 `[4096,4096].T`": view((4096, 4096), "uint8", np.transpose),
    "float32 NCHW `[32,64,56,56]` to NHWC": view(
        (32, 64, 56, 56), "float32", lambda x: x.transpose(0, 2, 3, 1)
    ),
    "float16 `[32,512,16,64]`, axes 1 and 2 swapped": view(
        (32, 512, 16, 64), "float16", lambda x: x.swapaxes(1, 2)
    ),
    "float32 `[4096,4096][:, 100:3100]`": view((4096, 4096), "float32", lambda x: x[:, 100:3100]),
    "float32 `[2^22,4][:, :3]`": view((2**22, 4), "float32", lambda x: x[:, :3]),
    "float32 `[2^24][::-1]`": view((2**24,), "float32", lambda x: x[::-1]),
    "float32 `[2^18,1]` to `[2^18,64]`": view(
        (2**18, 1), "float32", partial(np.broadcast_to, shape=(2**18, 64))
    ),
    "float32 `[1,64]` to `[2^18,64]`": view((1, 64), "float32", partial(np.broadcast_to, shape=(2**18, 64))),
}


def against_a_dense_copy(name: str) -> list[Any]:
    plans = [tw.plan(tw.contiguous, VIEWS[name], target=chip) for chip in CHIPS]
    dense = tw.spec(VIEWS[name].shape, VIEWS[name].dtype)
    row = [name, f"`{plans[0].template}`"]
    for chip, plan in zip(CHIPS, plans, strict=True):
        time_us = plan.profile().time_us
        row += [
            f"{time_us:.0f}",
            f"{time_us / tw.plan(tw.contiguous, dense, target=chip).profile().time_us:.2f}",
        ]
    return row


def with_device_metadata(name: str) -> list[Any]:
    """The view's ViewCopy into a dense storage, if only the kernel knows the strides."""
    shape, strides, dtype = VIEWS[name]
    (start, stop), dense = VIEWS[name].byte_range, tw.spec(shape, dtype)
    metadata = [shape, dense.strides, [0], shape, strides, [-start]]
    metadata = [np.array(x) // (dtype.itemsize if n % 3 else 1) for n, x in enumerate(metadata)]
    dst, src = (tw.spec([size_bytes // dtype.itemsize], dtype) for size_bytes in (dense.nbytes, stop - start))
    row = [name]
    for chip in CHIPS:
        plan = partial(tw.plan, tw.view_copy, dst, *metadata[:3], src, *metadata[3:], target=chip)
        data = dict(zip(METADATA_NAMES, metadata, strict=True))
        time_us = plan(device_metadata=True).profile(data=data).time_us
        row += [f"{time_us:.0f}", f"{time_us / plan().profile().time_us:.2f}"]
    return row


def seconds(function: Callable[[], object]) -> str:
    start = time.perf_counter()
    function()
    return f"{time.perf_counter() - start:.2f}"


def simulation_speed(chip: asc.Chip, name: str, op: Callable[..., Any], *arguments: Any) -> list[Any]:
    run = seconds(lambda: op(*arguments, target=chip))
    return [chip, name, run, seconds(lambda: tw.plan(op, *arguments, target=chip).profile())]


def main() -> None:
    show(
        f"float32 [1,1,1] to {list(FILL_SHAPE)}",
        "Chip | Template | Tile, elements | MTE3 copies | Modelled µs",
        (
            single_axis_against_general(chip, name)
            for chip in CHIPS
            for name in ("single_axis_broadcast", "general")
        ),
    )
    show(
        "A dense copy of 256 MiB",
        "Chip | Cores | MTE2 busy, µs | MTE3 busy, µs | Modelled µs",
        (overlap_of_a_pure_copy(chip, cores) for chip in CHIPS for cores in (1, chip.vector_cores)),
    )
    show(
        "Views made contiguous",
        "View | Template | 950, modelled µs | over a dense copy | 910B, modelled µs | over a dense copy",
        map(against_a_dense_copy, VIEWS),
    )
    show(
        "The same views, with their metadata on the device",
        "View | 950, modelled µs | over the host's plan | 910B, modelled µs | over the host's plan",
        map(with_device_metadata, VIEWS),
    )
    workloads = [
        ("that broadcast", tw.broadcast_to, np.ones((1, 1, 1), np.float32), FILL_SHAPE),
        ("float32 `[1000,1000].T`", tw.contiguous, np.ones((1000, 1000), np.float32).T),
    ]
    show(
        "The simulator, planning included",
        "Chip | Workload | Run with every check, s | Profile, s",
        (simulation_speed(chip, *workload) for chip in CHIPS for workload in workloads),
    )


if __name__ == "__main__":
    main()
