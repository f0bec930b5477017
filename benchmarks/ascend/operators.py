"""What an exported design pays for serving all sizes: python -m benchmarks.ascend.operators

Each call is modelled on the kernel that the operator would launch, and on one planned for its sizes alone.
"""

from collections.abc import Sequence
from typing import Any

import tilewright as tw
from benchmarks.ascend.copies import CHIPS, show
from tilewright.ascend import Chip
from tilewright.cli.designs import DESIGNS, Wishes
from tilewright.ir.dtypes import FLOAT16
from tilewright.ir.layout import Shape
from tilewright.ir.sizes import Pattern

A, B = (32, 64), (64, 48)
CALLS: list[tuple[str, Sequence[Shape]]] = [
    ("broadcast_to", [(1,), (2**24,)]),
    ("broadcast_to", [(1, 768), (16384, 768)]),
    ("broadcast_to", [(65536, 1), (65536, 64)]),
    ("broadcast_to", [(32, 1, 128), (32, 1024, 128)]),
    ("batch_matmul", [(4096, *A), (4096, *B)]),
    ("batch_matmul", [(1, 64, *A), (8, 64, *B)]),
    ("batch_matmul", [(64, 1, *A), (1, 64, *B)]),
    *(("layer_norm", [(m, n), (n,), (n,)]) for m, n in [(4096, 768), (64, 4096), (65536, 64), (16, 131072)]),
]


def exported_us(design: str, shapes: Sequence[Shape], chip: Chip) -> float:
    wishes = Wishes(chip, [FLOAT16], None, [tw.spec(x, FLOAT16) for x in (A, B)])
    for plan in DESIGNS[design](wishes).plans:
        request = plan._request
        own = (*(x.shape for x in request.inputs), request.statics)[: len(shapes)]
        if (sizes := Pattern(own).match(tuple(shapes))) is not None:
            named = {dim.name: size for dim, size in zip(plan._family.dims, sizes, strict=True)}
            return plan.profile(**named).time_us
    raise LookupError(f"{design} has no plan for {shapes}")


def alone_us(design: str, shapes: Sequence[Shape], chip: Chip) -> float:
    specs = [tw.spec(shape, FLOAT16) for shape in shapes]
    if design == "broadcast_to":
        plan = tw.plan(tw.broadcast_to, specs[0], shapes[1], target=chip)
    elif design == "batch_matmul":
        plan = tw.plan(tw.matmul, *specs, target=chip)
    else:
        plan = tw.plan(tw.layer_norm, *specs, return_stats=True, target=chip)
    return plan.profile().time_us


def row(design: str, shapes: Sequence[Shape]) -> list[Any]:
    shown = shapes[:1] if design == "layer_norm" else shapes
    cells = [f"`{design}` " + ", ".join(f"`{list(shape)}`".replace(" ", "") for shape in shown)]
    for chip in CHIPS:
        time_us = exported_us(design, shapes, chip)
        cells += [f"{time_us:.1f}", f"{time_us / alone_us(design, shapes, chip):.2f}"]
    return cells


if __name__ == "__main__":
    show(
        "The designs in float16",
        "Call | 950, modelled µs | over its own plan | 910B, modelled µs | over its own plan",
        (row(*call) for call in CALLS),
    )
