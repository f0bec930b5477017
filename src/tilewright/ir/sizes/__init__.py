"""Sizes that bind late.

Any extent, stride or offset that is annotated `int` may be a `Size`: a polynomial of named dimensions. The
compiler's ordinary integer code runs on it unchanged, during a `Trial` that gives each dimension one value:

- `+ - * // %`, `minimum` and `maximum` give another `Size`, which a call evaluates or an export prints.
- A comparison is settled by the dimensions' ranges if it can be. Otherwise it takes its outcome from the
  trial's values, and that outcome becomes a condition of the `Region` which the plan serves.
- `int(size)` and `range(size)` need the very number, and shrink the region to it.
- Arithmetic with floats is for estimates of cost, and uses a typical value of the range.

So every plan is right for its whole region, and code that asks fewer questions gets wider regions. `same`,
`at_most` and `divides` ask without narrowing, for choices in which "no" is always safe.
"""

from tilewright.ir.sizes.evaluation import Pattern, compiled, dims_of, substituted
from tilewright.ir.sizes.expressions import (
    MAX_DIM,
    Dim,
    Size,
    SizeNeeded,
    at_most,
    dim,
    divides,
    highest,
    lowest,
    maximum,
    minimum,
    same,
    typical,
)
from tilewright.ir.sizes.trials import (
    MAX_REGIONS,
    Limits,
    Memo,
    Region,
    Trial,
    assume,
    holds,
    learnt,
    pinned,
    representative,
    reused,
    sample,
    spread,
)

__all__ = [
    "MAX_DIM",
    "MAX_REGIONS",
    "Dim",
    "Limits",
    "Memo",
    "Pattern",
    "Region",
    "Size",
    "SizeNeeded",
    "Trial",
    "assume",
    "at_most",
    "compiled",
    "dim",
    "dims_of",
    "divides",
    "highest",
    "holds",
    "learnt",
    "lowest",
    "maximum",
    "minimum",
    "pinned",
    "representative",
    "reused",
    "same",
    "sample",
    "spread",
    "substituted",
    "typical",
]
