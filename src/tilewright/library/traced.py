"""What formulas are written with. They take their values in the working precision, unless they say not."""

from collections.abc import Callable
from typing import Protocol, cast

import numpy as np

from tilewright.frontends.numpy import Tracer
from tilewright.ir.dtypes import working_dtype


class _TracedNumPy(Protocol):
    def __getattr__(self, name: str) -> Callable[..., Tracer]: ...


xp = cast(_TracedNumPy, np)  # NumPy itself, with the types that its functions have on tracers

Axes = tuple[int, ...]
Operand = Tracer | float


def widened(x: Tracer) -> Tracer:
    return x.astype(working_dtype(x.dtype))


def rounded(x: Tracer) -> Tracer:
    return x.astype(x.dtype)
